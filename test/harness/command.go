package harness

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"
)

// Cmd is a program to run on the host side.
type Cmd struct {
	Args []string
	// Env is laid over the tests' own environment.
	Env   []string
	Dir   string
	Stdin string
	// User runs it as an ordinary user, and Host on another machine.
	User bool
	Host *Host
	// Timeout replaces Patience.
	Timeout time.Duration
}

// Result is how a command ended. Code is -1 if a signal ended it.
type Result struct {
	Stdout, Stderr string
	Code           int
}

func (r Result) String() string {
	return fmt.Sprintf("exit code %d\nstdout: %s\nstderr: %s", r.Code, r.Stdout, r.Stderr)
}

// OK fails t unless the command succeeded, and returns its output, trimmed.
func (r Result) OK(t T) string {
	t.Helper()
	if r.Code != 0 {
		t.Fatalf("the command failed: %v", r)
	}
	return strings.TrimSpace(r.Stdout)
}

// Exec returns the command unstarted, for a test that needs its pipes, terminal
// or signals. It ignores Stdin and Host. It is killed when t ends or time is up.
func (c Cmd) Exec(t T) *exec.Cmd {
	if c.Timeout == 0 {
		c.Timeout = Patience
	}
	ctx, cancel := context.WithTimeout(context.Background(), c.Timeout)
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, c.Args[0], c.Args[1:]...)
	cmd.Env = append(os.Environ(), c.Env...)
	cmd.Dir = c.Dir
	cmd.WaitDelay = 10 * time.Second
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: credential(c.User)}
	return cmd
}

// Run runs the command to its end.
func (c Cmd) Run(t T) Result {
	t.Helper()
	var stdout, stderr strings.Builder
	cmd := c.Exec(t)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(c.Stdin), &stdout, &stderr
	must(t, c.Host.Do(cmd.Start))
	if err := cmd.Wait(); err != nil && !errors.As(err, new(*exec.ExitError)) {
		t.Fatalf("%q: %v\nstdout: %s\nstderr: %s", c.Args, err, &stdout, &stderr)
	}
	return Result{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// credential is nil where the tests run as an ordinary user already.
func credential(user bool) *syscall.Credential {
	if !user || os.Geteuid() != 0 {
		return nil
	}
	return &syscall.Credential{Uid: userID, Gid: userID}
}

// GiveToUser makes the ordinary user the owner of each path, but not of what
// lies beneath it.
func GiveToUser(t T, paths ...string) {
	t.Helper()
	if id := credential(true); id != nil {
		for _, path := range paths {
			must(t, os.Lchown(path, int(id.Uid), int(id.Gid)))
		}
	}
}
