//go:build !cgo

package jail

import "syscall"

// threadVariables are added to a jail's environment.
var threadVariables []string

// onEveryThread makes a system call whose effect is per thread.
//
//go:uintptrescapes
func onEveryThread(call, first, second uintptr) syscall.Errno {
	_, _, errno := syscall.AllThreadsSyscall6(call, first, second, 0, 0, 0, 0)
	return errno
}
