package keeper

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// reaper waits for every child of the keeper. As the first process of a PID
// namespace, it inherits each container, and whatever an OCI runtime abandons.
type reaper struct {
	// mu is held to reap, so that no status is collected before it is expected.
	mu       sync.Mutex
	expected map[int]chan<- unix.WaitStatus
}

func newReaper() *reaper {
	r := &reaper{expected: map[int]chan<- unix.WaitStatus{}}
	deaths := make(chan os.Signal, 1)
	signal.Notify(deaths, unix.SIGCHLD)
	go func() {
		for range deaths {
			for r.reap() {
			}
		}
	}()
	return r
}

// reap collects one dead child, and reports whether to look for another.
func (r *reaper) reap() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	var status unix.WaitStatus
	pid, err := unix.Wait4(-1, &status, unix.WNOHANG, nil)
	if exited := r.expected[pid]; exited != nil {
		exited <- status
		delete(r.expected, pid)
	}
	return pid > 0 || errors.Is(err, unix.EINTR)
}

// child is a process whose end the reaper reports.
type child struct {
	*os.Process
	exited <-chan unix.WaitStatus
}

// expect follows the child that find starts or names.
func (r *reaper) expect(find func() (*os.Process, error)) (*child, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	process, err := find()
	if err == nil {
		err = process.Signal(syscall.Signal(0))
	}
	if err != nil {
		return nil, err
	}
	exited := make(chan unix.WaitStatus, 1)
	r.expected[process.Pid] = exited
	return &child{process, exited}, nil
}

// wait returns why the child failed, or nil. Call it once.
func (c *child) wait() error {
	switch status := <-c.exited; {
	case status.Signaled():
		return fmt.Errorf("signal: %v", status.Signal())
	case status.ExitStatus() != 0:
		return fmt.Errorf("exit status %d", status.ExitStatus())
	}
	return nil
}
