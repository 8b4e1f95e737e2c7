package main

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/hutchbox/hutch/test/harness"
)

func init() { groups["rebuild"] = benchRebuild }

const rebuildDockerfile = `FROM base
WORKDIR /app
COPY main.c .
RUN cc -O2 -o main main.c && python -m venv --without-pip venv
ENV PATH=/app/venv/bin:$PATH
`

// benchRebuild times the whole command, on a server that is already running.
func benchRebuild(b *bench) {
	const rounds, repeats = 3, 7
	s := harness.Start(b, harness.Options{Flags: []string{"--pool", "0"}})
	dir := harness.Dir(b)
	b.must(os.WriteFile(filepath.Join(dir, "Dockerfile"), []byte(rebuildDockerfile), 0o644))
	build := func() { s.CLI(b, "template", "build", "app", dir).OK(b) }
	var first, unchanged samples
	for round := range rounds {
		b.must(os.WriteFile(filepath.Join(dir, "main.c"), fmt.Appendf(nil, "int main(void) { return %d; }\n", round), 0o644))
		b.must(os.RemoveAll(filepath.Join(s.Data, "cache", "builds")))
		first.time(build)
		for range repeats {
			unchanged.time(build)
		}
	}
	b.compare("unchanged rebuild of a template", unchanged, "its first build", first, 0.05)
}
