package test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	"github.com/coder/websocket"

	"github.com/hutchbox/hutch/test/harness"
)

// hostEcho answers GET and WebSocket with the Host that it saw. It listens only
// on the guest's loopback, and returns once it does.
const hostEcho = `
import base64, hashlib, http.server, os

class Echo(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        host, key = self.headers["Host"].encode(), self.headers["Sec-WebSocket-Key"]
        if key:
            digest = hashlib.sha1((key + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11").encode()).digest()
            self.send_response(101)
            self.send_header("Connection", "Upgrade")
            self.send_header("Upgrade", "websocket")
            self.send_header("Sec-WebSocket-Accept", base64.b64encode(digest).decode())
            host = bytes([0x81, len(host)]) + host
        else:
            self.send_response(200)
            self.send_header("Content-Length", len(host))
        self.end_headers()
        self.wfile.write(host)

server = http.server.ThreadingHTTPServer(("127.0.0.1", 8080), Echo)
if os.fork() == 0:
    server.serve_forever()
`

func startHostEcho(t *testing.T, box *harness.Sandbox) (previewHost string) {
	box.WriteFile(t, "echo.py", hostEcho)
	box.Run(t, "python3 echo.py >/dev/null 2>&1").OK(t)
	_, port, _ := net.SplitHostPort(box.Server.Listen)
	return fmt.Sprintf("8080-%s.localhost:%s", box.ID, port)
}

// previewClient reaches the server whatever host a URL names, as a browser does
// for names under localhost.
func previewClient(t *testing.T, s *harness.Server) *http.Client {
	client := &http.Client{Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "tcp", s.Listen)
		},
	}}
	t.Cleanup(client.CloseIdleConnections)
	return client
}

func getPreview(t *testing.T, s *harness.Server, host, trafficToken string) harness.Reply {
	t.Helper()
	request, _ := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+host, nil)
	request.Header.Set("E2B-Traffic-Access-Token", trafficToken)
	reply, err := previewClient(t, s).Do(request)
	if err != nil {
		t.Fatal(err)
	}
	defer reply.Body.Close()
	body, err := io.ReadAll(reply.Body)
	if err != nil {
		t.Fatal(err)
	}
	return harness.Reply{Status: reply.StatusCode, Header: reply.Header, Body: body}
}

func TestPreviewShowsTheSameHostToGetAndWebSocket(t *testing.T) {
	s := harness.Shared(t)
	for _, network := range []harness.Object{{}, {"maskRequestHost": "app.test:${PORT}"}} {
		host := startHostEcho(t, s.Create(t, harness.Object{"network": network}))
		want := host
		if len(network) > 0 {
			want = "app.test:8080"
		}
		getPreview(t, s, host, "").Want(t, http.StatusOK, want)

		socket, _, err := websocket.Dial(t.Context(), "ws://"+host, &websocket.DialOptions{HTTPClient: previewClient(t, s)})
		if err != nil {
			t.Fatal(err)
		}
		_, got, err := socket.Read(t.Context())
		_ = socket.CloseNow()
		if err != nil || string(got) != want {
			t.Errorf("the WebSocket saw Host %q (%v), want %q", got, err, want)
		}
	}
}

func TestOnlyItsOwnTokenWakesAPrivatePreview(t *testing.T) {
	s := harness.Shared(t)
	other := s.Create(t, nil)
	box := s.Create(t, harness.Object{
		"network": harness.Object{"allowPublicTraffic": false}, "autoPause": true, "autoResume": harness.Object{"enabled": true},
	})
	host := startHostEcho(t, box)
	getPreview(t, s, host, box.TrafficToken).Want(t, http.StatusOK, host)
	box.Pause(t)

	for _, token := range []string{"", other.TrafficToken} {
		getPreview(t, s, host, token).Want(t, http.StatusForbidden, "private")
	}
	box.Call(t, http.MethodGet, "/envs", nil, "X-Access-Token", other.AccessToken).Want(t, http.StatusForbidden)
	s.Call(t, http.MethodGet, box.Path(), nil).Want(t, http.StatusOK, `"state":"paused"`)

	getPreview(t, s, host, box.TrafficToken).Want(t, http.StatusOK, host)
	getPreview(t, s, strings.Replace(host, "8080", "8081", 1), box.TrafficToken).Want(t, http.StatusBadGateway, "port is not open")
}

func TestForeignHostOrOriginHasNoEffect(t *testing.T) {
	s := harness.Shared(t)
	box := s.Create(t, nil)
	s.Call(t, http.MethodDelete, box.Path(), nil, "Origin", "http://page.test").Want(t, http.StatusForbidden)
	s.Call(t, http.MethodDelete, box.Path(), nil, "X-API-Key", "").Want(t, http.StatusUnauthorized)
	getPreview(t, s, "rebound.test", "").Want(t, http.StatusForbidden, "--allow-host")
	s.Call(t, http.MethodGet, box.Path(), nil).Want(t, http.StatusOK, `"state":"running"`)
}

func TestCommandsAndTransfersAreAuditedWithoutSecrets(t *testing.T) {
	s := harness.Shared(t)
	box := s.Create(t, harness.Object{"envVars": harness.Object{"MARKER": "marker-value"}})
	box.WriteFile(t, "/tmp/audited", "marker-contents")
	box.Run(t, "echo audited marker-value").OK(t)
	box.ReadFile(t, "/tmp/audited")
	harness.Eventually(t, func() error {
		log := string(s.Call(t, http.MethodGet, "/hutch/v1/audit?sandboxID="+box.ID, nil).Want(t, http.StatusOK).Body)
		if strings.Contains(log, "marker-") || strings.Contains(log, box.AccessToken) {
			t.Fatalf("the audit log holds a secret: %s", log)
		}
		for _, text := range []string{"echo audited ***", `"upload"`, `"download"`, "/tmp/audited"} {
			if !strings.Contains(log, text) {
				return fmt.Errorf("no %s in %s", text, log)
			}
		}
		return nil
	})
}

func TestSDKWorksWithOnlyADomain(t *testing.T) {
	s := harness.Start(t, harness.Options{Flags: []string{"--domain", "hutch.test"}})
	s.NodeTest(t, "test/sdk/domain.test.mjs", "NODE_EXTRA_CA_CERTS="+filepath.Join(s.Data, "keys", "site-ca-hutch.test.crt"))
}

func TestPreviewCarriesALargeReplyFromGuestLoopbackWhole(t *testing.T) {
	s := harness.Shared(t)
	box, sent := s.Create(t, nil), cliNoise(4<<20)
	box.WriteFile(t, "index.html", sent)
	box.Run(t, "python3 -m http.server --bind 127.0.0.1 8080 >/dev/null 2>&1 &").OK(t)
	_, port, _ := net.SplitHostPort(s.Listen)
	var got harness.Reply
	harness.Eventually(t, func() error {
		if got = getPreview(t, s, fmt.Sprintf("8080-%s.localhost:%s", box.ID, port), ""); got.Status != http.StatusOK {
			return fmt.Errorf("no server yet: %v", got)
		}
		return nil
	})
	if string(got.Body) != sent {
		t.Errorf("%d bytes came, and differ from the %d sent", len(got.Body), len(sent))
	}
}
