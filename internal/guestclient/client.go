// Package guestclient is the host's end of every conversation with hutch-guest.
// The guest is hostile: each reply is bounded in size and time, and no
// redirect is followed.
package guestclient

import (
	"context"
	"errors"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/hutchbox/hutch/internal/guestapi"
)

const (
	// dialTimeout bounds a handshake with a guest that is known to be up.
	dialTimeout = 30 * time.Second
	// idleTimeout keeps a connection for the next step of a burst of calls.
	idleTimeout    = 5 * time.Second
	maxIdle        = 8
	maxReplyHeader = 64 << 10
)

// ErrClosed is returned by calls on a Client that has been closed.
var ErrClosed = errors.New("the connection to the sandbox is closed")

// Client talks to one guest over one link. It is safe for concurrent use.
type Client struct {
	dial   func(ctx context.Context, port uint16) (net.Conn, error)
	daemon *http.Transport
	// doubtWindow is a field so that tests need not race it.
	doubtWindow time.Duration

	mu sync.Mutex
	// spare is the control connection that Ping left for the next call.
	spare net.Conn
	// open is nil once the client is closed.
	open map[*trackedConn]struct{}
}

// New returns a client that reaches the guest's TCP ports through dial.
func New(dial func(ctx context.Context, port uint16) (net.Conn, error)) *Client {
	c := &Client{dial: dial, doubtWindow: doubtWindow, open: map[*trackedConn]struct{}{}}
	c.daemon = &http.Transport{
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return c.connect(ctx, guestapi.DaemonPort)
		},
		DisableCompression:     true,
		IdleConnTimeout:        idleTimeout,
		MaxIdleConns:           maxIdle,
		MaxIdleConnsPerHost:    maxIdle,
		MaxResponseHeaderBytes: maxReplyHeader,
		// Each write is a packet and a wake-up in the guest, so make them large.
		WriteBufferSize: 64 << 10,
		ReadBufferSize:  32 << 10,
	}
	return c
}

// Daemon sends plain HTTP requests to the guest's process and file API,
// whatever host they name. Bodies stream: the caller bounds them, and bounds
// time through the request's context.
func (c *Client) Daemon() http.RoundTripper { return c.daemon }

// Close cuts every connection that the client made, and so ends every call.
func (c *Client) Close() {
	c.mu.Lock()
	open := c.open
	c.open, c.spare = nil, nil
	c.mu.Unlock()
	for conn := range open {
		_ = conn.Close()
	}
	c.daemon.CloseIdleConnections()
}

func (c *Client) closed() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.open == nil
}

// connect makes a connection that Close will cut.
func (c *Client) connect(ctx context.Context, port uint16) (net.Conn, error) {
	if c.closed() {
		return nil, ErrClosed
	}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	raw, err := c.dial(ctx, port)
	if err != nil {
		return nil, err
	}
	conn := &trackedConn{Conn: raw, client: c, closed: make(chan struct{})}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.open == nil {
		_ = raw.Close()
		return nil, ErrClosed
	}
	c.open[conn] = struct{}{}
	return conn, nil
}

type trackedConn struct {
	net.Conn
	client *Client
	closed chan struct{}
	once   sync.Once
}

func (t *trackedConn) Close() error {
	t.client.mu.Lock()
	delete(t.client.open, t)
	t.client.mu.Unlock()
	t.once.Do(func() { close(t.closed) })
	return t.Conn.Close()
}

// CloseWrite passes a half-close on, which tunnels need.
func (t *trackedConn) CloseWrite() error {
	if half, ok := t.Conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return errors.ErrUnsupported
}
