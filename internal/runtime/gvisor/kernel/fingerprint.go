package kernel

import (
	"context"
	"io"
	"sync"
	"sync/atomic"
	_ "unsafe" // for linkname

	"gvisor.dev/gvisor/pkg/state"
)

// fingerprint is where gVisor caches a hash of the program's types, which it
// compares with that of saved memory. If a new gVisor renames the variable,
// each kernel works the hash out for itself again, and a test fails.
//
//go:linkname fingerprint gvisor.dev/gvisor/pkg/state.fingerprint
var fingerprint atomic.Uint64

// Fingerprint is the hash for Setup. Working it out is a sixth of a restore, so
// the keeper, which is the same program, does that once for all its kernels.
var Fingerprint = sync.OnceValue(func() uint64 {
	_, _ = state.Save(context.Background(), io.Discard, new(int))
	return fingerprint.Load()
})
