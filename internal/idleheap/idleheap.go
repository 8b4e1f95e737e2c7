// Package idleheap makes a Go process that runs once for each sandbox cost
// little while it waits. Left alone, the runtime keeps freed memory for
// minutes, and collects every two minutes even if nothing was allocated.
package idleheap

import (
	"math"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"sync"
	"time"
)

const (
	// Calm is how long a process must have been quiet to count as idle.
	Calm = 10 * time.Second
	// leastRoom is the smallest heap that the runtime itself lets build up.
	leastRoom = 4 << 20
	// worthFreeing is the allocation that pays for a collection.
	worthFreeing = 256 << 10
)

var state struct {
	sync.Mutex
	// rests counts the calls of Rest, so that only the latest is acted on.
	rests int
	// allocated is the running total of allocations at the latest.
	allocated uint64
}

// Rest returns free memory to the system and stops the timed collections. Once
// the heap has grown enough to need a collection they run as usual, until
// there has been none for Calm, and then the process rests again.
func Rest() {
	state.Lock()
	defer state.Unlock()
	restLocked()
}

// RestIfGrown is Rest, unless there is little to gain since the last.
func RestIfGrown() {
	state.Lock()
	defer state.Unlock()
	if read("/gc/heap/allocs:bytes")-state.allocated > worthFreeing {
		restLocked()
	}
}

func restLocked() {
	debug.FreeOSMemory()
	state.rests++
	state.allocated = read("/gc/heap/allocs:bytes")
	// Only turning the percentage off stops the timer. A limit takes its place.
	held := read("/memory/classes/total:bytes") - read("/memory/classes/heap/released:bytes")
	debug.SetMemoryLimit(int64(held + max(read("/gc/heap/live:bytes"), leastRoom)))
	debug.SetGCPercent(-1)
	// An object with a pointer in it shares its memory with no other.
	runtime.AddCleanup(new(*byte), wake, state.rests)
}

// wake runs after the first collection since a rest.
func wake(rest int) {
	state.Lock()
	defer state.Unlock()
	if rest == state.rests {
		debug.SetGCPercent(100)
		debug.SetMemoryLimit(math.MaxInt64)
		restWhenCalm(rest)
	}
}

func restWhenCalm(rest int) {
	cycles := read("/gc/cycles/total:gc-cycles")
	time.AfterFunc(Calm, func() {
		state.Lock()
		defer state.Unlock()
		switch {
		case rest != state.rests:
		case read("/gc/cycles/total:gc-cycles") == cycles:
			restLocked()
		default:
			restWhenCalm(rest)
		}
	})
}

func read(name string) uint64 {
	sample := []metrics.Sample{{Name: name}}
	metrics.Read(sample)
	return sample[0].Value.Uint64()
}
