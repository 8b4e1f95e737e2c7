//nolint:errcheck // tests assert on what arrives, and many writes here are meant to fail
package egress_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/hutchbox/hutch/internal/audit"
	"github.com/hutchbox/hutch/internal/egress"
	"github.com/hutchbox/hutch/internal/egress/ca"
	"github.com/hutchbox/hutch/internal/fault"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// These addresses are labels. The world's dialer maps them to the test's own
// listeners on loopback, and sends nothing anywhere else.
const (
	// internet is excepted from the ban, and stands for public addresses.
	internet = "203.0.113.0/24"
	addrA    = "203.0.113.1"
	addrB    = "203.0.113.2"
	// addrInternal is not excepted, and stands for the host's network.
	addrInternal = "198.51.100.1"

	project  = "project"
	marker   = "marker-s3cret/VALUE+0123456789"
	patience = 30 * time.Second
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// journal is a list that many goroutines add to.
type journal[T any] struct {
	mu    sync.Mutex
	items []T
}

func (j *journal[T]) add(item T) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.items = append(j.items, item)
}

func (j *journal[T]) all() []T {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.items)
}

func eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for start := time.Now(); !done(); time.Sleep(2 * time.Millisecond) {
		if time.Since(start) > patience {
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}

func equal[T comparable](t testing.TB, what string, got []T, want ...T) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

// world is a gateway and all that lies beyond it.
type world struct {
	t       testing.TB
	config  egress.Config
	gateway *egress.Gateway
	// public signs the mocks' certificates.
	public *ca.Authority

	names, listeners, secrets, records sync.Map
	lookups, dials                     journal[string]
	events                             journal[audit.Event]
	skipped                            atomic.Int64
}

func newWorld(t testing.TB, settings egress.Settings) *world {
	w := &world{t: t, public: must(ca.Open(t.TempDir()))}
	settings.AllowPrivate = append(settings.AllowPrivate, internet)
	w.secrets.Store("key", marker)
	w.config = egress.Config{
		Settings: settings, Keys: t.TempDir(), Audit: w, Secrets: w, Store: w, Resolver: w, Dial: w.dial, Roots: pool(w.public.PEM()),
		Now: func() time.Time { return time.Now().Add(time.Duration(w.skipped.Load())) },
	}
	w.restart()
	return w
}

func pool(pem []byte) *x509.CertPool {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(pem)
	return roots
}

// restart replaces the gateway with one that has the same keys and store.
func (w *world) restart() { w.gateway = must(egress.New(w.config)) }

func (w *world) Record(_ context.Context, e audit.Event) { w.events.add(e) }

func (w *world) Reveal(_ context.Context, owner, name string) (string, error) {
	if value, found := w.secrets.Load(name); found && owner == project {
		return value.(string), nil
	}
	return "", fault.New(fault.NotFound, "no such secret")
}

func (w *world) LoadEgress(_ context.Context, id string) ([]byte, error) {
	record, _ := w.records.Load(id)
	data, _ := record.([]byte)
	return data, nil
}

func (w *world) SaveEgress(_ context.Context, id string, data []byte) error {
	w.records.Store(id, data)
	return nil
}

func (*world) PruneEgress(context.Context, time.Time) error { return nil }

func (w *world) LookupNetIP(_ context.Context, _, host string) ([]netip.Addr, error) {
	host = strings.TrimSuffix(host, ".")
	w.lookups.add(host)
	if addrs, found := w.names.Load(host); found {
		return addrs.([]netip.Addr), nil
	}
	return nil, &net.DNSError{Err: "no such host", Name: host, IsNotFound: true}
}

func (w *world) name(name string, addrs ...string) {
	var parsed []netip.Addr
	for _, addr := range addrs {
		parsed = append(parsed, netip.MustParseAddr(addr))
	}
	w.names.Store(name, parsed)
}

func (w *world) dial(ctx context.Context, network string, addr netip.AddrPort) (net.Conn, error) {
	key := network + " " + addr.String()
	w.dials.add(key)
	local, found := w.listeners.Load(key)
	if !found {
		return nil, syscall.ECONNREFUSED
	}
	return new(net.Dialer).DialContext(ctx, network, local.(string))
}

// logged returns, for each event of a kind and action, the named fields.
func (w *world) logged(kind audit.Kind, action string, fields ...string) (lines []string) {
	for _, e := range w.events.all() {
		if e.Kind == kind && e.Action == action {
			var values []string
			for _, field := range fields {
				values = append(values, e.Fields[field])
			}
			lines = append(lines, strings.TrimSpace(strings.Join(values, " ")))
		}
	}
	return lines
}

func asJSON(value any) string { return string(must(json.Marshal(value))) }

// mock is a server that records what reaches it.
type mock struct {
	accepted, open atomic.Int32
	requests       journal[*http.Request]
	bytes          journal[string]
}

// lines returns "METHOD host/path" for each request.
func (m *mock) lines() (lines []string) {
	for _, r := range m.requests.all() {
		lines = append(lines, r.Method+" "+r.Host+r.RequestURI)
	}
	return lines
}

func (m *mock) received() string { return strings.Join(m.bytes.all(), "") }

func (m *mock) last() *http.Request {
	requests := m.requests.all()
	return requests[len(requests)-1]
}

// sawMarker reports whether the secret was in any request's line or header.
func (m *mock) sawMarker() bool {
	return slices.ContainsFunc(m.requests.all(), func(r *http.Request) bool {
		return strings.Contains(fmt.Sprint(r.RequestURI, r.Header), marker)
	})
}

func (m *mock) wantUntouched(t testing.TB) {
	t.Helper()
	if n := m.accepted.Load(); n != 0 || m.received() != "" {
		t.Errorf("a forbidden mock got %d connections, requests %v and bytes %q", n, m.lines(), m.received())
	}
}

func (w *world) listen(addr string, port int) net.Listener {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	w.listeners.Store("tcp "+net.JoinHostPort(addr, fmt.Sprint(port)), listener.Addr().String())
	w.t.Cleanup(func() { listener.Close() })
	return listener
}

func certifiedBy(authority *ca.Authority) *tls.Config {
	return &tls.Config{GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
		return authority.Issue(hello.ServerName, time.Now())
	}}
}

// web serves any name at addr: HTTP on 80 and 8080, and HTTPS on 443 and 8443.
// With no handler it answers "ok".
func (w *world) web(addr string, handler http.HandlerFunc) *mock {
	return w.webCertifiedBy(w.public, addr, handler)
}

func (w *world) webCertifiedBy(authority *ca.Authority, addr string, handler http.HandlerFunc) *mock {
	m := new(mock)
	for port, secure := range map[int]bool{80: false, 8080: false, 443: true, 8443: true} {
		server := &http.Server{
			ErrorLog: log.New(io.Discard, "", 0),
			Handler: http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
				m.requests.add(r.Clone(context.Background()))
				if handler == nil {
					body, _ := io.ReadAll(r.Body)
					m.bytes.add(string(body))
					io.WriteString(rw, "ok")
				} else {
					handler(rw, r)
				}
			}),
			ConnState: func(_ net.Conn, state http.ConnState) {
				switch state {
				case http.StateNew:
					m.accepted.Add(1)
					m.open.Add(1)
				case http.StateClosed, http.StateHijacked:
					m.open.Add(-1)
				}
			},
		}
		if listener := w.listen(addr, port); secure {
			server.TLSConfig = certifiedBy(authority)
			go server.ServeTLS(listener, "", "")
		} else {
			go server.Serve(listener)
		}
		w.t.Cleanup(func() { server.Close() })
	}
	return m
}

// tcp serves each connection to addr and port with serve.
func (w *world) tcp(addr string, port int, serve func(*mock, net.Conn)) *mock {
	m, listener := new(mock), w.listen(addr, port)
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			m.accepted.Add(1)
			m.open.Add(1)
			go func() {
				defer m.open.Add(-1)
				defer conn.Close()
				serve(m, conn)
			}()
		}
	}()
	return m
}

func (m *mock) Write(p []byte) (int, error) {
	m.bytes.add(string(p))
	return len(p), nil
}

func echo(m *mock, conn net.Conn) { io.Copy(io.MultiWriter(m, conn), conn) }

// udp answers each datagram to addr and port with what answer makes of it.
func (w *world) udp(addr string, port int, answer func([]byte) []byte) *mock {
	m, conn := new(mock), must(net.ListenPacket("udp", "127.0.0.1:0"))
	w.listeners.Store("udp "+net.JoinHostPort(addr, fmt.Sprint(port)), conn.LocalAddr().String())
	w.t.Cleanup(func() { conn.Close() })
	go func() {
		for datagram := make([]byte, 2048); ; {
			n, from, err := conn.ReadFrom(datagram)
			if err != nil {
				return
			}
			m.Write(datagram[:n])
			conn.WriteTo(answer(datagram[:n]), from)
		}
	}()
	return m
}
