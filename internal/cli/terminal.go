package cli

import (
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"sync"
	"syscall"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/termtext"
)

func isTerminal(f *os.File) bool { return term.IsTerminal(int(f.Fd())) }

// inBackground reports that reading f would stop this process, as it does a
// job that was started with "&".
func inBackground(f *os.File) bool {
	foreground, err := unix.IoctlGetInt(int(f.Fd()), unix.TIOCGPGRP)
	return err == nil && foreground != 0 && foreground != unix.Getpgrp()
}

// interactive reports that a person is at all three standard streams.
func interactive() bool {
	return isTerminal(os.Stdin) && isTerminal(os.Stdout) && isTerminal(os.Stderr) && !inBackground(os.Stdin)
}

func terminalSize() client.Size {
	for _, f := range []*os.File{os.Stdout, os.Stdin, os.Stderr} {
		if columns, rows, err := term.GetSize(int(f.Fd())); err == nil && columns > 0 && rows > 0 {
			return client.Size{Columns: columns, Rows: rows}
		}
	}
	return client.Size{Columns: 80, Rows: 24}
}

// terminalEnv describes this terminal to a guest, which knows only the common kinds.
func terminalEnv() map[string]string {
	env := map[string]string{"TERM": "xterm-256color", "LANG": "C.UTF-8"}
	common := []string{"dumb", "linux", "vt100", "vt220", "xterm", "screen", "screen-256color", "tmux", "tmux-256color"}
	if kind := os.Getenv("TERM"); slices.Contains(common, kind) {
		env["TERM"] = kind
	}
	if colours := os.Getenv("COLORTERM"); colours != "" {
		env["COLORTERM"] = colours
	}
	return env
}

// guarded returns w, filtered if it is a terminal. A file or a pipe gets every
// byte as it is.
func guarded(w io.Writer) io.WriteCloser {
	if f, ok := w.(*os.File); ok && isTerminal(f) {
		return termtext.NewWriter(w)
	}
	return unclosed{w}
}

type unclosed struct{ io.Writer }

func (unclosed) Close() error { return nil }

// rawMode switches the terminal on standard input. Its zero value does nothing.
type rawMode struct {
	mu     sync.Mutex
	cooked *term.State
}

func newRawMode() (*rawMode, error) {
	if !isTerminal(os.Stdin) || inBackground(os.Stdin) {
		return &rawMode{}, nil
	}
	cooked, err := term.GetState(int(os.Stdin.Fd()))
	return &rawMode{cooked: cooked}, err
}

func (r *rawMode) enter() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.cooked != nil {
		_, _ = term.MakeRaw(int(os.Stdin.Fd()))
	}
}

func (r *rawMode) leave() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.cooked != nil {
		_ = term.Restore(int(os.Stdin.Fd()), r.cooked)
	}
}

// close leaves raw mode for good.
func (r *rawMode) close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.cooked != nil {
		_ = term.Restore(int(os.Stdin.Fd()), r.cooked)
	}
	r.cooked = nil
}

// screenReset undoes what a full-screen program leaves if it is cut off: colours,
// a hidden cursor, the alternate screen, and mouse, focus, paste and key modes.
const screenReset = "\x1b[0m\x1b[?25h\x1b[?1047l\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1004l\x1b[?1006l\x1b[?2004l\x1b[?1l\x1b>\x1b[<u"

// askHidden reads a line from the terminal without showing it.
func askHidden(cmd *cobra.Command, prompt string) ([]byte, error) {
	mode, err := newRawMode()
	if err != nil {
		return nil, err
	}
	defer mode.close()
	interrupts := make(chan os.Signal, 1)
	signal.Notify(interrupts, syscall.SIGINT, syscall.SIGTERM, syscall.SIGQUIT)
	defer signal.Stop(interrupts)

	fmt.Fprint(cmd.ErrOrStderr(), prompt)
	defer fmt.Fprintln(cmd.ErrOrStderr())
	var line []byte
	read := make(chan error, 1)
	go func() {
		var err error
		line, err = term.ReadPassword(int(os.Stdin.Fd()))
		read <- err
	}()
	select {
	case err := <-read:
		return line, err
	case sig := <-interrupts:
		return nil, signalStatus(sig)
	}
}
