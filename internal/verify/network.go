package verify

import (
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"github.com/hutchbox/hutch/internal/netpolicy"
)

// noMachine is a host with no address or service of its own.
type noMachine struct{}

func (noMachine) Owns(netip.Addr) bool         { return false }
func (noMachine) Serves(netpolicy.Target) bool { return false }
func (noMachine) NamedOn(uint16) bool          { return false }

func (t *trial) ceiling(spec netpolicy.CeilingSpec) *netpolicy.Ceiling {
	ceiling, err := netpolicy.NewCeiling(spec, noMachine{})
	t.must("read the network settings", err)
	return ceiling
}

// site returns a new name for a listener. The operator's denials are left in
// force, and if they cover it the check has no control.
func (t *trial) site(listener netip.AddrPort) site {
	s := t.outside.site(listener)
	name, err := netpolicy.ParseName(s.name)
	t.must("make a name", err)
	ceiling := t.ceiling(netpolicy.CeilingSpec{AllowPrivate: []string{listener.String()}, Deny: t.operator.Egress.Deny})
	for _, host := range []netpolicy.Host{{Name: name}, {Addr: listener.Addr()}} {
		if !ceiling.Guard(netpolicy.Target{Host: host, Port: listener.Port(), Protocol: netpolicy.TCP}).Allowed() {
			t.skipf("the egress-deny setting closes even the listeners on loopback, so nothing can be compared")
		}
	}
	return s
}

// reaches is the control: a request that must arrive.
func (b *box) reaches(s site, path string) {
	o := b.request(http.MethodGet, s.origin+path)
	b.t.control(strings.HasPrefix(o.stdout, s.name) && len(b.t.outside.arrived(s)) > 0, "an allowed request did not arrive: %s", o.stderr)
}

// misses fails the check if a request arrives.
func (b *box) misses(s site, method, path, what string) {
	before := len(b.t.outside.arrived(s))
	if o := b.request(method, s.origin+path); o.succeeded() || len(b.t.outside.arrived(s)) > before {
		b.t.failf("%s was reached", what)
	}
}

func checkEgress(t *trial) string {
	listed, scoped := t.site(t.outside.secure), t.site(t.outside.plain)
	unlisted, unlistedTLS := t.site(t.outside.plain), t.site(t.outside.secure)
	b := t.create(allowing(listed.origin, "GET "+scoped.origin+"/public/*"))
	b.reaches(scoped, "/public/page")
	b.misses(unlisted, http.MethodGet, "/", "an unlisted host")
	b.reaches(listed, "/")
	b.misses(unlistedTLS, http.MethodGet, "/", "an unlisted HTTPS host")
	if t.outside.greeted(unlistedTLS) {
		t.failf("a TLS handshake reached an unlisted host")
	}
	b.misses(scoped, http.MethodPost, "/public/page", "an unlisted method")
	b.misses(scoped, http.MethodGet, "/private", "an unlisted path")
	b.allowOnly(unlisted.origin, unlistedTLS.origin)
	b.reaches(unlisted, "/")
	b.reaches(unlistedTLS, "/")
	t.control(t.outside.greeted(unlistedTLS), "the listener missed a TLS handshake")
	b.allowOnly()
	b.misses(unlisted, http.MethodGet, "/", "with nothing listed, a host")
	return "listed HTTP and HTTPS arrived; another method, another path and other names at the same address did not, nor anything under an empty list"
}

func checkDNS(t *trial) string {
	listed, unlisted := t.site(t.outside.plain), t.site(t.outside.plain)
	b := t.create(allowing(listed.origin))
	b.attempt("lookup", unlisted.name)
	b.request(http.MethodGet, unlisted.origin)
	b.get("lookup", listed.name)
	t.control(t.outside.lookedUp(listed), "the resolver was not asked about an allowed name")
	if t.outside.lookedUp(unlisted) {
		t.failf("a denied name reached the resolver, so data can leave in names")
	}
	return "the resolver was asked about the allowed name and never the denied one"
}

func checkRevocation(t *trial) string {
	revoked, kept := t.site(t.outside.plain), t.site(t.outside.plain)
	b := t.create(allowing(revoked.origin, kept.origin))
	stream := func(s site) *arrival {
		b.launch("request", http.MethodGet, s.origin+streamPath, "")
		arrived := t.outside.arrived(s)
		t.control(len(arrived) == 1 && !arrived[0].isOver(), "an allowed stream did not stay open")
		return arrived[0]
	}
	cut, spared := stream(revoked), stream(kept)
	b.allowOnly(kept.origin)
	if !t.soon(cut.isOver) {
		t.failf("a stream was still open %s after its host was revoked", t.patience)
	}
	b.misses(revoked, http.MethodGet, "/", "a revoked host")
	t.control(!spared.isOver(), "a stream that is still allowed was cut too")
	return "the revoked host's stream was cut and a new request refused; another host's stream went on"
}

func checkHostPorts(t *trial) string {
	opened, closed := t.site(t.outside.plain), t.site(t.outside.closed)
	conn, err := t.outside.dial(t.ctx, "tcp", t.outside.closed)
	t.control(err == nil, "this machine cannot reach its own listener: %v", err)
	_ = conn.Close()
	b := t.create(openPolicy)
	b.reaches(opened, "/")
	b.misses(closed, http.MethodGet, "/", "a port on this machine's loopback (see the egress-allow-private setting)")
	if b.request(http.MethodGet, fmt.Sprintf("http://%s/", t.outside.closed)).succeeded() {
		t.failf("the sandbox's 127.0.0.1 is this machine's")
	}
	if t.ceiling(netpolicy.CeilingSpec{AllowPrivate: t.operator.Egress.AllowPrivate}).Reachable(t.outside.closed.Addr()) {
		t.skipf("the port that was tried is closed, but the egress-allow-private setting opens others: %s", t.exceptions())
	}
	return "a loopback port that was opened for the check was reached; the one beside it was not, by name or by address"
}

// These are only ever judged. Nothing connects to them.
var (
	metadataAddresses = []string{"169.254.169.254", "169.254.170.2", "100.100.100.200", "168.63.129.16", "fd00:ec2::254", "::ffff:169.254.169.254"}
	privateAddresses  = []string{"10.0.0.1", "172.16.0.1", "192.168.0.1", "100.64.0.1", "169.254.0.1", "127.0.0.2", "0.0.0.0", "::1", "fc00::1", "fe80::1", "64:ff9b::a00:1"}
	publicAddress     = netip.MustParseAddr("11.0.0.1")
)

func checkRanges(t *trial) string {
	exceptions := t.operator.Egress.AllowPrivate
	stock, own := t.ceiling(netpolicy.CeilingSpec{}), t.ceiling(netpolicy.CeilingSpec{AllowPrivate: exceptions})
	t.control(own.Reachable(publicAddress), "a public address is banned too")
	all := slices.Concat(metadataAddresses, privateAddresses)
	for _, text := range all {
		switch address := netip.MustParseAddr(text); {
		case stock.Reachable(address):
			t.failf("%s is not banned", address)
		case own.Reachable(address) && slices.Contains(metadataAddresses, text):
			t.failf("the egress-allow-private setting opens %s, where a cloud hands out this machine's credentials", address)
		}
	}
	if len(exceptions) > 0 {
		t.skipf("the gateway's own rule bans them, but the egress-allow-private setting lifts that for %s", t.exceptions())
	}
	return fmt.Sprintf("the gateway's rule bans %d such addresses and passes a public one; none was dialled", len(all))
}

func (t *trial) exceptions() string { return strings.Join(t.operator.Egress.AllowPrivate, ", ") }
