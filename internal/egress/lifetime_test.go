//nolint:errcheck // tests assert on what arrives, and many writes here are meant to fail
package egress_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/miekg/dns"

	"github.com/hutchbox/hutch/internal/audit"
	"github.com/hutchbox/hutch/internal/egress"
	"github.com/hutchbox/hutch/internal/netpolicy"
)

// streamers has a.test and b.test echo raw TCP, request bodies and WebSockets.
// The mock records what any of them hears.
func streamers(t *testing.T) (*world, *mock, []*mock) {
	w, heard := newWorld(t, egress.Settings{}), new(mock)
	var servers []*mock
	for name, addr := range map[string]string{"a.test": addrA, "b.test": addrB} {
		w.name(name, addr)
		servers = append(servers, w.tcp(addr, 7, func(_ *mock, conn net.Conn) { echo(heard, conn) }))
		servers = append(servers, w.web(addr, func(rw http.ResponseWriter, r *http.Request) {
			if r.Header.Get("Upgrade") == "" {
				r.Body = io.NopCloser(io.TeeReader(r.Body, heard))
				duplex(rw, r)
			} else if socket, err := websocket.Accept(rw, r, nil); err == nil {
				defer socket.CloseNow()
				echo(heard, websocket.NetConn(r.Context(), socket, websocket.MessageText))
			}
		}))
	}
	return w, heard, servers
}

func (b *box) streams(host, path string) []net.Conn {
	return []net.Conn{b.stream(b.http1, "https://"+host+path), b.stream(b.http2, "https://"+host+path), b.socket("wss://" + host + path)}
}

func wantAlive(t *testing.T, conns []net.Conn) {
	t.Helper()
	for i, conn := range conns {
		if !echoes(conn, "\x00alive") {
			t.Errorf("stream %d is dead", i)
		}
	}
}

func wantCut(t *testing.T, heard *mock, conns []net.Conn) {
	t.Helper()
	for i, conn := range conns {
		go io.WriteString(conn, "too late")
		if n, _ := conn.Read(make([]byte, 1)); n != 0 {
			t.Errorf("stream %d still echoes", i)
		}
	}
	if strings.Contains(heard.received(), "too late") {
		t.Error("a write reached a revoked mock")
	}
}

func TestATightenedPolicyAppliesToOpenConnections(t *testing.T) {
	w, heard, _ := streamers(t)
	box := w.box(only("a.test", "a.test:7", "b.test", "b.test:7"))
	kept := append(box.streams("a.test", "/kept"), box.connect("tcp", "a.test:7"))
	revoked := append(box.streams("b.test", "/"), box.connect("tcp", "b.test:7"))
	revoked = append(revoked, box.streams("a.test", "/revoked")...)
	wantAlive(t, kept)
	wantAlive(t, revoked)
	box.update(only("* a.test/kept", "a.test:7"))
	wantCut(t, heard, revoked)
	wantAlive(t, kept)
	if len(w.logged(audit.Network, "revoke")) == 0 {
		t.Error("no revocation was recorded")
	}

	box = w.box(netpolicy.Spec{})
	kept, revoked = box.streams("a.test", "/"), box.streams("b.test", "/")
	box.update(netpolicy.Spec{DenyOut: []string{addrB}})
	wantCut(t, heard, revoked)
	wantAlive(t, kept)
}

func TestATightenedPolicyAppliesToUDPAndHalfOpenFlows(t *testing.T) {
	w := newWorld(t, egress.Settings{})
	stream, datagrams := w.tcp(addrA, 7, echo), w.udp(addrA, 7, func(p []byte) []byte { return p })
	dialling, proceed, dial := make(chan struct{}), make(chan struct{}), w.config.Dial
	w.config.Dial = func(ctx context.Context, network string, addr netip.AddrPort) (net.Conn, error) {
		if network == "tcp" {
			close(dialling)
			<-proceed
		}
		return dial(context.WithoutCancel(ctx), network, addr) // as if it had just succeeded
	}
	w.restart()
	box := w.box(only(addrA))
	udp := box.connect("udp", addrA+":7")
	wantAlive(t, []net.Conn{udp})
	reached := make(chan bool)
	go func() { reached <- box.reaches(addrA + ":7") }()
	<-dialling
	box.update(only())
	io.WriteString(udp, "too late")
	close(proceed)
	if <-reached || stream.received() != "" || datagrams.received() != "\x00alive" {
		t.Errorf("the mocks received %q and %q", stream.received(), datagrams.received())
	}
}

func TestTheEndOfARunEndsAllItsTraffic(t *testing.T) {
	w, heard, servers := streamers(t)
	box := w.box(withCredentials(inMode(netpolicy.Ask, "a.test", "a.test:7"), "KEY@a.test as bearer"))
	conns := append(box.streams("a.test", "/"), box.connect("tcp", "a.test:7"))
	wantAlive(t, conns)
	box.get("http://a.test/leaves-an-idle-connection").wantOK(t)
	waiting := box.background("https://b.test/")
	box.awaitApprovals(1)

	box.session.Close()
	wantCut(t, heard, conns)
	(<-waiting).wantBlocked(t)
	equal(t, "approvals", w.gateway.Approvals(project, ""))
	for _, server := range servers {
		eventually(t, "the mock's connections close", func() bool { return server.open.Load() == 0 })
	}

	// The same link, in the same guest, now serves another sandbox.
	next := must(w.gateway.Open(t.Context(), project, "next", only()))
	defer next.Close()
	box.link.SetHandler(next)
	dials := len(w.dials.all())
	box.get("https://a.test/").wantBlocked(t)
	equal(t, "new dials", w.dials.all()[dials:])
}

func TestFloodsCostTheHostBoundedMemory(t *testing.T) {
	w := newWorld(t, egress.Settings{})
	frozen := time.Now()
	w.config.Now = func() time.Time { return frozen }
	w.restart()
	w.name("a.test", addrA)
	const flood = 256 << 20
	var sent atomic.Int64
	w.web(addrA, func(rw http.ResponseWriter, _ *http.Request) {
		for block := make([]byte, 64<<10); sent.Load() < flood; sent.Add(int64(len(block))) {
			if _, err := rw.Write(block); err != nil {
				return
			}
		}
	})
	box := w.box(only("*.test"))
	for _, client := range []*http.Client{box.http1, box.http2} {
		defer must(client.Get("https://a.test/never-read")).Body.Close()
	}
	eventually(t, "the stalled reader holds the server back", func() bool {
		before := sent.Load()
		time.Sleep(200 * time.Millisecond)
		return sent.Load() == before
	})
	if sent.Load() > flood/4 {
		t.Errorf("%d bytes were taken for a guest that reads nothing", sent.Load())
	}

	conn := &dns.Conn{Conn: box.connect("tcp", gatewayDNS+":53")}
	for i := range 400 {
		conn.WriteMsg(question(fmt.Sprintf("n%d.test", i), dns.TypeA))
		must(conn.ReadMsg())
	}
	if n := len(w.lookups.all()); n != 200 {
		t.Errorf("the resolver was asked %d times, with the clock stopped", n)
	}
	box.session.Close() // and it returns, though nothing is being read
}

func TestBudgetsStopALoopAndOutlastPauseAndRestart(t *testing.T) {
	for reason, budget := range map[string]netpolicy.Budget{"request-budget": {Requests: 3}, "secret-budget": {SecretUses: 3}} {
		w, a, _ := twoSites(t, egress.Settings{})
		spec := withCredentials(netpolicy.Spec{}, "KEY@a.test as bearer")
		spec.Budget = budget
		box := w.box(spec)
		box.get("https://a.test/").wantOK(t)
		box = box.resume()
		box.get("https://a.test/").wantOK(t)
		// A server that is killed closes nothing.
		eventually(t, "the count is stored", func() bool {
			return strings.Contains(string(must(w.LoadEgress(t.Context(), box.id))), `"requests":2`)
		})
		w.restart()
		box = w.boxWithID(box.id, spec)
		box.get("https://a.test/").wantOK(t)
		box.update(spec)
		box.get("https://a.test/").want(t, http.StatusForbidden, reason)
		if usage := box.report().Usage; len(a.lines()) != 3 || usage.Requests != 3 || usage.SecretUses["key"] != 3 || usage.BytesReceived == 0 {
			t.Errorf("the mock got %d requests; usage is %+v", len(a.lines()), usage)
		}
	}
}

func TestTheRequestBudgetCountsEachRequestUnderAnOpenPolicy(t *testing.T) {
	w, a, _ := twoSites(t, egress.Settings{})
	box := w.box(netpolicy.Spec{Options: netpolicy.Options{Budget: netpolicy.Budget{Requests: 2}}})
	for range 5 {
		box.get("https://a.test/")
	}
	if len(a.lines()) != 2 {
		t.Errorf("requests: %v", a.lines())
	}
}

func TestTheByteBudgetCapsWhatLeaves(t *testing.T) {
	w, heard, _ := streamers(t)
	const budget = 100_000
	for _, address := range []string{"a.test:7", "a.test:80"} {
		spec := only("a.test", "a.test:7")
		spec.Budget.BytesSent = budget
		box, before := w.box(spec), len(heard.received())
		conn := box.connect("tcp", address)
		if address == "a.test:80" {
			io.WriteString(conn, "POST / HTTP/1.1\r\nHost: a.test\r\nContent-Length: 1000000\r\n\r\n")
		}
		conn.Write([]byte{0})
		eventually(t, "the first byte arrives", func() bool { return len(heard.received()) > before })
		go conn.Write(make([]byte, 10*budget-1))
		io.Copy(io.Discard, conn)
		box.resume().get("http://a.test/").want(t, http.StatusForbidden, "byte-budget")
		if got := len(heard.received()) - before; got > budget {
			t.Errorf("%s received %d bytes", address, got)
		}
	}
}

func TestTakingASecretAwayCutsTheStreamsThatItOpened(t *testing.T) {
	w, heard, _ := streamers(t)
	w.secrets.Store("second", "second-value")
	spec := func(secretOfA string) netpolicy.Spec {
		s := withHeader(only("a.test", "b.test"), "a.test", "Authorization", "Bearer ${e2b.secrets."+secretOfA+"}")
		return withCredentials(s, "KEY@b.test as bearer")
	}
	box := w.box(spec("key"))
	revoked, kept := box.streams("a.test", "/"), box.streams("b.test", "/")
	wantAlive(t, revoked)
	box.update(spec("second"))
	wantCut(t, heard, revoked)
	wantAlive(t, kept)

	// The host keeps a credential, but for other requests.
	box.update(withCredentials(only("b.test"), "KEY@GET b.test/elsewhere as bearer"))
	wantCut(t, heard, kept)
}
