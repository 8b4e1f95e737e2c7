package egress

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/hutchbox/hutch/internal/netpolicy"
)

// oneName fails the test if it is asked about anything but a.test.
type oneName struct{ t testing.TB }

func (r *oneName) LookupNetIP(_ context.Context, _, host string) ([]netip.Addr, error) {
	if host != "a.test." {
		r.t.Errorf("the resolver was asked about %q", host)
	}
	return nil, &net.DNSError{IsNotFound: true}
}

func FuzzDNSQuery(f *testing.F) {
	for _, name := range []string{"a.test.", "A.TEST.", "b.test.", `a\.test.`, "."} {
		packet, _ := new(dns.Msg).SetQuestion(name, dns.TypeA).SetEdns0(1232, true).Pack()
		f.Add(packet)
	}
	resolver := new(oneName)
	g, err := New(Config{Keys: f.TempDir(), Resolver: resolver, Dial: func(context.Context, string, netip.AddrPort) (net.Conn, error) {
		return nil, errors.ErrUnsupported
	}})
	if err != nil {
		f.Fatal(err)
	}
	opened, err := g.Open(f.Context(), "project", "id", netpolicy.Spec{AllowOut: []string{"a.test"}, AllowInternet: new(false)})
	if err != nil {
		f.Fatal(err)
	}
	defer opened.Close()
	f.Fuzz(func(t *testing.T, packet []byte) {
		resolver.t = t
		reply := opened.(*session).answerDNS(t.Context(), packet, netip.Addr{})
		if reply != nil && (len(reply) > dns.MinMsgSize || new(dns.Msg).Unpack(reply) != nil) {
			t.Errorf("the reply is malformed: %q", reply)
		}
	})
}

func TestStandInsAreDistinctAndBounded(t *testing.T) {
	var table standIns
	none := func() []netpolicy.Name { return nil }
	for i := range 2 * maxStandIns {
		name, _ := netpolicy.ParseName(fmt.Sprintf("host%d.test", i))
		addr, _ := table.address(name)
		if !standInRange.Contains(addr) || name.IsZero() || table.name(addr, none) != name {
			t.Fatalf("%v got %v, which stands for %v", name, addr, table.name(addr, none))
		}
	}
	if len(table.byAddr) != maxStandIns || len(table.byName) != maxStandIns {
		t.Errorf("the table holds %d addresses and %d names", len(table.byAddr), len(table.byName))
	}
}

func TestAListenerOnEveryAddressIsProtectedOnEach(t *testing.T) {
	m := &machine{now: time.Now, addresses: func() ([]net.Addr, error) {
		return []net.Addr{&net.IPNet{IP: net.ParseIP("192.0.2.1"), Mask: net.CIDRMask(24, 32)}}, nil
	}}
	if err := m.protect("[::]:7070"); err != nil {
		t.Fatal(err)
	}
	for address, want := range map[string]bool{"192.0.2.1:7070": true, "127.0.0.9:7070": true, "[::1]:7070": true, "192.0.2.1:80": false, "192.0.2.2:7070": false} {
		host, port, _ := netpolicy.ParseAuthority(address)
		if got := m.Serves(netpolicy.Target{Host: host, Port: port}); got != want {
			t.Errorf("Serves(%s) = %v", address, got)
		}
	}
}
