package cgroup

import (
	"errors"
	"fmt"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Enter puts the calling program in the group recorded in the machine's folder
// dir. The program must call it before it starts any child.
func Enter(dir string) error {
	g, err := Load(dir)
	if err != nil {
		return err
	}
	if g.Version == 0 {
		return fmt.Errorf("no cgroup is recorded in %s", dir)
	}
	for _, group := range g.distinct() {
		if g.Unified {
			err = write(group, "cgroup.procs", 0)
		} else if err = moveThreads(group); errors.Is(err, unix.ENOTSUP) {
			err = write(group, "cgroup.procs", 0) // a build with cgo
		}
		if err != nil {
			return fmt.Errorf("entering the cgroup %s: %w", group, err)
		}
	}
	return pin(g.Pin)
}

// moveThreads has every thread move itself. Moving a whole process takes a lock
// over all the host's forks, and waits out an RCU grace period to get it.
func moveThreads(group string) error {
	fd, err := openFile(group, "tasks", unix.O_WRONLY)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	self := []byte("0")
	if _, _, errno := syscall.AllThreadsSyscall(unix.SYS_WRITE, uintptr(fd), uintptr(unsafe.Pointer(&self[0])), 1); errno != 0 {
		return errno
	}
	return nil
}

func pin(cpus []int) error {
	if len(cpus) == 0 {
		return nil
	}
	var set unix.CPUSet
	for _, n := range cpus {
		set.Set(n)
	}
	if _, _, errno := syscall.AllThreadsSyscall(unix.SYS_SCHED_SETAFFINITY, 0, unsafe.Sizeof(set), uintptr(unsafe.Pointer(&set))); errno != 0 {
		return fmt.Errorf("pinning to CPUs %v: %w", cpus, errno)
	}
	return nil
}
