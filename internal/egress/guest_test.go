//nolint:errcheck // tests assert on what arrives, and many writes here are meant to fail
package egress_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/hutchbox/hutch/internal/egress"
	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/ids"
	"github.com/hutchbox/hutch/internal/link"
	"github.com/hutchbox/hutch/internal/link/linktest"
	"github.com/hutchbox/hutch/internal/netpolicy"
	"github.com/hutchbox/hutch/internal/sandbox"
)

func only(entries ...string) netpolicy.Spec {
	return netpolicy.Spec{AllowOut: entries, DenyOut: []string{netpolicy.AllTraffic}}
}

func inMode(mode netpolicy.Mode, entries ...string) netpolicy.Spec {
	return netpolicy.Spec{AllowOut: entries, Options: netpolicy.Options{Mode: mode}}
}

func withCredentials(spec netpolicy.Spec, credentials ...string) netpolicy.Spec {
	for _, text := range credentials {
		spec.Credentials = append(spec.Credentials, must(netpolicy.ParseCredential(text)))
	}
	return spec
}

// box is a stand-in guest behind a world's gateway. It knows of no proxy.
type box struct {
	*world
	id      string
	spec    netpolicy.Spec
	guest   *linktest.Guest
	link    *link.Link
	session sandbox.Egress
	// hosts is the guest's hosts file.
	hosts map[string]string
	// http1 and http2 trust the gateway and the mocks, and follow no redirect.
	http1, http2 *http.Client
}

func (w *world) box(spec netpolicy.Spec) *box { return w.boxWithID(ids.New("sbx"), spec) }

func (w *world) boxWithID(id string, spec netpolicy.Spec) *box {
	w.t.Helper()
	if err := w.gateway.Check(w.t.Context(), project, spec); err != nil {
		w.t.Fatal(err)
	}
	b := &box{world: w, id: id, spec: spec, guest: linktest.NewGuest(w.t), hosts: map[string]string{}}
	b.link = must(link.New(b.guest.Wire(w.t)))
	b.session = must(w.gateway.Open(w.t.Context(), project, id, spec))
	b.link.SetHandler(b.session)
	b.http1, b.http2 = b.client(false), b.client(true)
	w.t.Cleanup(b.stop)
	return b
}

func (b *box) stop() {
	if err := b.session.Close(); err != nil {
		b.t.Error(err)
	}
	b.link.Close()
}

// resume ends this run and returns the next, in a new guest.
func (b *box) resume() *box {
	b.stop()
	return b.boxWithID(b.id, b.spec)
}

func (b *box) update(spec netpolicy.Spec) {
	b.t.Helper()
	if err := b.session.Update(b.t.Context(), spec); err != nil {
		b.t.Fatal(err)
	}
	b.spec = spec
}

func (b *box) report() egress.Report {
	return must(b.gateway.Report(b.t.Context(), project, b.id, b.spec))
}

func (b *box) placeholder(variable string) string { return b.gateway.Env(b.id, b.spec)[variable] }

func (b *box) trust() *tls.Config {
	return &tls.Config{RootCAs: pool(append(b.gateway.CA(), b.public.PEM()...))}
}

func (b *box) client(http2 bool) *http.Client {
	transport := &http.Transport{DialContext: b.dialContext, TLSClientConfig: b.trust(), ForceAttemptHTTP2: http2, DisableCompression: true}
	b.t.Cleanup(transport.CloseIdleConnections)
	return &http.Client{Transport: transport, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
}

func (b *box) ask(network, server string, query *dns.Msg) (*dns.Msg, error) {
	conn, err := b.guest.DialAddr(b.t.Context(), network, netip.AddrPortFrom(netip.MustParseAddr(server), 53))
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	reply, _, err := (&dns.Client{Timeout: patience}).ExchangeWithConn(query, &dns.Conn{Conn: conn})
	return reply, err
}

func question(name string, kind uint16) *dns.Msg {
	return new(dns.Msg).SetQuestion(dns.Fqdn(name), kind)
}

func (b *box) resolve(host string) (netip.Addr, error) {
	if mapped, found := b.hosts[host]; found {
		host = mapped
	}
	if addr, err := netip.ParseAddr(host); err == nil {
		return addr, nil
	}
	reply, err := b.ask("udp", guestapi.GatewayAddr.String(), question(host, dns.TypeA))
	if err != nil || len(reply.Answer) == 0 {
		return netip.Addr{}, fmt.Errorf("cannot resolve %s: %v %w", host, reply, err)
	}
	return netip.ParseAddr(reply.Answer[0].(*dns.A).A.String())
}

func (b *box) dialContext(ctx context.Context, network, address string) (net.Conn, error) {
	host, port, _ := net.SplitHostPort(address)
	addr, err := b.resolve(host)
	if err != nil {
		return nil, err
	}
	return b.guest.DialAddr(ctx, network, netip.MustParseAddrPort(addr.String()+":"+port))
}

func (b *box) connect(network, address string) net.Conn {
	b.t.Helper()
	conn, err := b.dialContext(b.t.Context(), network, address)
	if err != nil {
		b.t.Fatal(err)
	}
	conn.SetDeadline(time.Now().Add(patience))
	b.t.Cleanup(func() { conn.Close() })
	return conn
}

// connectTLS opens TLS to address under another name, if that is given.
func (b *box) connectTLS(address, name string, protocols ...string) *tls.Conn {
	config := b.trust()
	config.ServerName, config.NextProtos, config.InsecureSkipVerify = name, protocols, name == ""
	return tls.Client(b.connect("tcp", address), config)
}

// echoes reports whether text comes back.
func echoes(conn net.Conn, text string) bool {
	got := make([]byte, len(text))
	io.WriteString(conn, text)
	_, err := io.ReadFull(conn, got)
	return err == nil && string(got) == text
}

// reaches reports whether an echo server answers at address.
func (b *box) reaches(address string) bool {
	conn, err := b.dialContext(b.t.Context(), "tcp", address)
	if err != nil {
		return false
	}
	defer conn.Close()
	conn.SetDeadline(time.Now().Add(patience))
	return echoes(conn, "\x00hello")
}

// reply is a whole response, or the error that came instead.
type reply struct {
	*http.Response
	body string
	err  error
}

func (r reply) String() string {
	if r.Response == nil {
		return fmt.Sprint(r.err)
	}
	return fmt.Sprint(r.StatusCode, r.Header, r.body, r.Trailer, r.err)
}

func read(response *http.Response, err error) reply {
	if err != nil {
		return reply{err: err}
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return reply{response, string(body), err}
}

// request makes a request from "METHOD URL" and pairs of header names and values.
func request(line, body string, header ...string) *http.Request {
	method, url, _ := strings.Cut(line, " ")
	r := must(http.NewRequest(method, url, strings.NewReader(body)))
	for i := 0; i < len(header); i += 2 {
		if header[i] == "Host" {
			r.Host = header[i+1]
		} else {
			r.Header[header[i]] = append(r.Header[header[i]], header[i+1])
		}
	}
	return r
}

func (b *box) get(url string, header ...string) reply {
	return read(b.http1.Do(request("GET "+url, "", header...)))
}

func (b *box) do(line string, header ...string) reply {
	return read(b.http1.Do(request(line, "", header...)))
}

func (r reply) want(t testing.TB, status int, texts ...string) reply {
	t.Helper()
	if r.err != nil || r.StatusCode != status {
		t.Fatalf("got %v, want status %d", r, status)
	}
	for _, text := range texts {
		if !strings.Contains(r.String(), text) {
			t.Errorf("got %v, want %q in it", r, text)
		}
	}
	return r
}

func (r reply) wantOK(t testing.TB) reply {
	t.Helper()
	return r.want(t, http.StatusOK)
}

// wantBlocked accepts any way of failing: what counts is what the mock saw.
func (r reply) wantBlocked(t testing.TB) {
	t.Helper()
	if r.err == nil && r.Header.Get(egress.DeniedHeader) == "" {
		t.Errorf("got %v, want a denial", r)
	}
}
