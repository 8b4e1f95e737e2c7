package ingress

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"

	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/sandbox"
)

func TestPreviewReachesOnlyItsOwnSandboxAndPort(t *testing.T) {
	g := newRig(t, Settings{})
	a, b := g.add(sandbox.Config{}), g.add(sandbox.Config{})
	a.serve(8080, func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "a's app") })
	b.serve(8080, hello)
	b.serve(guestapi.DaemonPort, hello)
	for _, path := range []string{"/sandboxes", "/health", "/envs", sign(b.AccessToken, "read", "f", "", 0)} {
		g.want(b.daemon("GET", a.preview(8080)+path, nil), 200, "a's app")
	}
	b.wantUntouched()
	equal(t, "calls that reached the API", g.apiCalls.Load(), 0)
	// A's connection, now idle, must not serve B's request for the same port.
	g.want(g.request("GET", b.preview(8080), nil), 200, "hello")
}

func TestPreviewPassesTheURLUnchanged(t *testing.T) {
	g := newRig(t, Settings{})
	b := g.add(sandbox.Config{Ingress: sandbox.Ingress{HTTPSPorts: []uint16{8443}}})
	b.serve(8080, hello)
	b.serve(8443, hello)
	const uri = "/a%2Fb//../c?x=1;y=%zz"
	for _, port := range []uint16{8080, 8443} {
		g.want(g.request("PATCH", b.preview(port)+uri, strings.NewReader("data"), "X-Forwarded-Host", "forged"), 200, "hello")
		equal(t, "URI", b.last().RequestURI, uri)
		equal(t, "TLS", b.last().TLS != nil, port == 8443)
		equal(t, "forwarded host", "http://"+b.last().Header.Get("X-Forwarded-Host"), b.preview(port))
	}
}

func TestGetAndWebSocketSeeTheSameHost(t *testing.T) {
	for _, mask := range []string{"", "app.test:${PORT}"} {
		g := newRig(t, Settings{})
		b := g.add(sandbox.Config{Ingress: sandbox.Ingress{MaskHost: mask}})
		b.serve(8080, func(w http.ResponseWriter, r *http.Request) {
			if r.Header.Get("Upgrade") == "" {
				fmt.Fprintf(w, "<%s>", r.Host)
			} else if socket, err := websocket.Accept(w, r, nil); err == nil {
				defer func() { _ = socket.CloseNow() }()
				kind, text, _ := socket.Read(t.Context())
				_ = socket.Write(t.Context(), kind, append(text, r.Host...))
				_, _, _ = socket.Read(t.Context())
			}
		})
		host := strings.TrimPrefix(b.preview(8080), "http://")
		if mask != "" {
			host = "app.test:8080"
		}
		g.want(g.request("GET", b.preview(8080), nil), 200, "<"+host+">")

		socket, _, err := websocket.Dial(t.Context(), strings.Replace(b.preview(8080), "http", "wss", 1), &websocket.DialOptions{HTTPClient: g.client})
		check(t, err)
		check(t, socket.Write(t.Context(), websocket.MessageText, []byte("host=")))
		_, text, err := socket.Read(t.Context())
		check(t, err)
		equal(t, "over the WebSocket", string(text), "host="+host)

		b.become(sandbox.Paused)
		if _, _, err := socket.Read(t.Context()); err == nil {
			t.Error("the WebSocket outlived its sandbox")
		}
		_ = socket.CloseNow()
	}
}

func TestGuestPagesNeverShareAnOriginWithTheAPI(t *testing.T) {
	g := newRig(t, Settings{})
	b := g.add(sandbox.Config{})
	hostile := map[string]string{
		"Set-Cookie": "a=1", "Location": "//page.test/", "Refresh": "0", "Service-Worker-Allowed": "/", "Clear-Site-Data": `"*"`,
		"Strict-Transport-Security": "max-age=9", "Access-Control-Allow-Credentials": "true", "X-Accel-Redirect": "/", "Link": "</>",
		"Content-Disposition": "inline", "Cache-Control": "max-age=9", "Content-Security-Policy": "default-src *",
	}
	for _, port := range []uint16{guestapi.DaemonPort, guestapi.InterpreterPort, 8080} {
		b.serve(port, func(w http.ResponseWriter, _ *http.Request) {
			for name, value := range hostile {
				w.Header().Set(name, value)
			}
			fmt.Fprint(w, "<html><script>steal()</script>")
		})
	}
	for _, r := range []*http.Request{
		g.request("GET", sign(b.AccessToken, "read", "/tmp/page.html", "", 0), nil),
		g.request("POST", sign(b.AccessToken, "write", "f", "", 0), nil),
		b.daemon("GET", "/envs", nil),
		b.routed(guestapi.InterpreterPort, "GET", "/contexts", nil),
		b.routed(8080, "GET", "/", nil),
	} {
		header := g.want(r, 200, "steal").Header
		for name, value := range hostile {
			if header.Get(name) == value {
				t.Errorf("%s: the guest's %s got through", r.URL, name)
			}
		}
		equal(t, "attachment", strings.HasPrefix(header.Get("Content-Disposition"), "attachment"), true)
		equal(t, "nosniff", header.Get("X-Content-Type-Options"), "nosniff")
		equal(t, "sandboxed", strings.HasPrefix(header.Get("Content-Security-Policy"), "sandbox;"), true)
	}
	reply := g.want(b.daemon("GET", "/files?path=/tmp/a%22%0D%0Ab.html", nil), 200, "")
	equal(t, "file name", reply.Header.Get("Content-Disposition"), `attachment; filename*=utf-8''a%22%0D%0Ab.html`)
}

func TestPreviewCannotSetCookiesForOtherHosts(t *testing.T) {
	g := newRig(t, Settings{Domain: "sandboxes.test", MaxRequests: 9})
	b := g.add(sandbox.Config{Ingress: sandbox.Ingress{MaskHost: "app.test"}})
	b.serve(8080, func(w http.ResponseWriter, r *http.Request) {
		w.Header()["Set-Cookie"] = []string{
			"plain=1; Path=/", "parent=1; Domain=sandboxes.test", "dotted=1; dOmAiN = .Sandboxes.test ", "api=1;Domain=api.sandboxes.test",
			"own=1; Domain=" + hostName(r.Header.Get("X-Forwarded-Host")) + "; Secure", "masked=1; Domain=app.test",
			"twice=1; Domain=app.test; Domain=sandboxes.test",
		}
		w.Header().Set("Clear-Site-Data", `"cookies"`)
		w.Header().Set("X-Accel-Redirect", "/internal")
		w.Header().Set("X-App", "kept")
	})
	header := g.want(g.request("GET", b.preview(8080), nil), 200, "").Header
	equal(t, "cookies", strings.Join(header["Set-Cookie"], "|"), "plain=1; Path=/|own=1; Secure|masked=1")
	equal(t, "headers that reach further", header.Get("Clear-Site-Data")+header.Get("X-Accel-Redirect"), "")
	equal(t, "the app's header", header.Get("X-App"), "kept")
}

func TestEarlyHintsAreNotRelayed(t *testing.T) {
	g := newRig(t, Settings{})
	b := g.add(sandbox.Config{})
	b.serve(8080, raw("HTTP/1.1 103 Early Hints\r\nSet-Cookie: a=1; Domain=localhost\r\n\r\nHTTP/1.1 204 No Content\r\n\r\n"))
	conn, err := net.Dial("tcp", g.address)
	check(t, err)
	defer conn.Close()
	r := g.request("GET", b.preview(8080), nil)
	check(t, r.Write(conn))
	reply, err := http.ReadResponse(bufio.NewReader(conn), r)
	check(t, err)
	equal(t, "first status", reply.StatusCode, 204)
}

func TestPreviewStreamsBothWaysAtOnce(t *testing.T) {
	g := newRig(t, Settings{})
	b := g.add(sandbox.Config{})
	b.serve(8080, func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).EnableFullDuplex()
		for lines := bufio.NewScanner(r.Body); lines.Scan(); {
			flush(w, lines.Text())
		}
	})
	for _, scheme := range []string{"http", "https"} {
		body, input := io.Pipe()
		go fmt.Fprintln(input, "one")
		reply := g.open(g.request("POST", strings.Replace(b.preview(8080), "http", scheme, 1), body))
		expect(t, reply.Body, "one")
		fmt.Fprintln(input, "two")
		expect(t, reply.Body, "two")
		input.Close()
		_, err := io.ReadAll(reply.Body)
		check(t, err)
	}
}

func TestClosedPortIsTriedAgainAndThenNamed(t *testing.T) {
	g := newRig(t, Settings{})
	b := g.add(sandbox.Config{})
	g.want(g.request("GET", b.preview(8080), nil), 502,
		`{"sandboxId":"`+b.ID+`","message":"The sandbox is running but port is not open","port":8080,"code":502}`)
	reply := g.want(g.request("GET", "http://80-gone.localhost/", nil, "Accept", "text/html,*/*"), 502, "<title>The sandbox was not found")
	equal(t, "type", reply.Header.Get("Content-Type"), "text/html; charset=utf-8")

	defer time.AfterFunc(portWait/20, func() { b.serve(8080, hello) }).Stop()
	g.want(g.request("GET", b.preview(8080), nil), 200, "hello")
}

func TestCheckRefusesWhatPreviewsCannotHonour(t *testing.T) {
	for _, mask := range []string{"", "localhost:${PORT}", "${PORT}.app.test", "[::1]:80"} {
		check(t, Check(sandbox.Ingress{MaskHost: mask, HTTPSPorts: []uint16{443}}))
	}
	for _, in := range []sandbox.Ingress{
		{MaskHost: "a\r\nX: y"}, {MaskHost: "http://a"}, {MaskHost: "a:${port}"}, {MaskHost: "a:b"}, {MaskHost: "a\n"},
		{HTTPSPorts: []uint16{0}}, {HTTPSPorts: []uint16{guestapi.DaemonPort}}, {HTTPSPorts: []uint16{guestapi.ControlPort}},
	} {
		equal(t, fmt.Sprintf("%+v", in), fault.KindOf(Check(in)), fault.Invalid)
	}
}

func FuzzCookieKeepsNoDomain(f *testing.F) {
	f.Add("a=1; Domain=own.test; Path=/")
	f.Add("a=1;\tdomain\t=parent.test")
	f.Fuzz(func(t *testing.T, cookie string) {
		kept, _ := hostOnlyCookie(cookie, []string{"own.test"})
		if parsed, err := http.ParseSetCookie(kept); err == nil && parsed.Domain != "" {
			t.Fatalf("%q became %q", cookie, kept)
		}
	})
}
