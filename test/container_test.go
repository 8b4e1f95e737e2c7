package test

import (
	"errors"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/hutchbox/hutch/test/harness"
)

// These tests are about what only the container tier does. Every other test runs
// on it too, with -isolation container.

func onContainers(t *testing.T, test func(t *testing.T, options harness.Options)) {
	if os.Geteuid() != 0 {
		t.Skip("only root can give the tests' user subordinate ids")
	}
	asRootAndRootless(t, func(t *testing.T, user bool) {
		test(t, harness.Options{Tier: harness.Container, User: user, Flags: []string{"--pool", "0"}})
	})
}

func TestContainerIsOfferedOnlyIfListedAndNeverInPlaceOfAnother(t *testing.T) {
	t.Parallel()
	harness.NeedsGVisor(t, "the shared server to itself")
	harness.Shared(t).Call(t, "POST", "/v2/sandboxes", harness.Object{"templateID": "base", "metadata": harness.Object{"hutch.isolation": "container"}}).
		Want(t, http.StatusBadRequest, "not offered", "--isolation")
	s := noServer(t, false)
	missing := "HUTCH_CONTAINER_RUNTIME=" + harness.Dir(t) + "/crun"
	wantOneLine(t, withVariables(s.Command("run", "--isolation", "container", "true"), missing).Run(t), 125, "apt install crun")
	if got := withVariables(s.Command("doctor", "--isolation", "container"), missing).Run(t); got.Code != 1 || !strings.Contains(got.Stdout, "apt install crun") {
		t.Error(got)
	}
}

func TestContainerPausesInPlaceAndItsFilesSurviveAReboot(t *testing.T) {
	onContainers(t, func(t *testing.T, options harness.Options) {
		s := harness.Start(t, options)
		box := s.Create(t, nil)
		inspect := func() string { return s.CLI(t, "inspect", box.ID).OK(t) }
		wantMentions(t, inspect(), "host's own kernel", "freezes it")
		if s.User {
			wantMentions(t, inspect(), "Disk has no limit")
		}
		box.Run(t, `echo kept >note; sudo install -m 4750 -g 7 note /opt/roots; sleep 9999 >/dev/null 2>&1 & echo $! >pid`).OK(t)

		box.Pause(t)
		wantMentions(t, inspect(), "frozen in the host's memory")
		s.Kill(t)
		s.Start(t)
		box.Connect(t)
		box.Run(t, `grep -q 'State:.S' /proc/$(<pid)/status`).OK(t)

		s.Stop(t) // which pauses it again
		s.KillAll(t)
		s.Start(t)
		wantMentions(t, inspect(), "only its files")
		box.Connect(t)
		if got := box.Run(t, `cat note; stat -c '%a %u:%g' /opt/roots; pgrep -c sleep`).Stdout; got != "kept\n4750 0:7\n0\n" {
			t.Errorf("after a reboot: %q", got)
		}

		// So it is if the keeper dies during a pause.
		box.Pause(t)
		for _, process := range s.Processes() {
			if process.Command == "hutch-container keeper" {
				_ = syscall.Kill(process.Pid, syscall.SIGKILL)
			}
		}
		harness.Eventually(t, func() error {
			if said := inspect(); !strings.Contains(said, "only its files") {
				return errors.New(said)
			}
			return nil
		})
		box.Connect(t)
		box.Run(t, "grep kept note").OK(t)

		// A kill or a files-only pause gives the memory back.
		idle := len(s.Processes()) - 1
		box.Pause(t)
		box.Kill(t)
		s.CLI(t, "pause", "--files-only", s.Create(t, nil).ID).OK(t)
		if left := s.Processes(); len(left) != idle {
			t.Errorf("still running: %v", left)
		}
	})
}

func TestContainerCopiesFilesAndRefusesToCopyMemory(t *testing.T) {
	onContainers(t, func(t *testing.T, options harness.Options) {
		options.Flags = append(options.Flags, "--isolation", "container,gvisor")
		s := harness.Start(t, options)
		box := s.Create(t, nil)
		box.Run(t, "echo first >note; sleep 9999 >/dev/null 2>&1 &").OK(t)
		for _, route := range []string{"/fork", "/snapshots"} {
			s.Call(t, "POST", box.Path()+route, harness.Object{}).Want(t, http.StatusBadRequest, "container tier", "memory: false")
		}
		child := s.CLI(t, "fork", "--files-only", box.ID).OK(t)
		s.Call(t, "POST", box.Path()+"/snapshots", harness.Object{"name": "first", "memory": false}).Want(t, http.StatusCreated)
		box.Run(t, "pgrep sleep && echo second >note").OK(t)
		s.Call(t, "POST", "/v2/sandboxes", harness.Object{"templateID": "first", "metadata": harness.Object{"hutch.isolation": "gvisor"}}).
			Want(t, http.StatusBadRequest, "container")
		box.Pause(t)
		s.CLI(t, "rollback", box.ID, "first").OK(t)
		for _, id := range []string{child, box.ID, s.Create(t, harness.Object{"templateID": "first"}).ID} {
			if got := s.CLI(t, "exec", id, "sh", "-c", "cat note; pgrep -c sleep").Stdout; got != "first\n0\n" {
				t.Errorf("%s has %q", id, got)
			}
		}
	})
}

func TestContainerRootLeavesNothingInAWorkspaceThatTheUserCannotTakeBack(t *testing.T) {
	onContainers(t, func(t *testing.T, options harness.Options) {
		s, dir := harness.NewServer(t, options), usersDir(t)
		in := func(args ...string) string {
			t.Helper()
			cmd := s.Command(args...)
			cmd.Dir = dir
			return cmd.Run(t).OK(t)
		}
		in("run", "--user", "root", "sh", "-ec", "mkdir -m 700 made; install -m 6700 /bin/true made/program; mkfifo made/pipe; ! mknod made/null c 1 3")
		in("run", "--no-workspace", "--no-toolchains", "sudo", "touch", "/usr/local/bin/installed")
		in("apply", "made/program")
		in("discard")
		wantOnlyPlainFiles(t, dir)
		harness.Cmd{Args: []string{"cmp", "/bin/true", dir + "/made/program"}, User: s.User}.Run(t).OK(t)
		wantMentions(t, in("doctor"), "share this host's kernel", "booted one")
	})
}

func TestUserWithNoSubordinateIDsGetsOnlyTheHostTemplateInAContainer(t *testing.T) {
	t.Parallel()
	if os.Geteuid() != 0 {
		t.Skip("only root can be another user")
	}
	const stranger = 61001
	s, dir := harness.NewServer(t, harness.Options{Tier: harness.Container, Data: harness.NewData(t, false)}), harness.Dir(t)
	harness.Cmd{Args: []string{"sh", "-c", `rm -rf "$1/cache"; chown 61001:61001 "$0" "$1" "$1/images" "$1/.."`, dir, s.Data}}.Run(t).OK(t)
	run := func(args ...string) (string, error) {
		command := s.Command(args...)
		command.Dir = dir
		cmd := command.Exec(t)
		cmd.SysProcAttr.Credential = &syscall.Credential{Uid: stranger, Gid: stranger}
		said, err := cmd.CombinedOutput()
		return string(said), err
	}
	if said, err := run("run", "-q", "sh", "-ec", "id -un; touch made ~/own; grep CapEff /proc/self/status"); err != nil || !strings.HasPrefix(said, "user\nCapEff:\t0000000000000000\n") {
		t.Errorf("%v: %s", err, said)
	}
	for want, args := range map[string][]string{
		"usermod --add-subuids": {"run", "--template", "base", "true"},
		"only its default user": {"run", "--user", "root", "true"},
	} {
		if said, err := run(args...); err == nil || !strings.Contains(said, want) {
			t.Errorf("%v: %v: %s", args, err, said)
		}
	}
	if said, err := run("doctor"); err != nil || !strings.Contains(said, "only the host template") {
		t.Errorf("%v: %s", err, said)
	}
}
