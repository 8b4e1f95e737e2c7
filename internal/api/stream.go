package api

import (
	"context"
	"errors"
	"net/http"
	"sync"
	"time"

	"github.com/hutchbox/hutch/internal/fault"
)

const (
	jsonLines = "application/x-ndjson"
	// stallWait is how long a stream waits for a reader that takes nothing.
	stallWait    = time.Minute
	maxFollowers = 256
)

// beginStream makes the reply the handler's own. If the handler then returns an
// error, the connection is cut.
func (c *call) beginStream(contentType string) {
	if !c.streaming {
		c.streaming = true
		c.w.Header().Set("Content-Type", contentType)
		c.w.WriteHeader(http.StatusOK)
	}
}

// Write adds to a stream.
func (c *call) Write(p []byte) (int, error) {
	_ = http.NewResponseController(c.w).SetWriteDeadline(time.Now().Add(stallWait))
	return c.w.Write(p)
}

// writeLine adds v to a stream of JSON Lines.
func (c *call) writeLine(v any) error {
	c.beginStream(jsonLines)
	_, err := c.Write(encode(v))
	return err
}

func (c *call) flush() error {
	control := http.NewResponseController(c.w)
	defer func() { _ = control.SetWriteDeadline(time.Time{}) }()
	return control.Flush()
}

var errStopping = errors.New("the server is stopping")

// whileWelcome returns a context that also ends when the caller's key is
// revoked or the server stops, with that as its cause.
func (s *server) whileWelcome(c *call) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(c.ctx)
	go func() {
		select {
		case <-c.revoked:
			cancel(errBadKey)
		case <-s.Stopping:
			cancel(errStopping)
		case <-ctx.Done():
		}
	}()
	return ctx, func() { cancel(nil) }
}

// followers counts each project's streams that have no end.
type followers struct {
	mu    sync.Mutex
	count map[string]int
}

func (f *followers) join(project string) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.count[project] >= maxFollowers {
		return fault.New(fault.Quota, "a project may follow the audit log %d times at once; close a stream first", maxFollowers)
	}
	if f.count == nil {
		f.count = map[string]int{}
	}
	f.count[project]++
	return nil
}

func (f *followers) leave(project string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.count[project]--
}
