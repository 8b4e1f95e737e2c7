package gvisor_test

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/hutchbox/hutch/internal/runtime/contract"
	"github.com/hutchbox/hutch/internal/runtime/gvisor"
	"github.com/hutchbox/hutch/internal/runtime/hostside"
)

func TestContract(t *testing.T) { contract.Run(t, tier()) }

func TestDoctorFindsNothingWrongWhereMachinesRun(t *testing.T) {
	for _, finding := range gvisor.Check(t.Context(), gvisor.Settings{Programs: programs}) {
		if finding.Problem != "" {
			t.Errorf("%+v", finding)
		}
	}
}

// An unused id that is not the keeper's.
const ordinaryUser = hostside.DefaultUID + 1

// Whoever runs the tests, they also run as an ordinary user.
func TestAsAnOrdinaryUser(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("every other test is running as one")
	}
	rerun(t, "TestContract|TestDoctor|TestANewKeeper|TestAttached", &syscall.SysProcAttr{
		Credential: &syscall.Credential{Uid: ordinaryUser, Gid: ordinaryUser},
	})
}

func TestAsRootOfAUserNamespaceWithOneUser(t *testing.T) {
	t.Parallel()
	rerun(t, "TestContract/Shares", asLoneRoot())
}

func asLoneRoot() *syscall.SysProcAttr {
	uid, gid := os.Geteuid(), os.Getegid()
	attr := &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWUSER}
	if uid == 0 {
		uid, gid = ordinaryUser, ordinaryUser
		attr.Credential = &syscall.Credential{NoSetGroups: true}
	}
	attr.UidMappings = []syscall.SysProcIDMap{{HostID: uid, Size: 1}}
	attr.GidMappings = []syscall.SysProcIDMap{{HostID: gid, Size: 1}}
	return attr
}

// rerunVariable is set in the process that rerun starts.
const rerunVariable = "HUTCH_TEST_RERUN"

// rerun runs some of this program's tests as someone else, with the fixtures
// where anyone can read them.
func rerun(t *testing.T, tests string, as *syscall.SysProcAttr) {
	dir, err := os.MkdirTemp("", "hutch-rerun")
	must(t, err)
	t.Cleanup(func() { must(t, os.RemoveAll(dir)) })
	must(t, os.Chmod(dir, 0o777))
	self, err := os.Executable()
	must(t, err)
	for name, from := range map[string]string{
		"test": self, "image": image,
		"hutch-gvisor": filepath.Join(programs, "hutch-gvisor"), "hutch-guest": filepath.Join(programs, "hutch-guest"),
	} {
		info, err := os.Stat(from)
		must(t, err)
		if to := filepath.Join(dir, name); info.Mode()&0o004 == 0 || os.Link(from, to) != nil {
			must(t, contract.CopyFile(to, from, 0o755))
		}
	}
	cmd := exec.CommandContext(t.Context(), filepath.Join(dir, "test"), "-test.run="+tests, "-test.v")
	cmd.Env = []string{rerunVariable + "=1", "TMPDIR=" + dir, programsVariable + "=" + dir, imageVariable + "=" + filepath.Join(dir, "image")}
	cmd.Dir, cmd.SysProcAttr = dir, as
	output, err := cmd.CombinedOutput()
	if err != nil || !bytes.Contains(output, []byte("--- PASS")) {
		t.Fatalf("%v\n%s", err, output)
	}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
