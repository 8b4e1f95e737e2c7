//nolint:errcheck // tests assert on what arrives, and many writes here are meant to fail
package egress_test

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"path"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"

	"github.com/hutchbox/hutch/internal/audit"
	"github.com/hutchbox/hutch/internal/egress"
	"github.com/hutchbox/hutch/internal/netpolicy"
)

// exchange writes raw HTTP and reads one reply.
func exchange(conn net.Conn, replies *bufio.Reader, text string) reply {
	io.WriteString(conn, text)
	return read(http.ReadResponse(replies, nil))
}

func TestTheNameCheckedOutsideTLSIsTheNameRequestedInsideIt(t *testing.T) {
	w, a, b := twoSites(t, egress.Settings{})
	box := w.box(only("a.test", "b.test", "a.test:8443"))
	for _, client := range []*http.Client{box.http1, box.http2} {
		for _, host := range []string{"b.test", "hidden.test", "a.test:8443", addrA} {
			read(client.Do(request("GET https://a.test/", "", "Host", host))).want(t, http.StatusForbidden, "host-mismatch")
		}
	}
	read(box.http2.Do(request("GET https://a.test:8443/", "", "Host", "hidden.test"))).want(t, http.StatusForbidden)
	a.wantUntouched(t)
	b.wantUntouched(t)
	box.get("https://a.test/").wantOK(t)
}

func TestPassthroughIsAnExplicitExceptionForOneHost(t *testing.T) {
	w, _, _ := twoSites(t, egress.Settings{})
	unlisted := w.web("203.0.113.3", nil)
	w.name("unlisted.test", "203.0.113.3")
	spec := only("a.test", "b.test")
	spec.Passthrough = []string{"a.test", "unlisted.test"}
	box := w.box(spec)
	signedByGateway := func(r reply) bool {
		chain := r.wantOK(t).TLS.VerifiedChains[0]
		return pool(w.gateway.CA()).Equal(pool(pemOf(chain[len(chain)-1].Raw)))
	}
	if signedByGateway(box.get("https://a.test/")) || !signedByGateway(box.get("https://b.test/")) {
		t.Error("the wrong host was passed through")
	}
	box.get("https://unlisted.test/").wantBlocked(t)
	unlisted.wantUntouched(t)
	equal(t, "effective policy", box.report().Policy.Passthrough, "a.test", "unlisted.test")
	equal(t, "log", w.logged(audit.Network, "allow", "host", "protocol"), "a.test tls", "b.test https")
}

func TestEveryRequestOnAConnectionIsChecked(t *testing.T) {
	w, a, _ := twoSites(t, egress.Settings{})
	w.name("hidden.test", addrA)
	box := w.box(only("a.test"))
	const hidden = "GET /hidden HTTP/1.1\r\nHost: hidden.test\r\n\r\n"
	for _, conn := range []net.Conn{box.connect("tcp", "a.test:80"), box.connectTLS("a.test:443", "a.test")} {
		replies := bufio.NewReader(conn)
		exchange(conn, replies, "GET /first HTTP/1.1\r\nHost: a.test\r\n\r\n").wantOK(t)
		exchange(conn, replies, hidden).want(t, http.StatusForbidden)
		exchange(conn, replies, "GET http://hidden.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n").want(t, http.StatusForbidden)
		// The mock refuses the upgrade, so what follows is still a request.
		exchange(conn, replies, "GET /upgrade HTTP/1.1\r\nHost: a.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n").wantOK(t)
		exchange(conn, replies, hidden).want(t, http.StatusForbidden)
		exchange(conn, replies, "GET /h2c HTTP/1.1\r\nHost: a.test\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n").wantOK(t)
		if a.last().Header.Get("Upgrade") != "" {
			t.Error("an upgrade to HTTP/2 was passed on")
		}
		exchange(conn, replies, fmt.Sprintf("POST /framed HTTP/1.1\r\nHost: a.test\r\nContent-Length: %d\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n%s", 5+len(hidden), hidden))
	}
	conn := box.connect("tcp", "a.test:80")
	exchange(conn, bufio.NewReader(conn), "CONNECT a.test:80 HTTP/1.1\r\nHost: a.test\r\n\r\n").want(t, http.StatusForbidden)
	conn = box.connect("tcp", "a.test:80")
	if r := exchange(conn, bufio.NewReader(conn), "POST /two HTTP/1.1\r\nHost: a.test\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab"); r.err == nil && r.StatusCode < 400 {
		t.Errorf("two lengths: %v", r)
	}
	var seen []string
	for _, r := range a.requests.all() {
		if seen = append(seen, r.Method+" "+r.Host+" "+r.URL.Path); r.Host != "a.test" || r.URL.Path == "/two" {
			t.Errorf("the mock got %s%s", r.Host, r.URL)
		}
	}
	equal(t, "logged allows", w.logged(audit.Network, "allow", "method", "host", "path"), seen...)
}

// dribble writes a few bytes at a time.
type dribble struct{ net.Conn }

func (c dribble) Write(p []byte) (int, error) {
	for chunk := range slices.Chunk(p, 700) {
		c.Conn.Write(chunk[:1])
		time.Sleep(time.Millisecond)
		c.Conn.Write(chunk[1:])
	}
	return len(p), nil
}

func TestTrafficWithNoReadableNameCannotUseANameRule(t *testing.T) {
	w, a, _ := twoSites(t, egress.Settings{})
	greeter := w.tcp(addrB, 25, func(m *mock, conn net.Conn) {
		io.WriteString(conn, "220 hello\r\n")
		echo(m, conn)
	})
	unlisted := w.tcp(addrB, 26, echo)
	box := w.box(only("a.test", "b.test:25"))
	if box.connectTLS("a.test:443", "").Handshake(); box.reaches("a.test:443") || box.reaches("a.test:80") || box.reaches("b.test:26") {
		t.Error("nameless traffic was relayed")
	}
	a.wantUntouched(t)
	unlisted.wantUntouched(t)

	config := box.trust()
	config.ServerName = "a.test"
	for i := range 100 {
		config.NextProtos = append(config.NextProtos, fmt.Sprintf("%0200d", i))
	}
	config.NextProtos = append(config.NextProtos, "http/1.1")
	large := tls.Client(dribble{box.connect("tcp", "a.test:443")}, config)
	exchange(large, bufio.NewReader(large), "GET / HTTP/1.1\r\nHost: a.test\r\n\r\n").wantOK(t)

	conn := box.connect("tcp", "b.test:25")
	if got := must(io.ReadAll(io.LimitReader(conn, 11))); string(got) != "220 hello\r\n" || !echoes(conn, "QUIT\r\n") {
		t.Errorf("a server that speaks first said %q", got)
	}
	if n := greeter.accepted.Load(); n != 1 {
		t.Errorf("it was dialled %d times", n)
	}
}

func TestAPortRuleInspectsHTTPAndRelaysOtherTLS(t *testing.T) {
	w, a, _ := twoSites(t, egress.Settings{})
	w.tcp(addrA, 6380, func(m *mock, conn net.Conn) { echo(m, tls.Server(conn, certifiedBy(w.public))) })
	box := w.box(withCredentials(only("a.test:6380", "a.test:8443"), "KEY@a.test:8443 as bearer"))
	if !echoes(box.connectTLS("a.test:6380", "a.test"), "PING\r\n") {
		t.Error("TLS that is not HTTP did not get through")
	}
	// This client is slow enough that the gateway has listened for a greeting.
	slow := box.connectTLS("a.test:8443", "a.test")
	eventually(t, "the gateway connects", func() bool { return a.accepted.Load() == 1 })
	exchange(slow, bufio.NewReader(slow), "GET / HTTP/1.1\r\nHost: a.test:8443\r\n\r\n").wantOK(t)
	if !a.sawMarker() {
		t.Error("a slow client was not inspected")
	}
}

func TestARedirectGetsNoInheritedPermission(t *testing.T) {
	w, a, b := twoSites(t, egress.Settings{})
	w.name("from.test", "203.0.113.3")
	from := w.web("203.0.113.3", func(rw http.ResponseWriter, r *http.Request) {
		http.Redirect(rw, r, "https:/"+r.URL.Path, http.StatusTemporaryRedirect)
	})
	box := w.box(withCredentials(only("from.test", "a.test"), "KEY@from.test as header:X-Key"))
	box.get("https://from.test/a.test").want(t, http.StatusTemporaryRedirect, "https://a.test")
	a.wantUntouched(t)
	box.http1.CheckRedirect = nil
	box.get("https://from.test/b.test").wantBlocked(t)
	b.wantUntouched(t)
	box.get("https://from.test/a.test").wantOK(t)
	if !from.sawMarker() || a.sawMarker() {
		t.Error("the secret did not stay with its host")
	}
}

func TestMethodAndPathRulesAllowOnlyThoseRequests(t *testing.T) {
	w, a, _ := twoSites(t, egress.Settings{})
	box := w.box(only("GET|HEAD a.test/docs/*", "POST a.test/repos/*/issues"))
	for _, line := range []string{"POST https://a.test/docs/x", "GET https://a.test/private", "GET https://a.test/docs/../private", "POST https://a.test/repos/x/y/issues"} {
		box.do(line).want(t, http.StatusForbidden, "other methods or paths")
	}
	a.wantUntouched(t)
	box.do("GET https://a.test/docs/a%20b?x=1;y=%zz", "X-Http-Method-Override", "DELETE", "X_original_url", "/private").wantOK(t)
	if header := a.last().Header; header["X-Http-Method-Override"] != nil || header["X_original_url"] != nil {
		t.Errorf("overrides were passed on: %v", header)
	}
	box.do("POST https://a.test/repos/x/issues").wantOK(t)
	equal(t, "requests", a.lines(), "GET a.test/docs/a%20b?x=1;y=%zz", "POST a.test/repos/x/issues")
}

// duplex echoes a request's body as it comes, and ends with a trailer, as gRPC does.
func duplex(rw http.ResponseWriter, r *http.Request) {
	control := http.NewResponseController(rw)
	control.EnableFullDuplex()
	rw.Header().Set("Content-Type", "application/grpc")
	rw.Header().Set("Seen", r.Proto+" "+r.Header.Get("Te"))
	control.Flush()
	for chunk := make([]byte, 1024); ; {
		n, err := r.Body.Read(chunk)
		rw.Write(chunk[:n])
		control.Flush()
		if err != nil {
			rw.Header().Set(http.TrailerPrefix+"Grpc-Status", "0")
			return
		}
	}
}

// stream is both directions of a request under way.
type stream struct {
	net.Conn
	to *io.PipeWriter
	*http.Response
}

func (s stream) Read(p []byte) (int, error)  { return s.Body.Read(p) }
func (s stream) Write(p []byte) (int, error) { return s.to.Write(p) }
func (s stream) Close() error                { return s.to.Close() }

func (b *box) stream(client *http.Client, url string) stream {
	from, to := io.Pipe()
	r := must(http.NewRequest(http.MethodPost, url, from))
	r.Header.Set("Te", "trailers")
	s := stream{to: to, Response: must(client.Do(r))}
	b.t.Cleanup(func() {
		from.Close()
		s.Body.Close()
	})
	return s
}

func echoSocket(rw http.ResponseWriter, r *http.Request) {
	if socket, err := websocket.Accept(rw, r, &websocket.AcceptOptions{CompressionMode: websocket.CompressionContextTakeover}); err == nil {
		conn := websocket.NetConn(r.Context(), socket, websocket.MessageText)
		defer socket.CloseNow()
		if r.URL.Path == "/tell" {
			io.WriteString(conn, strings.Repeat(r.Header.Get("Authorization"), 20))
		}
		io.Copy(conn, conn)
	}
}

func (b *box) socket(url string) net.Conn {
	socket, _, err := websocket.Dial(b.t.Context(), url, &websocket.DialOptions{HTTPClient: b.http1, CompressionMode: websocket.CompressionContextTakeover})
	if err != nil {
		b.t.Fatal(err)
	}
	b.t.Cleanup(func() { socket.CloseNow() })
	return websocket.NetConn(b.t.Context(), socket, websocket.MessageText)
}

func TestStreamsTrailersAndWebSocketsSurviveInspection(t *testing.T) {
	for name, spec := range map[string]netpolicy.Spec{
		"plain":  only("a.test", "b.test"),
		"masked": withCredentials(only("a.test", "b.test"), "KEY@a.test as bearer", "KEY@b.test as bearer"),
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, egress.Settings{})
			w.name("a.test", addrA)
			w.name("b.test", addrB)
			w.web(addrA, duplex)
			w.web(addrB, echoSocket)
			box := w.box(spec)
			for version, client := range map[string]*http.Client{"HTTP/1.1": box.http1, "HTTP/2.0": box.http2} {
				s := box.stream(client, "https://a.test/service/Method")
				if !echoes(s, "one") || !echoes(s, "ends like the secret begins: ma") {
					t.Fatalf("%s: the stream stalled", version)
				}
				s.Close()
				must(io.ReadAll(s))
				if s.Proto != version || s.Header.Get("Seen") != version+" trailers" || s.Trailer.Get("Grpc-Status") != "0" {
					t.Errorf("%s: got %s, %v, %v", version, s.Proto, s.Header, s.Trailer)
				}
			}
			for _, url := range []string{"ws://b.test/", "wss://b.test/"} {
				if socket := box.socket(url); !echoes(socket, "one") || !echoes(socket, "m") {
					t.Errorf("%s stalled", url)
				}
			}
		})
	}
}

func TestACutReplyIsNotPassedOffAsWhole(t *testing.T) {
	w := newWorld(t, egress.Settings{})
	w.name("a.test", addrA)
	w.web(addrA, func(rw http.ResponseWriter, _ *http.Request) {
		io.WriteString(rw, "half")
		http.NewResponseController(rw).Flush()
		panic(http.ErrAbortHandler)
	})
	box := w.box(only("a.test"))
	for _, client := range []*http.Client{box.http1, box.http2} {
		if r := read(client.Get("https://a.test/")); r.err == nil {
			t.Errorf("got %v", r)
		}
	}
}

func TestADenialExplainsItself(t *testing.T) {
	w, _, b := twoSites(t, egress.Settings{})
	box := w.box(only("a.test"))
	const fix = "add b.test to the sandbox's allowOut"
	box.get("http://b.test/").want(t, http.StatusForbidden, "b.test is blocked", fix)
	box.get("http://b.test:8080/").want(t, http.StatusForbidden, "add b.test:8080 to")

	conn := box.connectTLS("b.test:443", "")
	unverified := tls.Client(conn.NetConn(), &tls.Config{ServerName: "b.test", InsecureSkipVerify: true})
	exchange(unverified, bufio.NewReader(unverified), "GET / HTTP/1.1\r\nHost: b.test\r\n\r\n").want(t, http.StatusForbidden, fix)
	if subject := unverified.ConnectionState().PeerCertificates[0].Subject.CommonName; !strings.Contains(subject, fix) {
		t.Errorf("the notice reads %q", subject)
	}
	box.reaches("b.test:22")
	b.wantUntouched(t)
	equal(t, "log", w.logged(audit.Network, "deny", "reason", "allow"), "unlisted b.test", "unlisted b.test:8080", "unlisted b.test", "unlisted b.test:22")
	equal(t, "report", box.report().Denied,
		egress.Denial{Entry: "b.test", Reason: netpolicy.Unlisted, Allowable: true, Count: 2},
		egress.Denial{Entry: "b.test:8080", Reason: netpolicy.Unlisted, Allowable: true, Count: 1},
		egress.Denial{Entry: "b.test:22", Reason: netpolicy.Unlisted, Allowable: true, Count: 1})
}

func TestGuestTextCannotForgeLogsOrPrompts(t *testing.T) {
	w, _, _ := twoSites(t, egress.Settings{ApprovalTimeout: time.Millisecond})
	box := w.box(inMode(netpolicy.Ask, "a.test"))
	for _, host := range []string{"a.test", "b.test"} {
		conn := box.connect("tcp", host+":80")
		exchange(conn, bufio.NewReader(conn), "GET /\u202e%0d%0a\u009b"+strings.Repeat("x", 5000)+" HTTP/1.1\r\nHost: "+host+"\r\n\r\n")
	}
	if n := len(w.logged(audit.Network, "allow")) + len(w.logged(audit.Network, "deny")) + len(w.logged(audit.Approval, "request")); n != 3 {
		t.Errorf("%d records of three events", n)
	}
	for _, e := range w.events.all() {
		for name, value := range e.Fields {
			if len(value) > 600 || strings.ContainsFunc(value, func(r rune) bool { return r < ' ' || r > '~' }) {
				t.Errorf("%s holds %q", name, value)
			}
		}
	}
}

func TestAnOverrideHeaderCannotWidenTheOperatorsMethods(t *testing.T) {
	w, a, _ := twoSites(t, egress.Settings{Allow: []string{"GET a.test/*", "b.test"}})
	for _, spec := range []netpolicy.Spec{{}, only("a.test")} {
		w.box(spec).get("https://a.test/", "X-Http-Method-Override", "DELETE").wantOK(t)
		equal(t, "overrides", a.last().Header["X-Http-Method-Override"])
	}
	// Where every method is allowed, the header is the client's own affair.
	w.name("b.test", addrA)
	w.box(netpolicy.Spec{}).get("https://b.test/", "X-Http-Method-Override", "PATCH").wantOK(t)
	equal(t, "overrides", a.last().Header["X-Http-Method-Override"], "PATCH")
}

// FuzzRequests sends any bytes after a request that has had its connection inspected.
func FuzzRequests(f *testing.F) {
	for _, seed := range []string{
		"GET /open/a?b HTTP/1.1\r\nHost: a.test\r\n\r\nGET /closed HTTP/1.1\r\nHost: a.test\r\n\r\n",
		"GET http://b.test/open/../closed HTTP/1.0\r\nHost: A.test.:80\r\n\r\n",
		"GET /open/%2e%2e/ HTTP/1.1\r\nHost: a.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n",
		"GET /open/ HTTP/1.1\r\nHost: a.test\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\nA: b\r\n\r\n",
	} {
		f.Add(seed)
	}
	w := newWorld(f, egress.Settings{})
	w.name("a.test", addrA)
	var strays journal[string]
	w.web(addrA, func(_ http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodGet || strings.TrimSuffix(r.Host, ":80") != "a.test" || !strings.HasPrefix(path.Clean(r.URL.Path)+"/", "/open/") {
			strays.add(r.Method + " " + r.Host + r.RequestURI)
		}
	})
	box := w.box(only("GET a.test/open/*"))
	gateway := netip.AddrPortFrom(must(box.resolve("a.test")), 80)
	f.Fuzz(func(t *testing.T, sent string) {
		conn := must(box.guest.DialAddr(t.Context(), "tcp", gateway))
		defer conn.Close()
		conn.SetDeadline(time.Now().Add(patience))
		replies := bufio.NewReader(conn)
		exchange(conn, replies, "GET /open/ HTTP/1.1\r\nHost: a.test\r\n\r\n").wantOK(t)
		// Closing at once would withdraw the requests before they were sent on.
		conn.SetDeadline(time.Now().Add(10 * time.Millisecond))
		io.WriteString(conn, sent)
		io.Copy(io.Discard, replies)
		equal(t, "requests outside the entry", strays.all())
	})
}
