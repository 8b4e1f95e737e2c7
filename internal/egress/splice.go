package egress

import (
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/link"
)

const (
	// segmentSize is what one packet to the guest carries, after the IP and TCP
	// headers and the timestamp option. Whole segments keep packets few.
	segmentSize = guestapi.MTU - 52
	// halfClosedTimeout is how long a server may be silent once the guest has
	// finished sending, which it also seems to have done if it has died.
	halfClosedTimeout = 5 * time.Minute
)

// guestConn is the guest's end of a flow, with some bytes put back.
type guestConn struct {
	*link.Conn
	pending []byte
}

func (c *guestConn) Read(p []byte) (int, error) {
	if len(c.pending) == 0 {
		return c.Conn.Read(p)
	}
	n := copy(p, c.pending)
	if c.pending = c.pending[n:]; len(c.pending) == 0 {
		c.pending = nil
	}
	return n, nil
}

func (c *guestConn) unread(data []byte) { c.pending = append(data, c.pending...) }

// speaks waits, until the read deadline, for the guest to send something.
func (c *guestConn) speaks() bool {
	first := make([]byte, 1)
	n, _ := c.Read(first)
	c.unread(first[:n])
	return n > 0
}

func (c *guestConn) speaksWithin(wait time.Duration) bool {
	_ = c.SetReadDeadline(time.Now().Add(wait))
	defer func() { _ = c.SetReadDeadline(time.Time{}) }()
	return c.speaks()
}

// splice copies both ways until both have ended. An error on either side
// resets the other, so that neither takes a cut stream for a whole one.
func splice(guest *guestConn, out *outbound) error {
	var (
		guestDone atomic.Bool
		sending   sync.WaitGroup
		sendErr   error
	)
	finished := make(chan struct{})
	defer close(finished)
	go func() {
		select {
		case <-out.revoked:
			guest.Reset()
		case <-finished:
		}
	}()
	extend := func() {
		if guestDone.Load() {
			_ = out.SetReadDeadline(time.Now().Add(halfClosedTimeout))
		}
	}
	sending.Go(func() {
		var readFailed bool
		readFailed, sendErr = pump(out, guest, func() {})
		if _, denied := errors.AsType[*denial](sendErr); denied || readFailed {
			out.Reset()
			guest.Reset()
			return
		}
		// If only the write failed, the server's last words may still be unread.
		_ = out.CloseWrite()
		guestDone.Store(true)
		extend()
	})
	if _, err := pump(guest, out, extend); err != nil {
		out.Reset()
		guest.Reset()
	} else {
		_ = guest.CloseWrite()
	}
	sending.Wait()
	return sendErr
}

var largeBuffers = sync.Pool{New: func() any { return new([2 * segmentSize]byte) }}

// pump copies until the end of from. It holds a large buffer only while data
// comes fast enough to fill a small one.
func pump(to, from net.Conn, beforeRead func()) (readFailed bool, err error) {
	small := make([]byte, 4<<10)
	var large *[2 * segmentSize]byte
	buffer := small
	for {
		beforeRead()
		n, readErr := from.Read(buffer)
		if n > 0 {
			if _, err := to.Write(buffer[:n]); err != nil {
				return false, err
			}
		}
		if n >= len(small) && large == nil {
			large = largeBuffers.Get().(*[2 * segmentSize]byte)
			buffer = large[:]
		} else if n < len(small) && large != nil {
			largeBuffers.Put(large)
			large, buffer = nil, small
		}
		if errors.Is(readErr, io.EOF) {
			return false, nil
		}
		if readErr != nil {
			return true, readErr
		}
	}
}
