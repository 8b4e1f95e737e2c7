package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/hutchbox/hutch/test/fixture"
	"github.com/hutchbox/hutch/test/harness"
)

const gvisorModule = "gvisor.dev/gvisor"

// runscDir is where stock runsc is kept, for the version that hutch links.
func runscDir() (string, error) {
	root, err := fixture.Root()
	if err != nil {
		return "", err
	}
	text, err := os.ReadFile(filepath.Join(root, "go.mod"))
	if err != nil {
		return "", err
	}
	_, rest, _ := strings.Cut(string(text), gvisorModule+" ")
	version, _, _ := strings.Cut(rest, "\n")
	return fixture.Cache("runsc-" + version)
}

// buildRunsc builds runsc and, in gvisor-bin beside it, the sidecars that
// upstream ships for running a container.
func buildRunsc() error {
	dir, err := runscDir()
	if err != nil {
		return err
	}
	runsc, sidecars := filepath.Join(dir, "runsc"), filepath.Join(dir, "gvisor-bin")
	if _, err := os.Stat(runsc); err == nil {
		return nil
	}
	fmt.Fprintln(os.Stderr, "building stock runsc, once")
	root, err := fixture.Root()
	if err != nil {
		return err
	}
	run := func(args ...string) string {
		if err != nil {
			return ""
		}
		cmd := exec.Command(args[0], args[1:]...)
		cmd.Dir, cmd.Stderr = root, os.Stderr
		var out []byte
		if out, err = cmd.Output(); err != nil {
			err = fmt.Errorf("%s: %w", strings.Join(args, " "), err)
		}
		return strings.TrimSpace(string(out))
	}
	run("mkdir", "-p", sidecars)
	// runsc may need modules that hutch does not, so it gets a go.mod of its own.
	run("cp", "go.mod", "go.sum", dir)
	goBuild := func(output, pkg string) {
		run("go", "build", "-mod=mod", "-modfile="+filepath.Join(dir, "go.mod"), "-ldflags=-s -w", "-o", output, gvisorModule+pkg)
	}
	goBuild(filepath.Join(sidecars, "gvisor_sentry"), "/runsc/cmd/sentry")
	source := run("go", "list", "-m", "-f", "{{.Dir}}", gvisorModule)
	for program, name := range map[string]string{"gvisor-sentry-prewarmer": "prewarmer", "gvisor-proc-umounter": "procumounter", "runsc-fd-parking": "fdparking"} {
		run("cc", "-O2", "-static", "-nostdlib", "-ffreestanding", "-fno-stack-protector",
			"-o", filepath.Join(sidecars, program), filepath.Join(source, "runsc", name, name+".c"))
	}
	goBuild(runsc, "/runsc")
	return err
}

// baseline is an OCI runtime that runs /bin/true.
type baseline struct {
	name  string
	times samples
	b     *bench
	args  []string
	runs  int
	// bundles each name a cgroup, so runs at the same time need one each.
	bundles []string
}

func runcBaseline(b *bench) *baseline { return newBaseline(b, "runc") }

// runscBaseline runs with no network, which is quicker than its default.
func runscBaseline(b *bench) *baseline {
	dir, err := runscDir()
	b.must(err)
	return newBaseline(b, filepath.Join(dir, "runsc"), "--network=none")
}

func newBaseline(b *bench, program string, flags ...string) *baseline {
	l := &baseline{name: "`" + filepath.Base(program) + " run`", b: b, bundles: []string{newBundle(b)}}
	l.args = append(append([]string{program}, flags...), "--root", harness.Dir(b), "run")
	l.sample()
	l.times = nil // that run warmed the caches
	return l
}

func (l *baseline) command(bundle string) *exec.Cmd {
	l.runs++
	cmd := harness.Cmd{Args: slices.Concat(l.args, []string{"--bundle", bundle, fmt.Sprintf("true%d", l.runs)})}.Exec(l.b)
	// A file, since a pipe would keep the clock running for stragglers.
	cmd.Stderr = os.Stderr
	return cmd
}

func (l *baseline) sample() {
	cmd := l.command(l.bundles[0])
	rest()
	l.times.time(func() { l.b.must(cmd.Run()) })
	rest()
}

// many returns the time for count runs, width at a time.
func (l *baseline) many(count, width int) time.Duration {
	for len(l.bundles) < count {
		l.bundles = append(l.bundles, newBundle(l.b))
	}
	var cmds []*exec.Cmd
	for _, bundle := range l.bundles[:count] {
		cmds = append(cmds, l.command(bundle))
	}
	rest()
	start := time.Now()
	l.b.each(count, width, func(i int) error { return cmds[i].Run() })
	return time.Since(start)
}

// newBundle is runc's default bundle, with the host's /usr for a root.
func newBundle(b *bench) string {
	bundle := harness.Dir(b)
	harness.Cmd{Args: []string{"runc", "spec"}, Dir: bundle}.Run(b).OK(b)
	file := filepath.Join(bundle, "config.json")
	text, err := os.ReadFile(file)
	b.must(err)
	var spec harness.Object
	b.must(json.Unmarshal(text, &spec))

	process := spec["process"].(harness.Object)
	process["args"], process["terminal"] = []string{"/bin/true"}, false
	// A relative path keeps the cgroup beneath this process's own.
	spec["linux"].(harness.Object)["cgroupsPath"] = "hutch-bench-" + filepath.Base(bundle)
	spec["mounts"] = append(spec["mounts"].([]any), harness.Object{"destination": "/usr", "source": "/usr", "type": "bind", "options": []string{"bind", "ro"}})
	b.must(os.MkdirAll(filepath.Join(bundle, "rootfs/usr"), 0o755))
	for _, name := range []string{"bin", "lib", "lib64"} {
		b.must(os.Symlink("usr/"+name, filepath.Join(bundle, "rootfs", name)))
	}
	text, err = json.Marshal(spec)
	b.must(errors.Join(err, os.WriteFile(file, text, 0o644)))
	return bundle
}
