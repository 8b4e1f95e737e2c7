package harness

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// supervise starts a server and adopts its orphans, so that every process that
// stems from the server, however detached, can be found beneath this one. It
// writes the server's pid, then its exit status, to descriptor 3, and ends with
// the last of them. Its arguments are Cmd.User and the server's command line.
func supervise() error {
	report := os.NewFile(3, "report")
	unix.CloseOnExec(3)
	user, err := strconv.ParseBool(os.Args[1])
	// Tests that run without root have capabilities that a server must not get.
	runtime.LockOSThread()
	err = errors.Join(err,
		unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0),
		unix.Prctl(unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0))
	if err != nil {
		return err
	}
	cmd := exec.Command(os.Args[2], os.Args[3:]...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Credential: credential(user)}
	if err := cmd.Start(); err != nil {
		return err
	}
	fmt.Fprintln(report, cmd.Process.Pid)
	for {
		pid, code, err := reap()
		if errors.Is(err, unix.ECHILD) {
			return nil
		}
		if err != nil {
			return err
		}
		if pid == cmd.Process.Pid {
			fmt.Fprintln(report, code)
		}
	}
}
