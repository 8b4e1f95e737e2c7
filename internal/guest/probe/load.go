package probe

import (
	"fmt"
	"os"
	"runtime"
	"syscall"
	"time"
	"unsafe"
)

const mebibyte = 1 << 20

// spin keeps threads busy until the probe is ended.
func spin(threads int) error {
	runtime.GOMAXPROCS(threads + 1)
	for range threads {
		go func() {
			for { //nolint:staticcheck // spinning is its job
			}
		}()
	}
	ready()
	select {}
}

// allocate touches that much memory, and holds it for a time.
func allocate(mebibytes int, hold time.Duration) error {
	for range mebibytes {
		memory, err := syscall.Mmap(-1, 0, mebibyte, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_PRIVATE|syscall.MAP_ANON)
		if err != nil {
			return err
		}
		for at := 0; at < len(memory); at += os.Getpagesize() {
			memory[at] = 1
		}
	}
	time.Sleep(hold)
	return nil
}

// fill prints how many mebibytes it wrote to path.
func fill(path string, mebibytes int) error {
	file, err := os.Create(path)
	if err != nil {
		quit(err)
	}
	defer os.Remove(path)
	defer file.Close()
	block, written := make([]byte, mebibyte), 0
	for ; written < mebibytes; written++ {
		if _, err = file.Write(block); err != nil {
			break
		}
	}
	fmt.Println(written)
	return err
}

// fork prints how many children it could have at once. Until they are gone the
// runtime could not start a thread, so it makes only raw calls meanwhile.
func fork(most int) error {
	children := make([]uintptr, 0, most)
	life := syscall.NsecToTimespec(int64(longest))
	var errno syscall.Errno
	for len(children) < most && errno == 0 {
		var pid uintptr
		if pid, errno = forkSleeper(&life); errno == 0 {
			children = append(children, pid)
		}
	}
	for _, pid := range children {
		_, _, _ = syscall.RawSyscall(syscall.SYS_KILL, pid, uintptr(syscall.SIGKILL), 0)
	}
	for _, pid := range children {
		for failure := syscall.EINTR; failure == syscall.EINTR; {
			_, _, failure = syscall.RawSyscall6(syscall.SYS_WAIT4, pid, 0, 0, 0, 0, 0)
		}
	}
	fmt.Println(len(children))
	if errno != 0 {
		return errno
	}
	return nil
}

// forkSleeper starts a child of one thread, which must not enter Go's runtime.
//
//go:nosplit
//go:norace
func forkSleeper(life *syscall.Timespec) (uintptr, syscall.Errno) {
	pid, _, errno := syscall.RawSyscall(syscall.SYS_CLONE, uintptr(syscall.SIGCHLD), 0, 0)
	if errno == 0 && pid == 0 {
		_, _, _ = syscall.RawSyscall(syscall.SYS_NANOSLEEP, uintptr(unsafe.Pointer(life)), 0, 0)
		_, _, _ = syscall.RawSyscall(syscall.SYS_EXIT_GROUP, 0, 0, 0)
	}
	return pid, errno
}
