package test

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/hutchbox/hutch/test/harness"
)

var installWithCgo = flag.Bool("install-cgo", false, "have TestGoInstall use cgo, as a plain go install does where there is a C compiler; it compiles gVisor again")

const (
	packedVersion = "1.2.3-rc.1"
	packedName    = "hutch_" + packedVersion + "_linux_" + runtime.GOARCH
	packedDeb     = "hutch_" + packedVersion + "_" + runtime.GOARCH + ".deb"
)

// buildScript runs a shell script that may compile, in dir.
func buildScript(t *testing.T, dir, script string, args ...string) string {
	t.Helper()
	return harness.Cmd{Args: append([]string{"sh", "-ec", script, "sh"}, args...), Dir: dir, Timeout: 10 * harness.Patience}.Run(t).OK(t)
}

// makeDist builds this architecture's packages, after the shell has run setUp.
func makeDist(t *testing.T, setUp string) string {
	t.Helper()
	out := harness.Dir(t)
	buildScript(t, harness.Root(), setUp+`; make dist ARGS="$1"`, fmt.Sprintf("-platforms linux/%s -version %s -out %s", runtime.GOARCH, packedVersion, out))
	return out
}

// wantMainJobs has an ordinary user do both of hutch's jobs with program.
func wantMainJobs(t *testing.T, program, version string) *harness.Server {
	t.Helper()
	s := harness.Start(t, harness.Options{Program: program, User: true, Flags: []string{"--pool", "0"}})
	if got := s.CLI(t, "version").OK(t); !strings.HasPrefix(got, "hutch "+version+" (commit ") {
		t.Errorf("the version should be %s: %s", version, got)
	}
	runCSVExample(t, s, nil)
	if got := s.CLI(t, "run", "--no-workspace", "--", "sh", "-c", "echo $((6*7))").OK(t); got != "42" {
		t.Errorf("hutch run printed %q", got)
	}
	return s
}

func wantShipped(t *testing.T, s *harness.Server, unit, documents string) {
	t.Helper()
	buildScript(t, harness.Root(), `cmp deploy/hutch.service "$1"; cmp LICENSE "$2/LICENSE"`, unit, documents)
	notices, _ := os.ReadFile(filepath.Join(documents, "THIRD-PARTY-NOTICES"))
	wanted := []string{"The Go standard library", "The xterm.js authors"}
	// Go records in each program the modules that it was linked from.
	for line := range strings.Lines(buildScript(t, harness.Root(), `go version -m "$1"*`, s.Program)) {
		if fields := strings.Fields(line); fields[0] == "dep" {
			wanted = append(wanted, fields[1]+" "+fields[2]+": ")
		}
	}
	if len(wanted) < 20 {
		t.Errorf("the programs list only %q", wanted)
	}
	for _, name := range wanted {
		if !strings.Contains(string(notices), name) {
			t.Errorf("the notices lack %q", name)
		}
	}
	terminal, _ := os.ReadFile(harness.Root("internal/web/xterm/xterm.js"))
	if program, _ := os.ReadFile(s.Program); len(terminal) == 0 || !strings.Contains(string(program), string(terminal)) {
		t.Error("the program lacks the dashboard's terminal")
	}
}

func TestDistPackagesDoTheMainJobs(t *testing.T) {
	t.Parallel()
	dist := makeDist(t, "umask 022")
	if checked := buildScript(t, dist, "sha256sum --strict --check SHA256SUMS"); strings.Count(checked, ": OK") != 5 {
		t.Errorf("the checksums cover:\n%s", checked)
	}

	t.Run("deb", func(t *testing.T) {
		root := harness.Dir(t)
		const dpkg = `dpkg --root="$PWD" --log=/dev/null --force-not-root --force-bad-path --force-script-chrootless `
		buildScript(t, root, `mkdir -p var/lib/dpkg; `+dpkg+`--install "$1"`, filepath.Join(dist, packedDeb))
		if got := buildScript(t, root, dpkg+"--verify hutch; "+dpkg+"--status hutch | grep Version"); got != "Version: 1.2.3~rc.1" {
			t.Errorf("dpkg says: %s", got)
		}
		s := wantMainJobs(t, root+"/usr/bin/hutch", packedVersion)
		wantShipped(t, s, root+"/usr/lib/systemd/system/hutch.service", root+"/usr/share/doc/hutch")
		buildScript(t, root, `test -x ".$(sed -n 's/^ExecStart=\([^ ]*\).*/\1/p' usr/lib/systemd/system/hutch.service)"`)
		buildScript(t, root, dpkg+"--purge hutch; test ! -e usr/bin/hutch")
	})
	t.Run("tar.gz", func(t *testing.T) {
		root := harness.Dir(t)
		buildScript(t, root, `tar -xzf "$1.tar.gz"; ln -s "$2/bin/hutch" hutch`, filepath.Join(dist, packedName), packedName)
		s := wantMainJobs(t, root+"/hutch", packedVersion)
		s.Program = filepath.Join(root, packedName, "bin/hutch")
		wantShipped(t, s, filepath.Join(root, packedName, "hutch.service"), filepath.Join(root, packedName))
	})
	t.Run("image", func(t *testing.T) { wantImageToServe(t, dist) })
	t.Run("the same again", func(t *testing.T) {
		again := makeDist(t, "umask 077; export TZ=Pacific/Chatham")
		buildScript(t, dist, `diff SHA256SUMS "$1/SHA256SUMS"`, again)
	})
}

func TestGoInstallFromACloneDoesTheMainJobs(t *testing.T) {
	t.Parallel()
	dir, cgo := harness.Dir(t), "0"
	if *installWithCgo {
		cgo = "1"
	}
	// The origin has the checkout's files as they are now, and nothing that git
	// ignores. -trimpath lets the clone use the checkout's build cache.
	buildScript(t, dir, `
		git init -q --bare origin.git
		export GIT_DIR="$PWD/origin.git" GIT_WORK_TREE="$1"
		git add -A
		git -c user.name=test -c user.email=test@example.com -c commit.gpgSign=false commit -qm all
		git -c tag.gpgSign=false tag v1.4.2
		unset GIT_DIR GIT_WORK_TREE
		git clone -q "file://$PWD/origin.git" clone
		cd clone
		CGO_ENABLED=$2 GOFLAGS=-trimpath GOBIN="$PWD/../bin" go install ./cmd/...
		cd .. && rm -rf clone origin.git`, harness.Root(), cgo)
	s := wantMainJobs(t, dir+"/bin/hutch", "1.4.2")
	if *installWithCgo {
		wantCleanCard(t, s.Command(verifyArgs("--json")...))
	}
}
