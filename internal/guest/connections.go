package guest

import (
	"errors"
	"net"
	"net/netip"
	"sync"
	"time"
)

// connections are those that the host has open to either port.
type connections struct {
	host netip.Addr

	mu   sync.Mutex
	open map[net.Conn]struct{}
}

// admit records conn if it comes from the host. Otherwise any process in the
// sandbox could run commands as root.
func (c *connections) admit(conn net.Conn) bool {
	peer, ok := conn.RemoteAddr().(*net.TCPAddr)
	if !ok || peer.AddrPort().Addr().Unmap() != c.host {
		return false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.open[conn] = struct{}{}
	return true
}

func (c *connections) forget(conn net.Conn) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.open, conn)
}

// dropAllBut resets every other connection, unsent bytes included: the link
// that made them is gone.
func (c *connections) dropAllBut(keep net.Conn) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for conn := range c.open {
		if conn != keep {
			if tcp, ok := conn.(interface{ SetLinger(int) error }); ok {
				_ = tcp.SetLinger(0)
			}
			_ = conn.Close()
			delete(c.open, conn)
		}
	}
}

// hostListener accepts only the host's TCP connections, and fails only when closed.
type hostListener struct {
	net.Listener
	conns *connections
}

func (l hostListener) Accept() (net.Conn, error) {
	for {
		accepted, err := l.Listener.Accept()
		tcp, _ := accepted.(*net.TCPConn)
		switch conn := (&readAheadConn{TCPConn: tcp}); {
		case errors.Is(err, net.ErrClosed):
			return nil, err
		case err != nil:
			time.Sleep(10 * time.Millisecond)
		case l.conns.admit(conn):
			return conn, nil
		default:
			_ = conn.Close()
		}
	}
}
