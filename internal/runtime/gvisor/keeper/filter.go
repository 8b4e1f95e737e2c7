package keeper

import (
	"fmt"
	"sync/atomic"

	"github.com/hutchbox/hutch/internal/runtime/gvisor/jail"
	"github.com/hutchbox/hutch/internal/runtime/gvisor/protocol"
)

// filterCache holds the seccomp filter that one role last compiled.
type filterCache struct{ last atomic.Pointer[jail.Filter] }

func (c *filterCache) get() jail.Filter {
	if filter := c.last.Load(); filter != nil {
		return *filter
	}
	return jail.Filter{}
}

// learn takes a new process's first answer, which it sends before it meets a
// guest. No later one is to be trusted with this.
func (c *filterCache) learn(from protocol.Conn) error {
	var filter jail.Filter
	stray, err := from.Receive(&filter)
	stray.Close()
	if err != nil {
		return fmt.Errorf("a process failed as it started: %w", err)
	}
	if filter.Key != "" {
		c.last.Store(&filter)
	}
	return nil
}
