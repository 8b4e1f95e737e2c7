package idleheap

import (
	"math"
	"testing"
	"time"
)

var garbage []byte

func resting() bool { return read("/gc/gomemlimit:bytes") != math.MaxInt64 }

func await(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(2 * time.Minute); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("the process did not %s", what)
		}
	}
}

func TestARestingProcessStillCollectsAndRestsAgain(t *testing.T) {
	Rest()
	if !resting() || read("/gc/gogc:percent") == 100 {
		t.Fatal("timed collections are still on")
	}
	cycles := read("/gc/cycles/total:gc-cycles")
	RestIfGrown()
	if read("/gc/cycles/total:gc-cycles") != cycles {
		t.Error("it collected with nothing to gain")
	}

	for range 512 {
		garbage = make([]byte, 64<<10)
	}
	await(t, "wake", func() bool { return !resting() })
	if percent := read("/gc/gogc:percent"); percent != 100 {
		t.Errorf("awake, it collects at %d%%", percent)
	}
	await(t, "rest again", resting)
}
