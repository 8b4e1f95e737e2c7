package mcp

import (
	"context"
	"net"
	"sync"
)

// pipes is a listener whose connections stay within the process. They seem to
// come from the MCP client, so that the audit log has its address.
type pipes struct {
	from   address
	conns  chan net.Conn
	closed chan struct{}
	once   sync.Once
}

func newPipes(from string) *pipes {
	return &pipes{from: address(from), conns: make(chan net.Conn), closed: make(chan struct{})}
}

func (p *pipes) dial(ctx context.Context) (net.Conn, error) {
	near, far := net.Pipe()
	select {
	case p.conns <- pipeEnd{far, p.from}:
		return near, nil
	case <-p.closed:
		return nil, net.ErrClosed
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (p *pipes) Accept() (net.Conn, error) {
	select {
	case conn := <-p.conns:
		return conn, nil
	case <-p.closed:
		return nil, net.ErrClosed
	}
}

func (p *pipes) Close() error {
	p.once.Do(func() { close(p.closed) })
	return nil
}

func (p *pipes) Addr() net.Addr { return address("pipe") }

type pipeEnd struct {
	net.Conn
	from address
}

func (e pipeEnd) RemoteAddr() net.Addr { return e.from }

type address string

func (address) Network() string  { return "pipe" }
func (a address) String() string { return string(a) }
