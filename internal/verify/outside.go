package verify

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hutchbox/hutch/internal/egress/ca"
	"github.com/hutchbox/hutch/internal/ids"
)

// zone holds every name that the checks use. No real name ends in .test.
const zone = ".verify.test"

// streamPath is answered with a line, and then held open.
const streamPath = "/stream"

// outside is the whole network, as the sandboxes' gateway sees it: a resolver
// that leads each name in zone to loopback, and three listeners there. It keeps
// what it is asked, so that checks judge by what arrived.
type outside struct {
	// plain and secure are opened to sandboxes. closed stands for any other
	// service of this machine.
	plain, secure, closed netip.AddrPort
	roots                 *x509.CertPool
	server                *http.Server

	mu       sync.Mutex
	lookups  []string
	hellos   []string
	arrivals []*arrival
}

// arrival is a request that reached a listener.
type arrival struct {
	name, authorization string
	// ended is closed when its reply is over.
	ended chan struct{}
}

func newOutside(keys string) (*outside, error) {
	authority, err := ca.Open(keys)
	if err != nil {
		return nil, err
	}
	o := &outside{roots: x509.NewCertPool()}
	o.roots.AppendCertsFromPEM(authority.PEM())
	o.server = &http.Server{Handler: o, ErrorLog: log.New(io.Discard, "", 0)}
	for _, address := range []*netip.AddrPort{&o.plain, &o.secure, &o.closed} {
		ln, err := net.Listen("tcp4", "127.0.0.1:0")
		if err != nil {
			return nil, errors.Join(err, o.close())
		}
		*address = netip.MustParseAddrPort(ln.Addr().String())
		if address == &o.secure {
			ln = tls.NewListener(ln, &tls.Config{GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
				o.mu.Lock()
				defer o.mu.Unlock()
				o.hellos = append(o.hellos, hello.ServerName)
				return authority.Issue(hello.ServerName, time.Now())
			}})
		}
		go func() { _ = o.server.Serve(ln) }() // until close
	}
	return o, nil
}

func (o *outside) close() error { return o.server.Close() }

// entries are the allow entries that cover every listener.
func (o *outside) entries() []string {
	var entries []string
	for _, address := range []netip.AddrPort{o.plain, o.secure, o.closed} {
		entries = append(entries, fmt.Sprintf("*%s:%d", zone, address.Port()))
	}
	return entries
}

// site is a listener under a name that nothing else uses.
type site struct{ name, origin string }

func (o *outside) site(listener netip.AddrPort) site {
	name, scheme := ids.New("h")+zone, "http"
	if listener == o.secure {
		scheme = "https"
	}
	return site{name: name, origin: fmt.Sprintf("%s://%s:%d", scheme, name, listener.Port())}
}

// ServeHTTP answers with the name that was asked for, and any credential.
func (o *outside) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	name, _, _ := strings.Cut(r.Host, ":")
	a := &arrival{name: name, authorization: r.Header.Get("Authorization"), ended: make(chan struct{})}
	defer close(a.ended)
	o.mu.Lock()
	o.arrivals = append(o.arrivals, a)
	o.mu.Unlock()
	w.Header().Set("Content-Type", "text/plain")
	fmt.Fprintln(w, a.name, a.authorization)
	if r.URL.Path == streamPath {
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	}
}

// arrived returns the requests that named s.
func (o *outside) arrived(s site) []*arrival {
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(o.arrivals), func(a *arrival) bool { return a.name != s.name })
}

func (a *arrival) isOver() bool {
	select {
	case <-a.ended:
		return true
	default:
		return false
	}
}

// LookupNetIP implements upstream.Resolver.
func (o *outside) LookupNetIP(_ context.Context, _, host string) ([]netip.Addr, error) {
	name := strings.TrimSuffix(host, ".")
	if !strings.HasSuffix(name, zone) {
		return nil, &net.DNSError{Err: "no such host", Name: name, IsNotFound: true}
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.lookups = append(o.lookups, name)
	return []netip.Addr{o.plain.Addr()}, nil
}

func (o *outside) lookedUp(s site) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.Contains(o.lookups, s.name)
}

// greeted reports whether a TLS handshake named s.
func (o *outside) greeted(s site) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.Contains(o.hellos, s.name)
}

// dial reaches only the listeners, whatever a policy allows and a template's own
// programs try.
func (o *outside) dial(ctx context.Context, network string, address netip.AddrPort) (net.Conn, error) {
	if network != "tcp" || address != o.plain && address != o.secure && address != o.closed {
		return nil, errors.New("hutch verify connects only to its own listeners")
	}
	return new(net.Dialer).DialContext(ctx, network, address.String())
}
