package verify

import (
	"context"
	"fmt"
	"net/http"
	"runtime"
	"strings"
	"time"

	"github.com/hutchbox/hutch/internal/client"
)

// maxDetail bounds a line, which may quote a guest.
const maxDetail = 600

// trial is one run of one check. As in a test, failf and skipf end it at once,
// so only the check's own goroutine may call its methods.
type trial struct {
	*rig
	ctx   context.Context
	check check
	line  Line
	// made lists the sandboxes to kill afterwards.
	made []string
}

// try runs a check and removes its sandboxes. One for which no time is left has
// failed, so that a card that is cut short never passes.
func (r *rig) try(ctx context.Context, c check) Line {
	if ctx.Err() != nil {
		return c.line(Failed, "it was not begun: "+context.Cause(ctx).Error())
	}
	within, cancel := context.WithCancel(ctx)
	defer cancel()
	t := &trial{rig: r, ctx: within, check: c}
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		t.line = c.line(Passed, c.run(t))
	}()
	<-ended
	if t.line.Status != Passed && ctx.Err() != nil {
		t.line = c.line(Failed, "it did not finish: "+context.Cause(ctx).Error())
	}
	for _, id := range t.made {
		_ = t.kill(id) // it may have ended, and closing the server ends it otherwise
	}
	if len(t.line.Detail) > maxDetail {
		t.line.Detail = strings.ToValidUTF8(t.line.Detail[:maxDetail], "") + "..."
	}
	return t.line
}

func (t *trial) end(status Status, format string, args ...any) {
	t.line = t.check.line(status, strings.Join(strings.Fields(fmt.Sprintf(format, args...)), " "))
	runtime.Goexit()
}

func (t *trial) failf(format string, args ...any) { t.end(Failed, format, args...) }

func (t *trial) skipf(format string, args ...any) { t.end(NotChecked, format, args...) }

// must fails the check if the step, which should have worked, did not.
func (t *trial) must(step string, err error) {
	if client.Status(err) == http.StatusInternalServerError {
		t.failf("could not %s: %v, on standard error; `hutch doctor` may name the fix", step, err)
	}
	if err != nil {
		t.failf("could not %s: %v", step, err)
	}
}

// control fails the check unless its positive control held.
func (t *trial) control(held bool, format string, args ...any) {
	if !held {
		t.failf("the control failed, so nothing is shown: "+format, args...)
	}
}

// soon reports whether something came true within the rig's patience.
func (t *trial) soon(happened func() bool) bool {
	for deadline := time.Now().Add(t.patience); !happened(); t.sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}

func (t *trial) sleep(d time.Duration) {
	select {
	case <-time.After(d):
	case <-t.ctx.Done():
		t.failf("%v", context.Cause(t.ctx))
	}
}
