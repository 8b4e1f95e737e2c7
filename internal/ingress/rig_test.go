package ingress

import (
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/hutchbox/hutch/internal/audit"
	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/guestclient"
	"github.com/hutchbox/hutch/internal/ids"
	"github.com/hutchbox/hutch/internal/sandbox"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const patience = 30 * time.Second

// rig is the real handler and listener, in front of fake sandboxes whose guests
// are servers on loopback. Its client dials the rig whatever host a URL names.
type rig struct {
	t       *testing.T
	site    *Site
	address string
	client  *http.Client
	// apiCalls counts the requests that reached the control API.
	apiCalls, searches atomic.Int64

	mu     sync.Mutex
	boxes  map[string]*box
	events []audit.Event
}

// box is a fake sandbox. The rig's lock guards its fields.
type box struct {
	sandbox.Sandbox
	rig      *rig
	guest    *guestclient.Client
	done     chan struct{}
	ports    map[uint16]string
	requests []*http.Request
	entries  int
}

func newRig(t *testing.T, settings Settings) *rig {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	if settings.MaxRequests == 0 {
		settings.MaxRequests = defaultMaxRequests
	}
	g := &rig{t: t, address: listener.Addr().String(), boxes: map[string]*box{}}
	g.site, err = NewSite(settings, Place{Listen: g.address, Keys: t.TempDir()})
	check(t, err)
	log := slog.New(slog.DiscardHandler)
	server := NewServer(New(Options{Sandboxes: g, Audit: g, Site: g.site, Log: log,
		Next: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			g.apiCalls.Add(1)
			fmt.Fprint(w, "control API")
		})}), log)
	go func() { _ = server.Serve(g.site.Listener(listener)) }()

	roots := x509.NewCertPool()
	if ca, err := os.ReadFile(g.site.CAFile()); err == nil {
		roots.AppendCertsFromPEM(ca)
	}
	g.client = &http.Client{
		Transport: &http.Transport{
			DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
				return new(net.Dialer).DialContext(ctx, "tcp", g.address)
			},
			TLSClientConfig:       &tls.Config{RootCAs: roots},
			ForceAttemptHTTP2:     true,
			ResponseHeaderTimeout: patience,
		},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	t.Cleanup(func() {
		g.client.CloseIdleConnections()
		_ = server.Close()
	})
	return g
}

func (g *rig) add(config sandbox.Config) *box {
	b := &box{rig: g, ports: map[uint16]string{}, Sandbox: sandbox.Sandbox{
		ID: ids.New("i"), Project: "project", Key: "creator", Config: config,
		AccessToken: ids.Token(32), TrafficToken: ids.Token(32),
	}}
	g.mu.Lock()
	defer g.mu.Unlock()
	b.run()
	g.boxes[b.ID] = b
	g.t.Cleanup(func() { b.become(sandbox.Ended) })
	return b
}

func (b *box) run() {
	b.State, b.done = sandbox.Running, make(chan struct{})
	b.guest = guestclient.New(func(ctx context.Context, port uint16) (net.Conn, error) {
		b.rig.mu.Lock()
		address := b.ports[port]
		b.rig.mu.Unlock()
		if address == "" {
			return nil, syscall.ECONNREFUSED
		}
		return new(net.Dialer).DialContext(ctx, "tcp", address)
	})
}

func (b *box) become(state sandbox.State) {
	b.rig.mu.Lock()
	defer b.rig.mu.Unlock()
	if b.State == sandbox.Running {
		close(b.done)
		b.guest.Close()
	}
	if b.State = state; state == sandbox.Running {
		b.run()
	}
}

// serve runs handler on a port of the guest, and keeps the requests it gets.
func (b *box) serve(port uint16, handler http.HandlerFunc) {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		b.rig.mu.Lock()
		b.requests = append(b.requests, r.Clone(context.Background()))
		b.rig.mu.Unlock()
		handler(w, r)
	}))
	if slices.Contains(b.Ingress.HTTPSPorts, port) {
		server.StartTLS()
	} else {
		server.Start()
	}
	b.rig.mu.Lock()
	defer b.rig.mu.Unlock()
	b.ports[port] = server.Listener.Addr().String()
	b.rig.t.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
}

func (b *box) received() []*http.Request {
	b.rig.mu.Lock()
	defer b.rig.mu.Unlock()
	return slices.Clone(b.requests)
}

func (b *box) last() *http.Request {
	b.rig.t.Helper()
	requests := b.received()
	if len(requests) == 0 {
		b.rig.t.Fatal("the guest got no request")
	}
	return requests[len(requests)-1]
}

// wantUntouched fails if anything entered the sandbox, which would have woken it.
func (b *box) wantUntouched() {
	b.rig.t.Helper()
	b.rig.mu.Lock()
	defer b.rig.mu.Unlock()
	if b.entries != 0 || len(b.requests) != 0 {
		b.rig.t.Fatalf("the sandbox was entered %d times and got %d requests", b.entries, len(b.requests))
	}
}

func (g *rig) Lookup(id string) (sandbox.Sandbox, bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if b := g.boxes[id]; b != nil && b.State != sandbox.Ended {
		return b.Sandbox, true
	}
	return sandbox.Sandbox{}, false
}

func (g *rig) Await(_ context.Context, id string) (sandbox.Sandbox, bool) { return g.Lookup(id) }

func (g *rig) FindByAccessToken(match func(string) bool) (sandbox.Sandbox, bool) {
	g.searches.Add(1)
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, b := range g.boxes {
		if b.State != sandbox.Ended && match(b.AccessToken) {
			return b.Sandbox, true
		}
	}
	return sandbox.Sandbox{}, false
}

func (g *rig) Enter(_ context.Context, id string) (*sandbox.Visit, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	b := g.boxes[id]
	b.entries++
	if b.State == sandbox.Paused && b.Lifetime.WakeOnTraffic {
		b.run()
	}
	if b.State != sandbox.Running {
		return nil, fault.New(fault.NotFound, "no such sandbox")
	}
	return &sandbox.Visit{Guest: b.guest, Done: b.done}, nil
}

func (g *rig) Record(_ context.Context, e audit.Event) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.events = append(g.events, e)
}

// recorded waits for count events, since a transfer's follows its reply.
func (g *rig) recorded(count int) (events []audit.Event) {
	g.t.Helper()
	eventually(g.t, "the audit events", func() bool {
		g.mu.Lock()
		defer g.mu.Unlock()
		events = slices.Clone(g.events)
		return len(events) >= count
	})
	return events
}

// request takes headers as names and values in turn.
func (g *rig) request(method, url string, body io.Reader, headers ...string) *http.Request {
	g.t.Helper()
	if strings.HasPrefix(url, "/") {
		url = "http://" + g.address + url
	}
	r, err := http.NewRequestWithContext(g.t.Context(), method, url, body)
	check(g.t, err)
	for i := 0; i < len(headers); i += 2 {
		r.Header.Set(headers[i], headers[i+1])
	}
	return r
}

// routed is a request as an SDK sends it, with the sandbox's own token.
func (b *box) routed(port uint16, method, path string, body io.Reader, headers ...string) *http.Request {
	return b.rig.request(method, path, body, append([]string{
		headerSandboxID, b.ID, headerSandboxPort, strconv.Itoa(int(port)), headerAccessToken, b.AccessToken}, headers...)...)
}

func (b *box) daemon(method, path string, body io.Reader, headers ...string) *http.Request {
	return b.routed(guestapi.DaemonPort, method, path, body, headers...)
}

func (b *box) command(path, message string) *http.Request {
	return b.daemon("POST", path, strings.NewReader(frame(0, message)), "Content-Type", "application/connect+json")
}

func (b *box) preview(port uint16) string {
	return fmt.Sprintf("http://%d-%s.%s", port, b.ID, b.rig.site.Domain())
}

// sign makes a signed URL's path and query as the SDKs do.
func sign(token, operation, path, user string, expires int64) string {
	text := path + ":" + operation + ":" + user + ":" + token
	query := url.Values{"path": {path}, "username": {user}}
	if expires != 0 {
		text += ":" + strconv.FormatInt(expires, 10)
		query.Set("signature_expiration", strconv.FormatInt(expires, 10))
	}
	sum := sha256.Sum256([]byte(text))
	query.Set("signature", "v1_"+base64.RawStdEncoding.EncodeToString(sum[:]))
	return "/files?" + query.Encode()
}

func frame(flags byte, message string) string {
	return string(binary.BigEndian.AppendUint32([]byte{flags}, uint32(len(message)))) + message
}

// open returns a reply whose body has not been read.
func (g *rig) open(r *http.Request) *http.Response {
	g.t.Helper()
	reply, err := g.client.Do(r)
	check(g.t, err)
	g.t.Cleanup(func() { reply.Body.Close() })
	return reply
}

// want fails unless the reply has this status and its body holds text.
func (g *rig) want(r *http.Request, status int, text string) *http.Response {
	g.t.Helper()
	reply := g.open(r)
	body, err := io.ReadAll(reply.Body)
	if err != nil || reply.StatusCode != status || !strings.Contains(string(body), text) {
		g.t.Fatalf("%s %s %v: got %d %q (%v), want %d with %q", r.Method, r.URL, r.Header, reply.StatusCode, body, err, status, text)
	}
	return reply
}

func hello(w http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
	fmt.Fprint(w, "hello")
}

func flush(w http.ResponseWriter, text string) {
	fmt.Fprint(w, text)
	_ = http.NewResponseController(w).Flush()
}

// endless writes until the reader goes away, adding what it wrote to total.
func endless(total *atomic.Int64) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		chunk := make([]byte, 64<<10)
		for total.Load() < 1<<30 {
			if _, err := w.Write(chunk); err != nil {
				return
			}
			total.Add(int64(len(chunk)))
		}
	}
}

// raw answers with bytes that need not be HTTP.
func raw(text string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
			fmt.Fprint(conn, text)
			conn.Close()
		}
	}
}

func expect(t *testing.T, from io.Reader, text string) {
	t.Helper()
	got := make([]byte, len(text))
	if _, err := io.ReadFull(from, got); err != nil || string(got) != text {
		t.Fatalf("read %q (%v), want %q", got, err, text)
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting for %s", what)
		}
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %#v, want %#v", what, got, want)
	}
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
