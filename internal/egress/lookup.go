package egress

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/time/rate"

	"github.com/hutchbox/hutch/internal/netpolicy"
)

// What one sandbox may ask of the resolver.
const (
	lookupsPerSecond = 100
	lookupBurst      = 200
	lookupFresh      = 10 * time.Second
	maxRemembered    = 1024
	queryTimeout     = 5 * time.Second
)

var errTooManyLookups = errors.New("the sandbox is looking up names too fast")

// lookups spares the resolver a second question when a guest connects to a
// name that it has just asked about. Addresses are checked at each use.
type lookups struct {
	mu      sync.Mutex
	limiter *rate.Limiter
	recent  map[netpolicy.Name]*lookupResult
}

type lookupResult struct {
	done  chan struct{}
	at    time.Time
	addrs []netip.Addr
	err   error
}

func (l *lookups) admitLocked(now time.Time) bool {
	if l.limiter == nil {
		l.limiter = rate.NewLimiter(lookupsPerSecond, lookupBurst)
	}
	return l.limiter.AllowN(now, 1)
}

// lookup resolves a name that the policy has allowed.
func (s *session) lookup(ctx context.Context, name netpolicy.Name) ([]netip.Addr, error) {
	l, now := &s.lookups, s.gateway.config.Now()
	l.mu.Lock()
	result := l.recent[name]
	if result == nil || now.Sub(result.at) > lookupFresh {
		if !l.admitLocked(now) {
			l.mu.Unlock()
			return nil, errTooManyLookups
		}
		if l.recent == nil || len(l.recent) >= maxRemembered {
			l.recent = map[netpolicy.Name]*lookupResult{}
		}
		result = &lookupResult{done: make(chan struct{}), at: now}
		l.recent[name] = result
		// Others may come to wait for it, so it outlives this caller.
		go s.resolve(name, result)
	}
	l.mu.Unlock()
	select {
	case <-result.done:
		return result.addrs, result.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (s *session) resolve(name netpolicy.Name, result *lookupResult) {
	defer close(result.done)
	ctx, leave, ok := s.enter(context.Background())
	if !ok {
		result.err = net.ErrClosed
		return
	}
	defer leave()
	s.recordLookup(ctx, name, "resolver")
	result.addrs, result.err = s.gateway.network.Lookup(ctx, name)
	// Behind a proxy, a failure may be the only answer that this host ever gets.
	if result.err != nil && !isNotFound(result.err) && !s.gateway.network.HasProxy() {
		s.lookups.mu.Lock()
		defer s.lookups.mu.Unlock()
		delete(s.lookups.recent, name)
	}
}

func isNotFound(err error) bool {
	failure, ok := errors.AsType[*net.DNSError](err)
	return ok && failure.IsNotFound
}

// lookupAt puts a fresh question about an allowed name to one of the sandbox's
// own DNS servers.
func (s *session) lookupAt(ctx context.Context, server netip.Addr, name netpolicy.Name) (addrs []netip.Addr, err error) {
	s.lookups.mu.Lock()
	admitted := s.lookups.admitLocked(s.gateway.config.Now())
	s.lookups.mu.Unlock()
	if !admitted {
		return nil, errTooManyLookups
	}
	s.recordLookup(ctx, name, server.String())
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	t := netpolicy.Target{Host: netpolicy.Host{Addr: server}, Port: dnsPort, Protocol: netpolicy.UDP}
	if s.gateway.network.Proxied(t) {
		t.Protocol = netpolicy.TCP
	}
	conn, _, err := s.gateway.network.Dial(ctx, s.gateway.guardedRoute(t))
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	client := dns.Client{Timeout: queryTimeout}
	reply, _, err := client.ExchangeWithConnContext(ctx, new(dns.Msg).SetQuestion(name.String()+".", dns.TypeA), &dns.Conn{Conn: conn})
	if err != nil {
		return nil, err
	}
	if reply.Rcode != dns.RcodeSuccess {
		return nil, &net.DNSError{Err: fmt.Sprint("code ", reply.Rcode), Name: name.String(), IsNotFound: reply.Rcode == dns.RcodeNameError}
	}
	for _, record := range reply.Answer {
		if a, ok := record.(*dns.A); ok {
			if addr, ok := netip.AddrFromSlice(a.A); ok {
				addrs = append(addrs, addr.Unmap())
			}
		}
	}
	return addrs, nil
}
