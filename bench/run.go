package main

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/hutchbox/hutch/test/fixture"
	"github.com/hutchbox/hutch/test/harness"
)

func init() { groups["run"] = benchRun }

// srtSettings allow no host, and writes to the current folder.
const srtSettings = `{"network":{"allowedDomains":[],"deniedDomains":[]},"filesystem":{"denyRead":[],"allowWrite":["."],"denyWrite":[]}}`

// timed is a command whose runs are timed from start to exit.
type timed struct {
	harness.Cmd
	times samples
}

// alternate runs each command in turn, after one round that warms the caches.
func (b *bench) alternate(rounds int, commands ...*timed) {
	for round := range rounds + 1 {
		for _, c := range commands {
			cmd := c.Exec(b)
			cmd.Stderr = os.Stderr // a pipe would keep the clock running for stragglers
			rest()
			if c.times.time(func() { b.must(cmd.Run()) }); round == 0 {
				c.times = nil
			}
		}
	}
}

func benchRun(b *bench) {
	s := harness.NewServer(b, harness.Options{WithoutBase: true})
	small, large := newRepository(b, 1, 10), newRepository(b, 5000, 20)
	in := func(dir string, args ...string) *timed {
		cmd := s.Command()
		cmd.Args, cmd.Dir = args, dir
		return &timed{Cmd: cmd}
	}
	hutch := func(dir, tier string) *timed {
		return in(dir, s.Program, "run", "--quiet", "--isolation", tier, "--", "true")
	}
	root, err := fixture.Root()
	b.must(err)
	settings := filepath.Join(harness.Dir(b), "srt.json")
	b.must(os.WriteFile(settings, []byte(srtSettings), 0o644))
	srt := in(small, "node", filepath.Join(root, "node_modules/@anthropic-ai/sandbox-runtime/dist/cli.js"), "--settings", settings, "true")
	gvisor, container := hutch(small, "gvisor"), hutch(small, "container")
	containerLarge, status := hutch(large, "container"), in(large, "git", "status")
	b.alternate(25, srt, gvisor, container, containerLarge, status)

	b.compare("`hutch run -- true`, container", container.times, "`srt true`", srt.times, 0.3)
	b.compare("`hutch run -- true`, gVisor", gvisor.times, "`srt true`", srt.times, 0.7)
	var added samples
	for _, took := range containerLarge.times {
		added = append(added, took-container.times.median())
	}
	b.compare("what 100,000 files add to that, container", added, "`git status`", status.times, 1.5)
}

// newRepository commits folders of small files, two levels down.
func newRepository(b *bench, folders, filesEach int) string {
	repo := harness.Dir(b)
	for i := range folders {
		dir := filepath.Join(repo, fmt.Sprintf("package%d/module%d", i/50, i))
		b.must(os.MkdirAll(dir, 0o755))
		for j := range filesEach {
			b.must(os.WriteFile(filepath.Join(dir, fmt.Sprintf("source%d.js", j)), fmt.Appendln(nil, "export default", j), 0o644))
		}
	}
	// git reads again each file that is as new as its index, so that is written a second later.
	harness.Cmd{Dir: repo, Args: []string{"sh", "-ec", `git init -q; git add .; sleep 1; git status -s > /dev/null
		git -c user.name=bench -c user.email=bench@example.com -c gc.auto=0 commit -qm first`}}.Run(b).OK(b)
	return repo
}
