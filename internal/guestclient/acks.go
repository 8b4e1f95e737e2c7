package guestclient

import (
	"context"
	"encoding/binary"
	"io"
	"net/http/httptrace"
	"sync"
	"time"
)

// ackInterval spaces the acknowledgements of a busy stream. The first after a
// lull goes at once.
const ackInterval = 5 * time.Millisecond

// ackBody is the body of a relayed request: the caller's message, and then the
// acknowledgements that guestapi.AckHeader describes. Only the latest number is
// ever waiting, so a guest that does not read costs nothing.
type ackBody struct {
	// Only Read uses unread and last.
	unread []byte
	last   time.Time

	wake      chan struct{}
	closed    chan struct{}
	closeOnce sync.Once
	// broken is closed with the connection. The transport reports no failure
	// until the body has ended.
	broken <-chan struct{}

	mu     sync.Mutex
	frames uint64
	due    bool
}

func newAckBody(message []byte) *ackBody {
	return &ackBody{unread: message, wake: make(chan struct{}, 1), closed: make(chan struct{})}
}

// trace lets the body learn which connection carries it, before it is read.
func (a *ackBody) trace(ctx context.Context) context.Context {
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) {
		if conn, ok := info.Conn.(*trackedConn); ok {
			a.broken = conn.closed
		}
	}})
}

func (a *ackBody) set(frames uint64) {
	a.mu.Lock()
	a.frames = frames
	a.mu.Unlock()
	a.repeat()
}

func (a *ackBody) repeat() {
	a.mu.Lock()
	a.due = true
	a.mu.Unlock()
	select {
	case a.wake <- struct{}{}:
	default:
	}
}

// Close ends the body, after the number that is waiting.
func (a *ackBody) Close() error {
	a.closeOnce.Do(func() { close(a.closed) })
	return nil
}

func (a *ackBody) Read(p []byte) (int, error) {
	for len(a.unread) == 0 {
		closed := a.await()
		a.mu.Lock()
		if a.due {
			a.unread, a.due, a.last = binary.BigEndian.AppendUint64(nil, a.frames), false, time.Now()
		}
		a.mu.Unlock()
		if closed && len(a.unread) == 0 {
			return 0, io.EOF
		}
	}
	n := copy(p, a.unread)
	if a.unread = a.unread[n:]; len(a.unread) == 0 {
		a.unread = nil
	}
	return n, nil
}

func (a *ackBody) await() (closed bool) {
	select {
	case <-a.wake:
	case <-a.broken:
		return true
	case <-a.closed:
		return true
	}
	if pause := ackInterval - time.Since(a.last); pause > 0 {
		select {
		case <-time.After(pause):
		case <-a.closed:
			return true
		}
	}
	return false
}
