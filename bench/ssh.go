package main

import (
	"os"
	"path/filepath"

	"github.com/hutchbox/hutch/test/harness"
)

func init() { groups["ssh"] = benchSSH }

func benchSSH(b *bench) {
	s := harness.Start(b, harness.Options{Flags: []string{"--pool", "0"}})
	box, config := s.Create(b, nil), filepath.Join(harness.Dir(b), "config")
	b.must(os.WriteFile(config, []byte(s.CLI(b, "ssh-config").Stdout), 0o644))
	// The script's arguments are the way to run a command line in the sandbox.
	run := func(script string, way ...string) {
		command := s.Command()
		command.Args = append([]string{"bash", "-o", "pipefail", "-c", script, "bash"}, way...)
		command.Run(b).OK(b)
	}
	for _, job := range []struct {
		name, script string
		rounds       int
	}{
		{"a no-op command by `ssh`", `"$@" true`, 20},
		{"256 MiB in by `ssh`", `head -c 256M /dev/zero | "$@" 'cat >/dev/null'`, 3},
		{"256 MiB out by `ssh`", `"$@" 'head -c 256M /dev/zero' >/dev/null`, 3},
	} {
		var bySSH, byExec samples
		for range job.rounds {
			bySSH.time(func() { run(job.script, "ssh", "-F", config, box.ID+".hutch") })
			byExec.time(func() { run(job.script, s.Program, "exec", box.ID, "--", "bash", "-c") })
		}
		b.compare(job.name, bySSH, "`hutch exec`", byExec, 0)
	}
}
