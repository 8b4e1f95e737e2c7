package server

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// trialRun is set for a server that must only check its settings and exit.
const trialRun = "_HUTCH_TRIAL"

// stopPending passes on a signal to stop that came during a restart in place.
const stopPending = "_HUTCH_STOP"

// ownProgram returns the path that this program was started by. Links are not
// resolved, so that an upgrade may replace the file or point a link elsewhere.
func ownProgram() (string, error) {
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	if path, err := exec.LookPath(os.Args[0]); err == nil {
		if path, err = filepath.Abs(path); err == nil {
			if target, err := filepath.EvalSymlinks(path); err == nil && target == self {
				return path, nil
			}
		}
	}
	return self, nil
}

// tryProgram makes sure that program runs and accepts the settings as they are
// now, before a working server is given up for it.
func tryProgram(ctx context.Context, program string) error {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	cmd := exec.CommandContext(ctx, program, os.Args[1:]...)
	cmd.Env = append(os.Environ(), trialRun+"=1")
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", program, err, strings.TrimSpace(string(output)))
	}
	return nil
}

// become replaces this process with program, which inherits the socket that is
// bound to address. It returns only on failure.
func become(program string, socket *os.File, address string) error {
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	var fd int
	if controlErr := raw.Control(func(held uintptr) { fd, err = unix.Dup(int(held)) }); controlErr != nil {
		return controlErr
	}
	if err != nil {
		return err
	}
	env := append(os.Environ(), fmt.Sprintf("%s=%d %s", inheritedListener, fd, address))
	return fmt.Errorf("cannot restart as %s; sandboxes are still running, so start the server again: %w", program, syscall.Exec(program, os.Args, env))
}
