//nolint:errcheck // tests assert on what arrives, and many writes here are meant to fail
package egress_test

import (
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/hutchbox/hutch/internal/audit"
	"github.com/hutchbox/hutch/internal/egress"
	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/netpolicy"
)

var gatewayDNS = guestapi.GatewayAddr.String()

// aliasServer answers every question with an alias to b.test and its address.
func aliasServer(packet []byte) []byte {
	var query dns.Msg
	query.Unpack(packet)
	reply := new(dns.Msg).SetReply(&query)
	reply.Answer = []dns.RR{must(dns.NewRR(query.Question[0].Name + " CNAME b.test.")), must(dns.NewRR("b.test. A " + addrB))}
	return must(reply.Pack())
}

func TestDeniedNamesNeverLeaveTheHostEvenAsLookups(t *testing.T) {
	w, _, _ := twoSites(t, egress.Settings{ApprovalTimeout: time.Millisecond})
	outside, outsideTCP := w.udp(addrB, 53, aliasServer), w.tcp(addrB, 53, echo)
	for _, spec := range []netpolicy.Spec{only("a.test"), inMode(netpolicy.Ask, "a.test")} {
		box := w.box(spec)
		for _, network := range []string{"udp", "tcp"} {
			for _, kind := range []uint16{dns.TypeA, dns.TypeAAAA, dns.TypeTXT} {
				must(box.ask(network, gatewayDNS, question("stolen.b.test", kind)))
			}
		}
		box.get("http://stolen.b.test/").want(t, http.StatusForbidden)
		box.get("https://stolen.b.test/").wantBlocked(t)
		box.connect("udp", addrB+":53").Write(must(question("stolen.b.test", dns.TypeA).Pack()))
		if box.reaches(addrB + ":53") {
			t.Error("the guest reached a resolver of its own choice")
		}
		box.get("http://a.test/").wantOK(t)
	}
	equal(t, "lookups", w.lookups.all(), "a.test", "a.test")
	outside.wantUntouched(t)
	outsideTCP.wantUntouched(t)
}

func TestAllowedLookupsCarryNothingButTheName(t *testing.T) {
	w, _, b := twoSites(t, egress.Settings{})
	const server = "203.0.113.53"
	resolver := w.udp(server, 53, aliasServer)
	spec := only("a.test")
	spec.DNSServers = []string{server}
	box := w.box(spec)
	const guestID = 0x1234
	for range 3 {
		query := question("A.tEsT", dns.TypeA).SetEdns0(1232, true)
		query.Id, query.CheckingDisabled = guestID, true
		query.IsEdns0().Option = []dns.EDNS0{&dns.EDNS0_LOCAL{Code: dns.EDNS0LOCALSTART, Data: []byte("stolen")}}
		if reply := must(box.ask("udp", server, query)); len(reply.Answer) != 1 || reply.Answer[0].String() != "A.tEsT.\t10\tIN\tA\t"+addrB {
			t.Errorf("answer: %v", reply)
		}
	}
	if reply := must(box.ask("udp", server, question("a.test", dns.TypeTXT))); reply.Rcode != dns.RcodeSuccess || len(reply.Answer) != 0 {
		t.Errorf("another type: %v", reply)
	}
	must(box.ask("udp", server, question("b.test", dns.TypeA)))
	box.get("http://b.test/").want(t, http.StatusForbidden)
	b.wantUntouched(t)

	var ids []uint16
	for _, packet := range resolver.bytes.all() {
		var seen dns.Msg
		seen.Unpack([]byte(packet))
		ids = append(ids, seen.Id)
		want := question("a.test", dns.TypeA)
		if want.Id = seen.Id; packet != string(must(want.Pack())) {
			t.Errorf("the resolver was sent %v", &seen)
		}
	}
	if len(ids) != 3 || slices.Equal(ids, []uint16{guestID, guestID, guestID}) {
		t.Errorf("the resolver saw the ids %v", ids)
	}
}

func TestPolicyResolverAndLogSeeTheSameName(t *testing.T) {
	w, a, _ := twoSites(t, egress.Settings{})
	w.name("xn--bcher-kva.test", addrA)
	box := w.box(only("  A.Test. ", "HTTP://Bücher.test/", "*.a.test"))
	box.get("http://A.TEST./").wantOK(t)
	box.get("https://a.test/", "Host", "A.test.:443").wantOK(t)
	box.get("http://xn--bcher-kva.test/").wantOK(t)
	for _, name := range []string{`x\000.a.test`, `x\.y.a.test`, `x\ y.a.test`, `[x].a.test`, `0x7f.1`, `2130706433`} {
		if reply := must(box.ask("udp", gatewayDNS, question(name, dns.TypeA))); reply.Rcode != dns.RcodeNameError {
			t.Errorf("%s: %v", name, reply)
		}
	}
	for _, host := range []string{"[a.test]", "a.test..", "a.test%00.a.test", "x@a.test", "a.test:0"} {
		conn := box.connect("tcp", "a.test:80")
		fmt.Fprintf(conn, "GET /odd HTTP/1.1\r\nHost: %s\r\n\r\n", host)
		io.ReadAll(conn)
	}
	equal(t, "lookups", w.lookups.all(), "a.test", "xn--bcher-kva.test")
	equal(t, "requests", a.lines(), "GET a.test/", "GET a.test:443/", "GET xn--bcher-kva.test/")
	equal(t, "log", w.logged(audit.Network, "allow", "host"), "a.test", "a.test", "xn--bcher-kva.test")
}

func TestDNSTellsTheTruthAndHidesInternalAddresses(t *testing.T) {
	w, _, _ := twoSites(t, egress.Settings{})
	w.name("internal.test", addrInternal)
	box := w.box(netpolicy.Spec{})
	if addr := must(box.resolve("a.test")); addr.String() != addrA {
		t.Errorf("a.test is at %v", addr)
	}
	if addr := must(box.resolve("internal.test")); addr == netip.MustParseAddr(addrInternal) {
		t.Error("the guest learned an internal address")
	}
	if reply := must(box.ask("tcp", gatewayDNS, question("missing.test", dns.TypeA))); reply.Rcode != dns.RcodeNameError {
		t.Errorf("a missing name: %v", reply)
	}
	box.get("http://internal.test/").want(t, http.StatusForbidden, "internal.test", "--egress-allow-private")
}

func TestAnAnswerFromAnEarlierRunStillWorks(t *testing.T) {
	w, _, _ := twoSites(t, egress.Settings{})
	w.tcp(addrA, 5432, echo)
	box := w.box(only("a.test:5432", "a.test"))
	cached := must(box.resolve("a.test")).String()
	box = box.resume()
	box.hosts["a.test"] = cached
	box.get("https://a.test/").wantOK(t)
	if !box.reaches("a.test:5432") {
		t.Error("raw TCP to a cached address failed")
	}
}

func TestAnOpenDNSFlowStopsAskingAServerThatWasTakenAway(t *testing.T) {
	w, _, _ := twoSites(t, egress.Settings{})
	const server = "203.0.113.53"
	resolver := w.udp(server, 53, aliasServer)
	spec := only("a.test")
	spec.DNSServers = []string{server}
	box := w.box(spec)
	conn := &dns.Conn{Conn: box.connect("tcp", server+":53")}
	conn.WriteMsg(question("a.test", dns.TypeA))
	must(conn.ReadMsg())

	box.update(only("a.test"))
	conn.WriteMsg(question("a.test", dns.TypeA))
	conn.ReadMsg()
	if n := len(resolver.bytes.all()); n != 1 {
		t.Errorf("the server was asked %d times, and was allowed for one", n)
	}
	box.get("https://a.test/").wantOK(t)
}
