package guest

import (
	"os"
	"os/signal"
	"slices"
	"syscall"
	"unsafe"

	"github.com/hutchbox/hutch/internal/guestapi"
)

const (
	lastSignal = 64
	// maxFiles is the soft limit on descriptors, for the daemon and its commands.
	maxFiles = 1 << 16
)

// keptSignals keep their handlers: the Go runtime or the daemon needs each.
var keptSignals = []syscall.Signal{
	syscall.SIGILL, syscall.SIGTRAP, syscall.SIGBUS, syscall.SIGFPE, syscall.SIGSEGV, syscall.SIGPIPE,
	syscall.SIGSTKFLT, syscall.SIGCHLD, syscall.SIGURG, syscall.SIGPROF, syscall.SIGSYS, 33, guestapi.MemorySignal,
}

// disarmSignals makes every signal from inside the sandbox harmless. The kernel
// drops those that PID 1 has no handler for. Removing handlers also speeds up
// each command, whose first act is to reset them one system call at a time.
func disarmSignals() {
	stray := make(chan os.Signal, 1)
	for sig := syscall.Signal(1); sig <= lastSignal; sig++ {
		switch {
		case sig == syscall.SIGCHLD, sig == syscall.SIGURG:
		case slices.Contains(keptSignals, sig):
			signal.Notify(stray, sig)
		default:
			// Ignore makes the runtime let go, but commands would inherit it.
			signal.Ignore(sig)
			var defaultAction [4]uint64
			_, _, _ = syscall.RawSyscall6(syscall.SYS_RT_SIGACTION, uintptr(sig), uintptr(unsafe.Pointer(&defaultAction)), 0, lastSignal/8, 0, 0)
		}
	}
}

// fixFileLimit sets the limit outright, so that Go need not restore it in each command.
func fixFileLimit() {
	var files syscall.Rlimit
	if syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files) == nil {
		files.Cur = min(maxFiles, files.Max)
		_ = syscall.Setrlimit(syscall.RLIMIT_NOFILE, &files)
	}
}

// relieveMemory answers the host's memory guard.
func (g *Guest) relieveMemory() {
	pressure := make(chan os.Signal, 1)
	signal.Notify(pressure, guestapi.MemorySignal)
	go func() {
		for range pressure {
			g.table.KillLargest(g.memory.Load())
			// A signal that came meanwhile was about the same memory.
			select {
			case <-pressure:
			default:
			}
		}
	}()
}
