package egress

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/miekg/dns"

	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/netpolicy"
)

const (
	dnsPort = 53
	// answerTTL is short, so that a change of policy soon changes the answer.
	answerTTL = 10
	maxQuery  = 1232
	// maxQueries is how many queries of one flow are answered at once.
	maxQueries = 16
	// dnsLinger is how long a flow outlives its last answer.
	dnsLinger        = 200 * time.Millisecond
	dnsStreamTimeout = 10 * time.Second
)

// dnsServer reports whether the gateway itself answers queries sent to dst. If
// server is valid, it asks there instead of the host's resolver.
func (s *session) dnsServer(dst netip.AddrPort) (server netip.Addr, local bool) {
	if dst.Port() != dnsPort {
		return server, false
	}
	if dst.Addr() == guestapi.GatewayAddr {
		return server, true
	}
	local, ask := s.policy.Load().DNSServer(dst.Addr())
	if ask {
		server = dst.Addr()
	}
	return server, local
}

// serveDNSDatagrams and serveDNSStream consult the policy about dst for each
// query, since a guest can keep a flow open across an update.
func (s *session) serveDNSDatagrams(ctx context.Context, guest net.Conn, dst netip.AddrPort) {
	var (
		answering  sync.WaitGroup
		unanswered atomic.Int32
	)
	defer answering.Wait()
	for {
		query := make([]byte, maxQuery)
		_ = guest.SetReadDeadline(time.Now().Add(dnsLinger))
		n, err := guest.Read(query)
		if timeout, ok := err.(net.Error); ok && timeout.Timeout() && unanswered.Load() > 0 { //nolint:errorlint // not wrapped
			continue
		}
		server, local := s.dnsServer(dst)
		if err != nil || !local {
			return
		}
		answer := func() {
			defer unanswered.Add(-1)
			if reply := s.answerDNS(ctx, query[:n], server); reply != nil {
				_, _ = guest.Write(reply)
			}
		}
		if unanswered.Add(1) < maxQueries {
			answering.Go(answer)
		} else {
			answer()
		}
	}
}

func (s *session) serveDNSStream(ctx context.Context, guest net.Conn, dst netip.AddrPort) {
	for {
		_ = guest.SetDeadline(time.Now().Add(dnsStreamTimeout))
		var size uint16
		if binary.Read(guest, binary.BigEndian, &size) != nil || size > maxQuery {
			return
		}
		query := make([]byte, size)
		if _, err := io.ReadFull(guest, query); err != nil {
			return
		}
		server, local := s.dnsServer(dst)
		if !local {
			return
		}
		reply := s.answerDNS(ctx, query, server)
		if reply == nil {
			return
		}
		_ = guest.SetDeadline(time.Now().Add(dnsStreamTimeout))
		if _, err := guest.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(reply))), reply...)); err != nil {
			return
		}
	}
}

// answerDNS returns the reply to a query, or nil if it deserves none. Of the
// query, only an allowed name ever leaves the host.
func (s *session) answerDNS(ctx context.Context, packet []byte, server netip.Addr) []byte {
	var query dns.Msg
	if query.Unpack(packet) != nil || query.Response {
		return nil
	}
	reply := new(dns.Msg).SetReply(&query)
	reply.RecursionAvailable = true
	switch {
	case query.Opcode != dns.OpcodeQuery:
		reply.Rcode = dns.RcodeNotImplemented
	case len(query.Question) != 1:
		reply.Rcode = dns.RcodeFormatError
	default:
		question := query.Question[0]
		name, err := netpolicy.ParseName(question.Name)
		if err != nil {
			reply.Rcode = dns.RcodeNameError
		} else if question.Qtype == dns.TypeA && question.Qclass == dns.ClassINET {
			// The guest has no IPv6, so every other type has an empty answer.
			var addrs []netip.Addr
			addrs, reply.Rcode = s.addressesFor(ctx, name, server)
			for _, addr := range addrs {
				header := dns.RR_Header{Name: question.Name, Rrtype: dns.TypeA, Class: dns.ClassINET, Ttl: answerTTL}
				reply.Answer = append(reply.Answer, &dns.A{Hdr: header, A: addr.AsSlice()})
			}
		}
	}
	reply.Truncate(dns.MinMsgSize)
	reply.Truncated = false // some of the addresses are enough
	packed, err := reply.Pack()
	if err != nil {
		return nil
	}
	return packed
}

// addressesFor returns what the guest is told of name. A name that it may not
// reach gets a stand-in too, so that its connection can be told why.
func (s *session) addressesFor(ctx context.Context, name netpolicy.Name, server netip.Addr) ([]netip.Addr, int) {
	policy := s.policy.Load()
	how := policy.Lookup(name)
	proxy, _ := policy.Proxy()
	// Proxies go by name, which only a stand-in keeps.
	if proxy != nil || s.gateway.network.HasProxy() || s.ledger.exhausted(policy.Budget()) != "" {
		how = netpolicy.StandIn
	}
	if how != netpolicy.StandIn {
		var addrs []netip.Addr
		var err error
		if server.IsValid() {
			addrs, err = s.lookupAt(ctx, server, name)
		} else {
			addrs, err = s.lookup(ctx, name)
		}
		switch {
		case isNotFound(err):
			return nil, dns.RcodeNameError
		case err != nil:
			return nil, dns.RcodeServerFailure
		}
		if usable := s.usableByGuest(addrs); how == netpolicy.Resolve && len(usable) > 0 {
			return usable, dns.RcodeSuccess
		}
	}
	addr, isNew := s.standIns.address(name)
	if isNew && how == netpolicy.StandIn {
		s.recordLookup(ctx, name, "gateway")
	}
	return []netip.Addr{addr}, dns.RcodeSuccess
}

// usableByGuest leaves out the addresses that a guest cannot route, and the
// banned ones, which would tell it about the host's network.
func (s *session) usableByGuest(addrs []netip.Addr) (usable []netip.Addr) {
	for _, addr := range addrs {
		if addr.Is4() && !addr.IsLoopback() && !standInRange.Contains(addr) && !guestapi.Subnet.Contains(addr) && s.gateway.ceiling.Reachable(addr) {
			usable = append(usable, addr)
		}
	}
	return usable
}
