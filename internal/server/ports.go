package server

import (
	"context"
	"fmt"
	"net"
	"net/netip"

	"github.com/hutchbox/hutch/internal/netpolicy"
)

// DialPort connects to a server in a sandbox, even one that listens on its loopback alone.
func (e *Embedded) DialPort(ctx context.Context, id string, port uint16) (net.Conn, error) {
	visit, err := e.node.sandboxes.Enter(ctx, id)
	if err != nil {
		return nil, err
	}
	defer visit.Leave()
	return visit.Guest.DialPort(ctx, port)
}

// ForwardLoopback makes each of the gateway's sites that is on this machine's
// loopback answer at the same address in a sandbox.
func (e *Embedded) ForwardLoopback(ctx context.Context, id string) error {
	wanted := map[netip.AddrPort]bool{}
	for _, site := range e.node.settings.Egress.Sites {
		if site.Name == netpolicy.Localhost {
			wanted[netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), site.Port)] = true
			wanted[netip.AddrPortFrom(netip.IPv6Loopback(), site.Port)] = true
		} else if site.IsLoopback() {
			wanted[netip.AddrPortFrom(site.Addr, site.Port)] = true
		}
	}
	if len(wanted) == 0 {
		return nil
	}
	visit, err := e.node.sandboxes.Enter(ctx, id)
	if err != nil {
		return err
	}
	defer visit.Leave()
	for addr := range wanted {
		// A guest may have no IPv6.
		if err := visit.Guest.Forward(ctx, addr); err != nil && addr.Addr().Is4() {
			return fmt.Errorf("cannot lead %s in the sandbox to this machine: %w", addr, err)
		}
	}
	return nil
}
