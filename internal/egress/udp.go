package egress

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/netpolicy"
)

const (
	udpIdleTimeout = time.Minute
	// Resolvers use a new port for each query, so their flows must end soon.
	relayedDNSIdleTimeout = 5 * time.Second
	maxDatagram           = 64 << 10
)

// UDP implements link.Handler.
func (s *session) UDP(dst netip.AddrPort) func(context.Context, net.Conn) {
	if s.ctx.Err() != nil {
		return nil
	}
	if _, local := s.dnsServer(dst); local {
		return s.serving(func(ctx context.Context, guest net.Conn) { s.serveDNSDatagrams(ctx, guest, dst) })
	}
	t := s.aim(dst, netpolicy.UDP)
	verdict := s.decideUDP(dst, t)
	if !verdict.Allowed() {
		s.deny(s.ctx, &denial{t, verdict})
		return nil
	}
	return s.serving(func(ctx context.Context, guest net.Conn) {
		err := s.relayDatagrams(ctx, guest, t, verdict)
		if refusal, denied := errors.AsType[*denial](err); denied {
			s.deny(ctx, refusal)
		} else if err != nil {
			s.recordFailure(ctx, t, err)
		}
	})
}

// decideUDP settles at once all that it can, so that a client falls back to TCP.
func (s *session) decideUDP(dst netip.AddrPort, t netpolicy.Target) netpolicy.Verdict {
	policy, verdict := s.policy.Load(), s.decide(t)
	proxy, _ := policy.Proxy()
	switch spent := s.ledger.exhausted(policy.Budget()); {
	case guestapi.Subnet.Contains(dst.Addr()):
		return netpolicy.Verdict{Reason: netpolicy.OwnService}
	case !verdict.Allowed():
		return verdict
	case proxy != nil || s.gateway.network.Proxied(t):
		return netpolicy.Verdict{Reason: unproxied}
	case spent != "":
		return netpolicy.Verdict{Reason: spent}
	}
	return verdict
}

// serving makes serve part of the session, whose end closes the guest's flow.
func (s *session) serving(serve func(context.Context, net.Conn)) func(context.Context, net.Conn) {
	return func(ctx context.Context, guest net.Conn) {
		if ctx, leave, ok := s.enter(ctx); ok {
			defer leave()
			defer context.AfterFunc(ctx, func() { _ = guest.Close() })()
			serve(ctx, guest)
		}
	}
}

func (s *session) relayDatagrams(ctx context.Context, guest net.Conn, t netpolicy.Target, verdict netpolicy.Verdict) error {
	if err := s.charge(t, nil); err != nil {
		return err
	}
	out, err := s.dial(ctx, t, false)
	if err != nil {
		s.ledger.refund(nil)
		return err
	}
	s.allow(ctx, t, verdict)

	timeout := udpIdleTimeout
	if t.Port == dnsPort {
		timeout = relayedDNSIdleTimeout
	}
	end := func() {
		_ = out.Close()
		_ = guest.Close()
	}
	idle := time.AfterFunc(timeout, end)
	defer idle.Stop()
	carry := func(to, from net.Conn) error {
		defer end()
		for datagram := make([]byte, maxDatagram); ; idle.Reset(timeout) {
			n, err := from.Read(datagram)
			if err == nil {
				_, err = to.Write(datagram[:n])
			}
			if err != nil {
				return err
			}
		}
	}
	var replies sync.WaitGroup
	replies.Go(func() { _ = carry(guest, out) })
	defer replies.Wait()
	if refusal, denied := errors.AsType[*denial](carry(out, guest)); denied {
		return refusal
	}
	return nil
}
