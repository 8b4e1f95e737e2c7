package guestclient

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/termtext"
)

// The longest that each call may take, whatever its context allows.
const (
	pingTimeout    = 2 * time.Minute
	callTimeout    = time.Minute
	prepareTimeout = guestapi.ReadyTimeout + time.Minute
)

// Refusal is the guest's own account of why a control call failed.
type Refusal struct {
	// Reason is printable and short, but the guest chose it.
	Reason string
}

func (r *Refusal) Error() string { return r.Reason }

// Ping returns once the guest answers, trying for as long as ctx allows. It
// keeps its connection for the next Prepare or Claim.
func (c *Client) Ping(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, pingTimeout)
	defer cancel()
	for began := time.Now(); ; {
		conn, err := c.controlConn(ctx)
		if err != nil {
			return err
		}
		if err = exchange(ctx, conn, guestapi.Request{Op: guestapi.OpPing}); err == nil {
			c.keep(conn)
			return nil
		}
		_ = conn.Close()
		if !sleep(ctx, retryDelay(began)) {
			return fmt.Errorf("the guest did not answer: %w (%w)", ctx.Err(), err)
		}
	}
}

// Prepare sets up a freshly booted guest. What the guest refuses, such as a
// failed start command, is a *Refusal.
func (c *Client) Prepare(ctx context.Context, prepare guestapi.Prepare) error {
	return c.call(ctx, prepareTimeout, guestapi.Request{Op: guestapi.OpPrepare, Prepare: &prepare})
}

// Claim gives the guest its identity, in one round trip if Ping came first.
// The guest then drops every other connection, so make no other call meanwhile.
// What it refuses, such as a mount over a file, is a *Refusal.
func (c *Client) Claim(ctx context.Context, claim guestapi.Claim) error {
	c.daemon.CloseIdleConnections()
	return c.call(ctx, callTimeout, guestapi.Request{Op: guestapi.OpClaim, Claim: &claim})
}

// DialPort connects to a server in the guest, even one bound only to loopback.
// It tries once, and never reaches the ports of hutch-guest's own control and
// file API.
func (c *Client) DialPort(ctx context.Context, port uint16) (net.Conn, error) {
	if port == 0 || port == guestapi.ControlPort || port == guestapi.DaemonPort {
		return nil, fmt.Errorf("port %d is reserved", port)
	}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	conn, err := c.connect(ctx, port)
	if err == nil || ctx.Err() != nil {
		return conn, err
	}
	if conn, err = c.connect(ctx, guestapi.ControlPort); err != nil {
		return nil, err
	}
	if err := exchange(ctx, conn, guestapi.Request{Op: guestapi.OpDial, Port: port}); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn, nil
}

// Forward has the guest lead addr, on its own loopback, to that port of the gateway.
func (c *Client) Forward(ctx context.Context, addr netip.AddrPort) error {
	return c.call(ctx, callTimeout, guestapi.Request{Op: guestapi.OpForward, Addr: addr})
}

// call makes one control call and leaves no connection open.
func (c *Client) call(ctx context.Context, timeout time.Duration, request guestapi.Request) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	conn, err := c.controlConn(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	return exchange(ctx, conn, request)
}

// exchange sends request and reads its reply. After an error, conn is unusable.
func exchange(ctx context.Context, conn net.Conn, request guestapi.Request) error {
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	var reply guestapi.Reply
	err := guestapi.WriteMessage(conn, request)
	if err == nil {
		err = guestapi.ReadMessage(conn, guestapi.MaxReply, &reply)
	}
	switch {
	case !stop():
		return fmt.Errorf("guest %s: %w", request.Op, ctx.Err())
	case err != nil:
		// A decoder's error can quote the guest's bytes.
		return fmt.Errorf("guest %s: %s", request.Op, printable(err.Error()))
	case reply.Protocol < 1:
		return fmt.Errorf("guest %s: the reply names no protocol version", request.Op)
	case reply.Error != "":
		return &Refusal{Reason: printable(reply.Error)}
	}
	return nil
}

func (c *Client) keep(conn net.Conn) {
	c.mu.Lock()
	conn, c.spare = c.spare, conn
	c.mu.Unlock()
	if conn != nil {
		_ = conn.Close()
	}
}

// controlConn returns the spare connection, or dials until the guest accepts.
func (c *Client) controlConn(ctx context.Context) (net.Conn, error) {
	c.mu.Lock()
	spare := c.spare
	c.spare = nil
	c.mu.Unlock()
	if spare != nil {
		return spare, nil
	}

	// A SYN sent before the guest's stack is up may be lost or merely late, so
	// new attempts join the earlier ones and the first to connect wins.
	type attempt struct {
		conn net.Conn
		err  error
	}
	dialCtx, cancel := context.WithCancel(ctx)
	defer cancel()
	results := make(chan attempt)
	began, pending := time.Now(), 0
	next := time.NewTimer(0)
	defer next.Stop()
	last := errors.New("no reply")
	for {
		select {
		case <-next.C:
			pending++
			go func() {
				conn, err := c.connect(dialCtx, guestapi.ControlPort)
				select {
				case results <- attempt{conn, err}:
				case <-dialCtx.Done():
					if err == nil {
						_ = conn.Close()
					}
				}
			}()
			// Unanswered attempts slow the pace: each costs the guest work when it wakes.
			next.Reset(max(retryDelay(began), time.Duration(pending)*4*time.Millisecond))
		case result := <-results:
			if result.err == nil || errors.Is(result.err, ErrClosed) {
				return result.conn, result.err
			}
			last = result.err
			if pending--; pending == 0 {
				next.Reset(retryDelay(began))
			}
		case <-ctx.Done():
			return nil, fmt.Errorf("the guest did not answer: %w (%w)", ctx.Err(), last)
		}
	}
}

// retryDelay adds a small share to the time already spent waiting.
func retryDelay(began time.Time) time.Duration {
	return min(max(time.Since(began)/32, time.Millisecond), 250*time.Millisecond)
}

func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// printable shortens the guest's text and escapes what could forge a log line
// or steer a terminal.
func printable(text string) string {
	const limit = 4096
	if len(text) > limit {
		text = text[:limit] + "…"
	}
	return termtext.Escape(text)
}
