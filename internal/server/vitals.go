package server

import (
	"context"
	"os"
	"os/signal"
	"runtime"
	"syscall"
)

// reportVitals logs what the process holds at each SIGUSR1, for finding leaks.
func (n *node) reportVitals(ctx context.Context) {
	asked := make(chan os.Signal, 1)
	signal.Notify(asked, syscall.SIGUSR1)
	for {
		select {
		case <-ctx.Done():
			return
		case <-asked:
		}
		// It takes two collections to empty the pools of spare buffers.
		runtime.GC()
		runtime.GC()
		var memory runtime.MemStats
		runtime.ReadMemStats(&memory)
		descriptors, _ := os.ReadDir("/proc/self/fd")
		n.log.Info("vitals", "goroutines", runtime.NumGoroutine(), "descriptors", len(descriptors), "heap", memory.HeapAlloc)
	}
}
