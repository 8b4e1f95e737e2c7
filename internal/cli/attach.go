package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/signal"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/client"
)

const (
	// callWait bounds a signal or a resize.
	callWait = 10 * time.Second
	// endWait is how long a command that was told to end may take to do so.
	endWait = 3 * time.Second
	// quietWait is how long the command may be out of reach before we say so.
	quietWait = 2 * time.Second
)

// attachment runs one command in the foreground, joined to hutch's own streams,
// signals and exit status.
type attachment struct {
	command client.Command
	// terminal gives the command one, and makes ours raw.
	terminal bool
	noInput  bool
	timeout  duration
	// ownsSandbox says that the sandbox ends with hutch, so nothing is left running.
	ownsSandbox bool

	cmd     *cobra.Command
	process *client.Process
	mode    *rawMode
	// away is set while the user has been told that the command is out of reach.
	away atomic.Bool
	// writes counts the starts and the ends of writes, so it is odd during one.
	writes atomic.Uint64
	// broken gets the first error from hutch's own streams.
	broken chan error
}

// terminalFlags are the flags that choose whether a command gets a terminal.
type terminalFlags struct{ force, never bool }

func (f *terminalFlags) add(cmd *cobra.Command) {
	cmd.Flags().BoolVarP(&f.force, "tty", "t", false, "give the command a terminal even if hutch has none")
	cmd.Flags().BoolVarP(&f.never, "no-tty", "T", false, "give the command pipes even if hutch has a terminal")
}

func (f *terminalFlags) wanted() bool { return !f.never && (f.force || interactive()) }

// run returns nil if the command succeeded, and otherwise its exitStatus or
// hutch's own failure.
func (a *attachment) run(cmd *cobra.Command, sandbox *client.Sandbox, signals <-chan os.Signal) error {
	a.cmd, a.mode, a.broken = cmd, &rawMode{}, make(chan error, 1)
	ctx, cancel := context.WithCancel(cmd.Context())
	defer cancel()
	var timedOut <-chan time.Time
	if a.timeout > 0 {
		timedOut = time.After(time.Duration(a.timeout))
		// The sandbox keeps this later deadline even if hutch is killed.
		ctx, cancel = context.WithTimeout(ctx, time.Duration(a.timeout)+callWait+endWait)
		defer cancel()
	}
	// Catching SIGPIPE turns it into an error from the write.
	notices := make(chan os.Signal, 4)
	signal.Notify(notices, syscall.SIGWINCH, syscall.SIGCONT, syscall.SIGPIPE)
	defer signal.Stop(notices)

	err := interruptible(ctx, signals, func(ctx context.Context) (err error) {
		a.process, err = sandbox.Start(ctx, a.describe())
		return err
	})
	if err != nil {
		if a.process != nil {
			_ = a.signal(guestKill)
		}
		return err
	}
	if a.terminal && !a.noInput {
		if a.mode, err = newRawMode(); err != nil {
			_ = a.signal(guestKill)
			return fmt.Errorf("cannot use the terminal; pass --no-tty: %w", err)
		}
		a.mode.enter()
		defer a.mode.close()
	}
	if a.command.Stdin {
		go a.sendInput(ctx)
	}
	ended := make(chan error, 1)
	go func() { ended <- a.wait(ctx) }()
	return a.supervise(ended, signals, notices, timedOut)
}

func (a *attachment) describe() client.Command {
	a.command.Stdin = !a.noInput && !inBackground(os.Stdin) && (a.terminal || !isNull(os.Stdin))
	if a.terminal {
		env := terminalEnv()
		maps.Copy(env, a.command.Env)
		a.command.Env, a.command.Terminal = env, new(terminalSize())
	}
	return a.command
}

func isNull(f *os.File) bool {
	info, err := f.Stat()
	null, nullErr := os.Stat(os.DevNull)
	return err != nil || (nullErr == nil && os.SameFile(info, null))
}

// supervise acts on what happens to hutch until the command has ended.
func (a *attachment) supervise(ended <-chan error, signals, notices <-chan os.Signal, timedOut <-chan time.Time) error {
	// verdict, once set, replaces the command's own status.
	var verdict error
	var overdue <-chan time.Time
	// A reader that has stopped would keep us from ever seeing the command's end.
	var stalled <-chan time.Time
	var lastSignal os.Signal
	var writes uint64
	end := func(signal int, why error) {
		if verdict != nil {
			return
		}
		if verdict, overdue = why, time.After(endWait); a.signal(signal) != nil {
			overdue = time.After(0)
		}
	}
	for {
		select {
		case err := <-ended:
			if verdict != nil {
				return a.conclude(verdict)
			}
			return a.conclude(err)
		case <-overdue:
			if a.signal(guestKill) != nil && !a.ownsSandbox {
				a.note("the command is out of reach and may still be running")
			}
			return a.conclude(verdict)
		case <-timedOut:
			end(guestKill, timeoutError{a.timeout})
		case err := <-a.broken:
			if errors.Is(err, syscall.EPIPE) {
				end(guestPipe, exitStatus(exitSignalled+guestPipe))
			} else {
				end(guestKill, err)
			}
		case sig := <-signals:
			if a.away.Load() || a.signal(passedOn[sig]) != nil {
				if !a.ownsSandbox {
					a.note("left the command, which is out of reach, as it was")
				}
				return a.conclude(signalStatus(sig))
			}
			if slices.Contains(endingSignals, sig) && stalled == nil {
				lastSignal, writes, stalled = sig, a.writes.Load(), time.After(endWait)
			}
		case <-stalled:
			stalled = nil
			if a.writes.Load()%2 == 0 {
				continue
			}
			if writes == a.writes.Load() {
				_ = a.signal(guestKill)
				return signalStatus(lastSignal)
			}
			writes, stalled = a.writes.Load(), time.After(endWait)
		case sig := <-notices:
			if sig == syscall.SIGCONT && !a.away.Load() {
				a.mode.enter()
			}
			if sig != syscall.SIGPIPE {
				a.resize()
			}
		}
	}
}

// timeoutError reports that --timeout ended the command.
type timeoutError struct{ after duration }

func (e timeoutError) Error() string {
	return fmt.Sprintf("the command was killed after %s; give it a longer --timeout", e.after.String())
}

// conclude tidies the screen after a command that had no chance to.
func (a *attachment) conclude(result error) error {
	status, isStatus := errors.AsType[exitStatus](result)
	if cutOff := result != nil && (!isStatus || status > exitSignalled); cutOff && a.terminal && isTerminal(os.Stdout) {
		_, _ = io.WriteString(os.Stdout, screenReset)
	}
	return result
}

func (a *attachment) note(text string) {
	a.mode.leave()
	notef(a.cmd, "%s", text)
}

func (a *attachment) signal(number int) error {
	ctx, cancel := context.WithTimeout(context.Background(), callWait)
	defer cancel()
	return a.process.Signal(ctx, number)
}

func (a *attachment) resize() {
	if a.terminal && !a.away.Load() {
		ctx, cancel := context.WithTimeout(context.Background(), callWait)
		defer cancel()
		_ = a.process.Resize(ctx, terminalSize()) // done again on reattaching
	}
}

func (a *attachment) fail(err error) {
	select {
	case a.broken <- err:
	default:
	}
}

// wait copies the command's output until it ends, and returns its exitStatus.
func (a *attachment) wait(ctx context.Context) error {
	var stdout, stderr io.WriteCloser = unclosed{os.Stdout}, guarded(os.Stderr)
	if !a.terminal {
		stdout = guarded(os.Stdout)
	}
	defer stdout.Close()
	defer stderr.Close()
	var lost time.Time
	var failure error
	output := func(w io.Writer) io.Writer {
		return writerFunc(func(p []byte) {
			if failure == nil {
				a.writes.Add(1)
				defer a.writes.Add(1)
				if _, failure = w.Write(p); failure != nil {
					a.fail(fmt.Errorf("cannot write the command's output: %w", failure))
				}
			}
		})
	}
	exit, err := a.process.Wait(ctx, client.Output{
		Stdout: output(stdout),
		Stderr: output(stderr),
		Waiting: func(reason string) {
			if lost.IsZero() {
				lost = time.Now()
			}
			if time.Since(lost) > quietWait && !a.away.Swap(true) {
				a.note(reason + "; waiting (Ctrl-C gives up)")
			}
		},
		Attached: func() {
			if lost = (time.Time{}); a.away.Swap(false) {
				a.note("attached again")
				a.mode.enter()
			}
			a.resize()
		},
	})
	switch {
	case err != nil:
		return err
	case errors.Is(failure, syscall.EPIPE):
		return exitStatus(exitSignalled + guestPipe)
	case failure != nil:
		return fmt.Errorf("cannot write the command's output: %w", failure)
	default:
		return statusOf(exit)
	}
}

// statusOf keeps whatever a guest claims from wrapping round to success.
func statusOf(exit client.Exit) error {
	switch {
	case exit.Signal > 0:
		return exitStatus(exitSignalled + min(exit.Signal, 127))
	case exit.Code < 0 || exit.Code > 255:
		return exitStatus(255)
	case exit.Code > 0:
		return exitStatus(exit.Code)
	default:
		return nil
	}
}

type writerFunc func([]byte)

func (w writerFunc) Write(p []byte) (int, error) {
	w(p)
	return len(p), nil
}

// sendInput reads no further than the command has room for. It may be left
// blocked on standard input, which cannot be interrupted, until hutch exits.
func (a *attachment) sendInput(ctx context.Context) {
	const endOfFile = "\x04"
	buffer := make([]byte, 512<<10)
	atLineStart := true
	for {
		n, err := os.Stdin.Read(buffer)
		if n > 0 {
			if a.process.Input(ctx, buffer[:n]) != nil {
				return // the command takes no more
			}
			atLineStart = buffer[n-1] == '\n'
		}
		switch {
		case err == nil:
			continue
		case !errors.Is(err, io.EOF) && !errors.Is(err, syscall.EIO):
			a.fail(fmt.Errorf("cannot read the command's input: %w", err))
		case !a.terminal:
			_ = a.process.CloseInput(ctx)
		case atLineStart:
			_ = a.process.Input(ctx, []byte(endOfFile))
		default:
			// The first only finishes the line.
			_ = a.process.Input(ctx, []byte(endOfFile+endOfFile))
		}
		return
	}
}
