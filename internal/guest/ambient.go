//go:build !cgo

package guest

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// clearAmbient drops the ambient capabilities of every thread.
func clearAmbient() syscall.Errno {
	_, _, errno := syscall.AllThreadsSyscall6(unix.SYS_PRCTL, unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0, 0)
	return errno
}
