package link

import (
	"context"
	"net"
	"net/netip"
)

// Handler decides the flows that a guest opens. The context that it is given
// ends when the link does, and it must then return promptly.
type Handler interface {
	// TCP runs in a goroutine of its own for each connection attempt. The flow
	// lasts until it returns, and is refused if it was not accepted by then.
	TCP(ctx context.Context, flow *TCPFlow)
	// UDP is asked about a flow's first datagram and must not block. It returns
	// nil to refuse, or a function that serves the flow until it returns.
	UDP(dst netip.AddrPort) func(ctx context.Context, conn net.Conn)
}
