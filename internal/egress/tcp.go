package egress

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/hutchbox/hutch/internal/egress/sniff"
	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/link"
	"github.com/hutchbox/hutch/internal/netpolicy"
)

const (
	// handshakeTimeout bounds a TLS handshake, and the wait for a whole first message.
	handshakeTimeout = 30 * time.Second
	// silenceTimeout is how long a guest may say nothing where no name is expected.
	silenceTimeout = time.Second
	// greetingDelay is how long a guest may say nothing before the gateway
	// connects to see whether the server speaks first.
	greetingDelay = 30 * time.Millisecond
)

// TCP implements link.Handler.
func (s *session) TCP(ctx context.Context, attempt *link.TCPFlow) {
	ctx, leave, ok := s.enter(ctx)
	if !ok {
		return
	}
	defer leave()
	c := &connection{session: s, attempt: attempt, standIn: standInRange.Contains(attempt.Dst.Addr())}
	defer c.release()

	if _, local := s.dnsServer(attempt.Dst); local {
		if c.accept(ctx) {
			s.serveDNSStream(ctx, c.guest, attempt.Dst)
		}
		return
	}
	c.aim = s.aim(attempt.Dst, netpolicy.TCP)
	if host, ok := s.gateway.sites.loopback[c.aim.Port]; ok && c.aim.Addr == guestapi.GatewayAddr {
		c.aim.Host = host
	}
	switch {
	case guestapi.Subnet.Contains(c.aim.Addr):
		s.deny(ctx, &denial{c.aim, netpolicy.Verdict{Reason: netpolicy.OwnService}})
	case !c.needsName():
		c.relay(ctx, c.aim)
	case c.accept(ctx):
		c.route(ctx)
	}
}

// aim is what dst stands for: a name, if the gateway gave it out for one.
func (s *session) aim(dst netip.AddrPort, protocol netpolicy.Protocol) netpolicy.Target {
	t := netpolicy.Target{Host: netpolicy.Host{Addr: dst.Addr()}, Port: dst.Port(), Protocol: protocol}
	if !standInRange.Contains(dst.Addr()) {
		return t
	}
	// After a pause or a restart the guest may still hold an earlier answer.
	stated := func() []netpolicy.Name {
		return append(s.policy.Load().Names(), s.gateway.network.StaticNames()...)
	}
	if name := s.standIns.name(dst.Addr(), stated); !name.IsZero() {
		t.Host = netpolicy.Host{Name: name}
	}
	return t
}

// connection is one TCP flow from the guest.
type connection struct {
	*session
	attempt *link.TCPFlow
	aim     netpolicy.Target
	standIn bool

	guest   *guestConn     // nil until accepted
	unwatch func() bool    // stops the guest's end being reset with the context
	opening *sniff.Opening // nil until read
	// early is a connection to aim made while the guest was silent, and
	// greeting what the server has said on it.
	early    *outbound
	greeting []byte
}

// needsName reports whether the verdict depends on the guest's first bytes.
// Otherwise the gateway connects first, so that a refusal reaches the guest as one.
func (c *connection) needsName() bool {
	policy := c.policy.Load()
	if !c.standIn {
		return policy.ReadsNames(c.aim.Port) && c.gateway.ceiling.Guard(c.aim).Allowed()
	}
	return c.aim.Name.IsZero() || policy.Inspects(c.aim.As(netpolicy.HTTP)) || policy.Inspects(c.aim.As(netpolicy.HTTPS))
}

func (c *connection) accept(ctx context.Context) bool {
	if c.guest == nil {
		conn, err := c.attempt.Accept(ctx)
		if err != nil {
			return false
		}
		c.guest = &guestConn{Conn: conn}
		c.unwatch = context.AfterFunc(ctx, conn.Reset)
	}
	return true
}

func (c *connection) release() {
	c.dropEarly()
	if c.unwatch != nil {
		c.unwatch()
	}
}

func (c *connection) dropEarly() {
	if c.early != nil {
		_ = c.early.Close()
		c.early, c.greeting = nil, nil
	}
}

// route reads the guest's first bytes and sends the connection on its way.
func (c *connection) route(ctx context.Context) {
	c.listen(ctx, true)
	policy := c.policy.Load()
	if c.opening.Name.IsZero() {
		if site := c.aim.As(c.opening.Protocol); policy.ReadsAddress(site) {
			c.dropEarly()
			c.inspect(ctx, site)
		} else {
			c.relay(ctx, c.aim)
		}
		return
	}
	named := netpolicy.Target{Host: netpolicy.Host{Name: c.opening.Name}, Port: c.aim.Port, Protocol: c.opening.Protocol}
	unread := named.As(netpolicy.TCP)
	if named.Protocol == netpolicy.HTTPS {
		unread = named.As(netpolicy.TLS)
	}
	switch {
	case !c.standIn && policy.PrefersAddress(named, c.aim):
		c.relay(ctx, c.aim)
	case !policy.Inspects(named), c.isOtherTLS(named):
		c.relay(ctx, unread)
	default:
		c.dropEarly()
		c.inspect(ctx, named)
	}
}

// isOtherTLS reports whether named looks like a database or the like, which
// interception would break, on a port that could be relayed unread anyway.
func (c *connection) isOtherTLS(named netpolicy.Target) bool {
	if named.Protocol != netpolicy.HTTPS || c.opening.OffersHTTP || named.Port == 443 || c.policy.Load().Injects(named) {
		return false
	}
	raw, read := c.decide(named.As(netpolicy.TCP)), c.decide(named)
	return raw.Reason == netpolicy.Listed || raw.Reason == read.Reason && (raw.Allowed() || raw.Reason == netpolicy.Unapproved)
}

// listen sets c.opening, leaving what it reads to be read again. With
// mayConnect it also listens for an allowed server that speaks first.
func (c *connection) listen(ctx context.Context, mayConnect bool) {
	c.opening = &sniff.Opening{Protocol: netpolicy.TCP}
	patience := silenceTimeout
	if c.aim.Port == 80 || c.aim.Port == 443 || c.policy.Load().ReadsNames(c.aim.Port) {
		patience = handshakeTimeout
	}
	if verdict := c.decide(c.aim); verdict.Allowed() && mayConnect {
		if !c.guestSpeaksFirst(ctx, verdict) {
			return
		}
	} else if !c.guest.speaksWithin(patience) {
		return
	}
	_ = c.guest.SetReadDeadline(time.Now().Add(handshakeTimeout))
	opening, taken := sniff.Read(c.guest)
	_ = c.guest.SetReadDeadline(time.Time{})
	c.opening = &opening
	c.guest.unread(taken)
}

// guestSpeaksFirst waits for either end of an allowed flow to say something.
// A timer alone would take a slow TLS client for a silent one.
func (c *connection) guestSpeaksFirst(ctx context.Context, verdict netpolicy.Verdict) bool {
	delay := greetingDelay
	if c.aim.Port == 80 || c.aim.Port == 443 {
		delay = silenceTimeout
	}
	if c.guest.speaksWithin(delay) {
		return true
	}
	if c.ledger.exhausted(c.policy.Load().Budget()) == "" {
		c.early, _ = c.dial(ctx, c.aim, verdict.Reason == netpolicy.Approved) // the next attempt reports a failure
	}
	if c.early == nil {
		return c.guest.speaksWithin(silenceTimeout)
	}
	heard := make(chan struct{})
	_ = c.guest.SetReadDeadline(time.Time{})
	go func() {
		defer close(heard)
		greeting := make([]byte, 1)
		n, _ := c.early.Read(greeting) // an error will be met again
		c.greeting = greeting[:n]
		_ = c.guest.SetReadDeadline(time.Now())
	}()
	spoke := c.guest.speaks()
	_ = c.early.SetReadDeadline(time.Now())
	<-heard
	_ = c.early.SetReadDeadline(time.Time{})
	_ = c.guest.SetReadDeadline(time.Time{})
	return spoke
}

// relay carries the connection to t unread, if that is allowed.
func (c *connection) relay(ctx context.Context, t netpolicy.Target) {
	out, err := c.connect(ctx, t)
	if err == nil {
		defer out.Close()
		if !c.accept(ctx) {
			return
		}
		if _, err = c.guest.Write(c.greeting); err == nil {
			err = splice(c.guest, out)
		}
		if refusal, ok := errors.AsType[*denial](err); ok {
			c.deny(ctx, refusal)
		}
		return
	}
	refusal, denied := errors.AsType[*denial](err)
	if !denied {
		c.recordFailure(ctx, t, err)
	} else if c.explain(ctx, refusal) {
		return
	}
	if c.guest != nil {
		c.guest.Reset()
	}
}

// connect decides on t, dials it and records that it was allowed.
func (c *connection) connect(ctx context.Context, t netpolicy.Target) (out *outbound, err error) {
	verdict, err := c.authorize(ctx, t)
	if err != nil {
		return nil, err
	}
	if err := c.charge(t, nil); err != nil {
		return nil, err
	}
	if c.early != nil && t == c.aim {
		out, c.early = c.early, nil
	} else {
		c.dropEarly()
		if out, err = c.dial(ctx, t, verdict.Reason == netpolicy.Approved); err != nil {
			c.ledger.refund(nil)
			return nil, err
		}
	}
	c.allow(ctx, t, verdict)
	return out, nil
}
