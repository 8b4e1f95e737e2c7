package egress

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync/atomic"

	"github.com/hutchbox/hutch/internal/egress/upstream"
	"github.com/hutchbox/hutch/internal/netpolicy"
)

// outbound is a connection that the gateway made for a sandbox. It counts
// against the budget, and a change of policy can cut it.
type outbound struct {
	net.Conn
	session *session
	flow    *flow
	// revoked is closed if the policy or the session ended it.
	revoked chan struct{}
	refusal atomic.Pointer[denial]
}

// dial connects to t, which has been allowed. Approved says that a person did
// that. A policy's refusal is a *denial.
func (s *session) dial(ctx context.Context, t netpolicy.Target, approved bool) (*outbound, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	attempt := &flow{target: t, approved: approved, stop: cancel}
	if err := s.track(attempt); err != nil {
		return nil, err
	}
	defer s.untrack(attempt)

	policy := s.policy.Load()
	route := upstream.Route{
		Target:      t,
		Lookup:      s.lookup,
		Admit:       func(addr netip.Addr) netpolicy.Verdict { return s.policy.Load().Admit(t, addr) },
		MustResolve: policy.DependsOnAddress(t),
	}
	if proxy, verdict := policy.Proxy(); !verdict.Allowed() {
		return nil, &denial{proxy.Target, verdict}
	} else if proxy != nil {
		route.Via, route.AdmitVia = proxy, s.gateway.guardedRoute(proxy.Target).Admit
	}
	conn, addr, err := s.gateway.network.Dial(ctx, route)
	if refusal, ok := errors.AsType[*upstream.Refusal](err); ok {
		return nil, &denial{refusal.Target, refusal.Verdict}
	}
	if err != nil {
		return nil, err
	}

	out := &outbound{Conn: conn, session: s, revoked: make(chan struct{})}
	out.flow = &flow{target: t, approved: approved, upstream: true, addr: addr, proxy: route.Via, stop: func() {
		upstream.Reset(conn)
		close(out.revoked)
	}}
	if err := s.track(out.flow); err != nil {
		upstream.Reset(conn)
		return nil, err
	}
	return out, nil
}

func (c *outbound) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if n > 0 {
		c.session.ledger.received(n)
	} else if refusal := c.refusal.Load(); refusal != nil {
		err = refusal // HTTP reports whichever of its reader and writer fails first
	}
	return n, err
}

func (c *outbound) Write(p []byte) (int, error) {
	if !c.session.ledger.send(len(p), c.session.policy.Load().Budget()) {
		refusal := &denial{c.flow.target, netpolicy.Verdict{Reason: overBytes}}
		c.refusal.Store(refusal)
		return 0, refusal
	}
	return c.Conn.Write(p)
}

func (c *outbound) CloseWrite() error {
	if half, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return nil
}

func (c *outbound) Close() error {
	c.session.untrack(c.flow)
	return c.Conn.Close()
}

// Reset closes the connection so that the far end sees an error.
func (c *outbound) Reset() { upstream.Reset(c.Conn) }
