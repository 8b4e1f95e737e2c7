package test

import (
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/creack/pty"

	"github.com/hutchbox/hutch/test/harness"
)

func TestExecPassesOnArgumentsStreamsAndStatus(t *testing.T) {
	s := harness.Shared(t)
	id := s.Create(t, nil).ID

	wantPrinted(t, s.CLI(t, "exec", id, "printf", "%s|", "a b", "$HOME", "", "--help", "--"), "a b|$HOME||--help|--|")
	wantPrinted(t, withVariables(s.Command("exec", "-u", "root", id[:10], "-w", "/etc", "-e", "A=1,2", "-e", "B", "--",
		"sh", "-c", "echo $USER $PWD $A $B"), "B=copied").Run(t), "root /etc 1,2 copied")
	got := s.CLI(t, "exec", id, "--", "sh", "-c", "echo out; echo err >&2; exit 3")
	if want := (harness.Result{Stdout: "out\n", Stderr: "err\n", Code: 3}); got != want {
		t.Errorf("got %v", got)
	}
	if got := s.CLI(t, "exec", id, "--", "sh", "-c", "kill -SEGV $$"); got.Code != 128+11 || got.Stderr != "" {
		t.Errorf("after a signal: %v", got)
	}
	wantOneLine(t, s.CLI(t, "exec", id, "--", "ls | wc"), 127, "sh -c 'ls | wc'")
	wantOneLine(t, s.CLI(t, "exec", id, "--", "/etc/passwd"), 126, "/etc/passwd")
	wantOneLine(t, s.CLI(t, "exec", "-u", "nobody2", id, "--", "true"), 125, "nobody2")
	wantOneLine(t, s.CLI(t, "exec", "inosuchsandbox", "--", "true"), 125, "hutch ls")
	wantOneLine(t, s.CLI(t, "exec", id), 125, "COMMAND")
}

func cliNoise(n int) string {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return string(data)
}

func TestExecPipesBinaryInputToItsEnd(t *testing.T) {
	s := harness.Shared(t)
	id, input := s.Create(t, nil).ID, cliNoise(8<<20)
	if got := withStdin(s.Command("exec", id, "cat"), input).Run(t); got.Code != 0 || got.Stdout != input {
		t.Errorf("status %d, %d bytes back, stderr %q", got.Code, len(got.Stdout), got.Stderr)
	}
	wantPrinted(t, withStdin(s.Command("exec", id, "head", "-c0"), input).Run(t), "")
}

func TestExecReadsNoMoreInputThanTheCommandTakes(t *testing.T) {
	s := harness.Shared(t)
	b := s.Create(t, nil)
	path := harness.Dir(t) + "/input"
	cliMust(t, os.WriteFile(path, nil, 0o644))
	cliMust(t, os.Truncate(path, 64<<20))
	input, err := os.Open(path)
	cliMust(t, err)
	defer input.Close()
	cmd := s.Command("exec", b.ID, "sh", "-c", "head -c1 >/dev/null; sleep 1").Exec(t)
	cmd.Stdin = input
	cliMust(t, cmd.Run())
	if read, _ := input.Seek(0, io.SeekCurrent); read == 0 || read > 4<<20 {
		t.Errorf("hutch read %d bytes for a command that took one", read)
	}
}

func awaitNoGuestProcess(t *testing.T, b *harness.Sandbox, name string) {
	t.Helper()
	harness.Eventually(t, func() error {
		if left := b.Run(t, "pgrep -ax "+name); left.Code != 1 {
			return fmt.Errorf("still there: %v", left)
		}
		return nil
	})
}

func TestExecEndsWithItsReader(t *testing.T) {
	s := harness.Shared(t)
	b := s.Create(t, nil)
	command := s.Command()
	command.Args = []string{"bash", "-c", `"$0" exec "$1" yes | head -1; echo "${PIPESTATUS[0]}"`, s.Program, b.ID}
	wantPrinted(t, command.Run(t), "y\n141")
	awaitNoGuestProcess(t, b, "yes")
}

func TestExecCanBeStoppedWhileItsReaderIsStuck(t *testing.T) {
	s := harness.Shared(t)
	b := s.Create(t, nil)
	session := &cliSession{cmd: s.Command("exec", b.ID, "yes").Exec(t)}
	output, err := session.cmd.StdoutPipe()
	cliMust(t, err)
	cliMust(t, session.cmd.Start())
	_, err = output.Read(make([]byte, 1))
	cliMust(t, err)
	session.signal(t, syscall.SIGTERM)
	session.wantExit(t, 128+15)
	awaitNoGuestProcess(t, b, "yes")
}

func TestExecPassesOnSignals(t *testing.T) {
	s := harness.Shared(t)
	session := startOnPipes(t, s.Command("exec", s.Create(t, nil).ID, "sh", "-c",
		`trap "echo got INT" INT; trap "echo got USR1" USR1; echo ready; while [ $((i+=1)) -lt 600 ]; do sleep 0.2; done`))
	session.stdout.await(t, "ready")
	session.signal(t, syscall.SIGINT)
	session.stdout.await(t, "got INT")
	session.signal(t, syscall.SIGUSR1)
	session.stdout.await(t, "got USR1")
	session.signal(t, syscall.SIGTERM)
	session.wantExit(t, 128+15)
}

func TestExecTimeoutKillsTheWholeGroup(t *testing.T) {
	s := harness.Shared(t)
	b := s.Create(t, nil)
	wantOneLine(t, s.CLI(t, "exec", "--timeout", "1s", b.ID, "sh", "-c", "sleep 301 & sleep 302 & wait"), 124, "--timeout")
	awaitNoGuestProcess(t, b, "sleep")

	pid := s.CLI(t, "exec", "--detach", b.ID, "sleep", "303").OK(t)
	wantPrinted(t, b.Run(t, "pgrep -x sleep"), pid)
}

func TestShellIsRawResizesAndRestoresTheTerminal(t *testing.T) {
	s := harness.Shared(t)
	b := s.Create(t, nil)
	shell := startOnTerminal(t, s.Command("shell", b.ID))
	shell.awaitRaw(t, true)
	shell.send(t, "sh -c 'trap \"stty size\" WINCH; trap \"echo got $((1+1)); exit\" INT; stty size; for i in $(seq 600); do sleep 0.2; done'\r")
	shell.stdout.await(t, "24 80")
	cliMust(t, pty.Setsize(shell.terminal, &pty.Winsize{Cols: 120, Rows: 40}))
	shell.stdout.await(t, "40 120")
	shell.send(t, "\x03")
	shell.stdout.await(t, "got 2")
	shell.send(t, "exit 7\r")
	shell.wantExit(t, 7)
	shell.awaitRaw(t, false)

	shell = startOnTerminal(t, s.Command("shell", b.ID))
	shell.awaitRaw(t, true)
	wantPrinted(t, s.CLI(t, "kill", b.ID), b.ID)
	shell.wantExit(t, 125)
	shell.awaitRaw(t, false)
	shell.stdout.await(t, "has ended (killed)")
}

func TestOutputWithNoTerminalCannotSteerOurs(t *testing.T) {
	s := harness.Shared(t)
	session := startOnTerminal(t, s.Command("exec", "--no-tty", s.Create(t, nil).ID, "printf", `\033]0;title\a\033[2Jend`))
	session.wantExit(t, 0)
	session.stdout.await(t, `\x1b]0;title\a\x1b[2Jend`)
}

func TestExecLosesNothingAcrossPauseAndRestarts(t *testing.T) {
	s := harness.Start(t, harness.Options{Flags: []string{"--pool", "0"}})
	b := s.Create(t, nil)
	session := startOnPipes(t, s.Command("exec", b.ID, "sh", "-c", "cat; exit 5"))

	// Input flows all the while, so that some is in flight at each break.
	sent, stop, stopped := sha256.New(), make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		for i := range 100_000 {
			select {
			case <-stop:
				return
			case <-time.After(2 * time.Millisecond):
				_, _ = fmt.Fprintf(io.MultiWriter(session.input, sent), "%d %s\n", i, strings.Repeat("x", 1000))
			}
		}
	}()
	awaitMore := func() {
		t.Helper()
		before := len(session.stdout.String())
		harness.Eventually(t, func() error {
			if len(session.stdout.String()) < before+200_000 {
				return fmt.Errorf("the output has stopped; hutch said %q", session.stderr.String())
			}
			return nil
		})
	}
	awaitMore()
	wantPrinted(t, s.CLI(t, "pause", b.ID), b.ID)
	session.stderr.await(t, "hutch resume "+b.ID)
	wantPrinted(t, s.CLI(t, "resume", b.ID), b.ID)
	awaitMore()
	s.Kill(t)
	s.Start(t)
	awaitMore()
	s.Stop(t)
	s.Start(t)
	awaitMore()

	close(stop)
	<-stopped
	cliMust(t, session.input.Close())
	session.wantExit(t, 5)
	if got := sha256.Sum256([]byte(session.stdout.String())); string(got[:]) != string(sent.Sum(nil)) {
		t.Error("the output differs from the input")
	}
}

func TestShellHandsBackTheTerminalWhileItWaits(t *testing.T) {
	s := harness.Shared(t)
	b := s.Create(t, nil)
	shell := startOnTerminal(t, s.Command("shell", b.ID))
	shell.awaitRaw(t, true)
	shell.send(t, "x=41; echo set$x\r")
	shell.stdout.await(t, "set41")
	b.Pause(t)
	shell.awaitRaw(t, false)
	b.Connect(t)
	shell.awaitRaw(t, true)
	shell.send(t, "echo now$((x+1))\r")
	shell.stdout.await(t, "now42")
	b.Pause(t)
	shell.awaitRaw(t, false)
	shell.send(t, "\x03")
	shell.wantExit(t, 128+2)
}
