package cgroup

import (
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

// Start starts cmd inside the group, so that none of its memory or children is
// ever outside. It never moves a process: that takes a lock over all the host's
// forks, and waits out an RCU grace period to get it.
func (g *Group) Start(cmd *exec.Cmd) error {
	if g.Unified {
		fd, err := openFile(g.Dirs[cpuacct], ".", unix.O_PATH|unix.O_DIRECTORY)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		if cmd.SysProcAttr == nil {
			cmd.SysProcAttr = &syscall.SysProcAttr{}
		}
		cmd.SysProcAttr.UseCgroupFD, cmd.SysProcAttr.CgroupFD = true, fd
	}
	done := make(chan error, 1)
	go g.startFromThread(cmd, done)
	return <-done
}

// startFromThread forks from a thread that has taken on the group's v1 cgroups
// and CPUs, which a child inherits.
func (g *Group) startFromThread(cmd *exec.Cmd, done chan<- error) {
	runtime.LockOSThread()
	if unix.Gettid() == unix.Getpid() {
		// All of a process's memory is charged to its first thread's cgroup.
		// Holding that thread makes the next goroutine take another.
		defer runtime.UnlockOSThread()
		other := make(chan error, 1)
		go g.startFromThread(cmd, other)
		done <- <-other
		return
	}
	var allowed unix.CPUSet
	err := unix.SchedGetaffinity(0, &allowed)
	if err == nil {
		err = g.enterThread()
	}
	if err != nil {
		err = fmt.Errorf("entering the cgroup: %w", err)
	} else {
		err = cmd.Start()
	}
	// A thread that cannot get back stays locked, and so ends with this goroutine.
	if g.leaveThread(&allowed) == nil {
		runtime.UnlockOSThread()
	}
	done <- err
}

func (g *Group) enterThread() error {
	var errs []error
	if !g.Unified {
		for _, dir := range g.distinct() {
			errs = append(errs, write(dir, "tasks", 0))
		}
	}
	if len(g.Pin) > 0 {
		var set unix.CPUSet
		for _, n := range g.Pin {
			set.Set(n)
		}
		errs = append(errs, unix.SchedSetaffinity(0, &set))
	}
	return errors.Join(errs...)
}

// leaveThread goes to the tree, since a keeper may not write to the cgroup that it came from.
func (g *Group) leaveThread(allowed *unix.CPUSet) error {
	var errs []error
	if !g.Unified {
		for _, dir := range g.distinct() {
			errs = append(errs, write(filepath.Dir(dir), "tasks", 0))
		}
	}
	if len(g.Pin) > 0 {
		errs = append(errs, unix.SchedSetaffinity(0, allowed))
	}
	return errors.Join(errs...)
}
