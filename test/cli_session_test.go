package test

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/test/harness"
)

// cliSession is a hutch command that a test talks to while it runs.
type cliSession struct {
	cmd            *exec.Cmd
	input          io.WriteCloser
	stdout, stderr cliTranscript
	// terminal and device are the two ends of its pty, if it has one.
	terminal, device *os.File
}

type cliTranscript struct {
	mu   sync.Mutex
	text strings.Builder
	// writer, if set, is the command that writes it.
	writer *exec.Cmd
}

func (c *cliTranscript) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.text.Write(p)
}

func (c *cliTranscript) String() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.text.String()
}

func (c *cliTranscript) await(t *testing.T, want string) {
	t.Helper()
	var exitedAt time.Time
	harness.Eventually(t, func() error {
		text := c.String()
		if strings.Contains(text, want) {
			return nil
		}
		if exitedAt.IsZero() && c.writer != nil && hasExited(c.writer) {
			exitedAt = time.Now()
		}
		if !exitedAt.IsZero() && time.Since(exitedAt) > 10*time.Second {
			t.Fatalf("hutch has exited with no %q in %q", want, text)
		}
		return fmt.Errorf("no %q in %q", want, text)
	})
}

// hasExited leaves the status for Wait.
func hasExited(cmd *exec.Cmd) bool {
	var info unix.Siginfo
	err := unix.Waitid(unix.P_PID, cmd.Process.Pid, &info, unix.WEXITED|unix.WNOHANG|unix.WNOWAIT, nil)
	return err != nil || info.Signo != 0
}

func cliMust(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func startOnPipes(t *testing.T, command harness.Cmd) *cliSession {
	t.Helper()
	s := &cliSession{cmd: command.Exec(t)}
	s.cmd.Stdout, s.cmd.Stderr = &s.stdout, &s.stderr
	s.stdout.writer, s.stderr.writer = s.cmd, s.cmd
	var err error
	s.input, err = s.cmd.StdinPipe()
	cliMust(t, err)
	cliMust(t, s.cmd.Start())
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("%q said: %s", command.Args[1:], s.stderr.String())
		}
	})
	return s
}

// startOnTerminal gives the command an 80 by 24 terminal.
func startOnTerminal(t *testing.T, command harness.Cmd) *cliSession {
	t.Helper()
	terminal, device, err := pty.Open()
	cliMust(t, err)
	t.Cleanup(func() { _, _ = device.Close(), terminal.Close() })
	cliMust(t, pty.Setsize(terminal, &pty.Winsize{Cols: 80, Rows: 24}))
	s := &cliSession{cmd: command.Exec(t), input: terminal, terminal: terminal, device: device}
	s.cmd.Stdin, s.cmd.Stdout, s.cmd.Stderr = device, device, device
	s.stdout.writer = s.cmd
	s.cmd.SysProcAttr.Setsid, s.cmd.SysProcAttr.Setctty = true, true
	cliMust(t, s.cmd.Start())
	go io.Copy(&s.stdout, terminal) //nolint:errcheck // it ends with the terminal
	return s
}

func (s *cliSession) send(t *testing.T, text string) {
	t.Helper()
	_, err := io.WriteString(s.input, text)
	cliMust(t, err)
}

func (s *cliSession) signal(t *testing.T, signal syscall.Signal) {
	t.Helper()
	cliMust(t, s.cmd.Process.Signal(signal))
}

func (s *cliSession) wantExit(t *testing.T, want int) {
	t.Helper()
	_ = s.cmd.Wait()
	if got := s.cmd.ProcessState.ExitCode(); got != want {
		t.Fatalf("%v, want status %d\nstdout: %.2000s\nstderr: %s", s.cmd.ProcessState, want, s.stdout.String(), s.stderr.String())
	}
}

func (s *cliSession) awaitRaw(t *testing.T, raw bool) {
	t.Helper()
	if raw {
		s.awaitModes(t, 0)
	} else {
		s.awaitModes(t, unix.ICANON|unix.ECHO)
	}
}

// awaitHidden waits until the terminal reads lines without showing them.
func (s *cliSession) awaitHidden(t *testing.T) {
	t.Helper()
	s.awaitModes(t, unix.ICANON)
}

func (s *cliSession) awaitModes(t *testing.T, want uint32) {
	t.Helper()
	harness.Eventually(t, func() error {
		modes, err := unix.IoctlGetTermios(int(s.device.Fd()), unix.TCGETS)
		if err == nil && modes.Lflag&(unix.ICANON|unix.ECHO) != want {
			err = fmt.Errorf("the terminal's modes are %#x; the screen shows %q", modes.Lflag, s.stdout.String())
		}
		return err
	})
}

// wantOneLine checks that a command failed with this status and a single line
// that holds each of words.
func wantOneLine(t *testing.T, got harness.Result, status int, words ...string) {
	t.Helper()
	ok := got.Code == status && strings.HasPrefix(got.Stderr, "hutch: ") && strings.Count(got.Stderr, "\n") == 1
	for _, word := range words {
		ok = ok && strings.Contains(got.Stderr, word)
	}
	if !ok {
		t.Errorf("want status %d and one line with %q; got %v", status, words, got)
	}
}

func wantPrinted(t *testing.T, got harness.Result, want string) {
	t.Helper()
	if got.Code != 0 || got.Stderr != "" || strings.TrimSpace(got.Stdout) != want {
		t.Errorf("want only %q; got %v", want, got)
	}
}

func wantMentions(t *testing.T, text string, words ...string) {
	t.Helper()
	for _, word := range words {
		if !strings.Contains(text, word) {
			t.Errorf("no %q in:\n%s", word, text)
		}
	}
}

func withStdin(command harness.Cmd, input string) harness.Cmd {
	command.Stdin = input
	return command
}

func withVariables(command harness.Cmd, pairs ...string) harness.Cmd {
	command.Env = append(command.Env, pairs...)
	return command
}
