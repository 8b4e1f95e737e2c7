package kernel

import (
	"os"

	"golang.org/x/sys/unix"
	sentry "gvisor.dev/gvisor/pkg/sentry/kernel"
	"gvisor.dev/gvisor/pkg/unet"

	"github.com/hutchbox/hutch/internal/idleheap"
	"github.com/hutchbox/hutch/internal/share/sharefs"
)

// restWhenIdle gives back what each spell of the guest's work left on the heap.
func restWhenIdle(k *sentry.Kernel) {
	for {
		k.WaitForIdle(idleheap.Calm)
		idleheap.RestIfGrown()
		k.WaitForTaskActivity(nil)
	}
}

// serveNoShares stands in for the file server of a machine that needs none, and
// returns the kernel's socket to it. The mount must be there all the same, since
// a copy of this machine may be restored with shares.
func serveNoShares() (*os.File, error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socketpair", err)
	}
	socket, err := unet.NewSocket(fds[0])
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fds[1]), Shares), sharefs.ServeEmpty(socket)
}
