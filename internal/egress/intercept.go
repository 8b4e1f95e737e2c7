package egress

import (
	"context"
	"crypto/tls"
	"io"
	"log"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/hutchbox/hutch/internal/egress/sniff"
	"github.com/hutchbox/hutch/internal/netpolicy"
)

const (
	guestIdleTimeout = 5 * time.Minute
	maxStreams       = 100
	// streamWindow is what one HTTP/2 stream, or a guest's connection, may buffer.
	streamWindow = 1 << 20
)

// silent takes net/http's own complaints, which quote the guest.
var silent = log.New(io.Discard, "", 0)

// inspect answers as site itself, and judges each request.
func (c *connection) inspect(ctx context.Context, site netpolicy.Target) {
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { c.serveRequest(w, r, site) })
	if site.Protocol == netpolicy.HTTP {
		_ = c.serve(ctx, nil, handler) // only a handshake can fail
		return
	}
	// A request that needs approval waits after the handshake, for which
	// clients have little patience.
	if verdict := c.decide(site); !verdict.Allowed() && verdict.Reason != netpolicy.Unapproved {
		c.explain(ctx, &denial{site, verdict})
		return
	}
	certificate, err := c.certificates.get(ctx, site.Host.String(), c.gateway.config.Now(), c.gateway.authority.Issue)
	if err == nil {
		err = c.serve(ctx, certificate, handler)
	}
	if err != nil {
		c.recordFailure(ctx, site, errGuestHandshake)
	}
}

// explain records a denial and, if the guest speaks HTTP, tells it why.
func (c *connection) explain(ctx context.Context, d *denial) (told bool) {
	// A stand-in exists so that the guest can be told. A real address that is
	// closed must not seem to have answered.
	if c.opening == nil && c.standIn && c.accept(ctx) {
		c.listen(ctx, false)
	}
	if c.opening == nil || c.opening.Protocol == netpolicy.TCP {
		c.deny(ctx, d)
		return false
	}
	if d.target == c.aim && !c.opening.Name.IsZero() {
		d.target.Protocol = c.opening.Protocol
	}
	c.deny(ctx, d)
	var certificate *tls.Certificate
	if c.opening.Protocol == netpolicy.HTTPS {
		// A denied name gets no certificate. The notice says why to clients that
		// print what they refuse, and those that go on get the whole reply.
		var err error
		if certificate, err = c.certificates.get(ctx, c.sentence(d), c.gateway.config.Now(), c.gateway.authority.Notice); err != nil {
			return false
		}
	}
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	_ = c.serve(ctx, certificate, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Connection", "close")
		c.writeDenial(w, d)
	}))
	return true
}

// serve runs an HTTP server on the guest's connection until that ends. With a
// certificate it speaks TLS, and the error is the handshake's.
func (c *connection) serve(ctx context.Context, certificate *tls.Certificate, handler http.Handler) error {
	socket := newServedConn(c.guest)
	defer socket.Close()
	defer context.AfterFunc(ctx, c.guest.Reset)()
	conn := net.Conn(socket)
	if certificate != nil {
		secured := tls.Server(socket, &tls.Config{
			Certificates:                []tls.Certificate{*certificate},
			NextProtos:                  []string{"h2", "http/1.1"},
			SessionTicketsDisabled:      true,
			DynamicRecordSizingDisabled: true,
		})
		handshake, cancel := context.WithTimeout(ctx, handshakeTimeout)
		defer cancel()
		if err := secured.HandshakeContext(handshake); err != nil {
			return err
		}
		conn = secured
	}
	server := &http.Server{
		Handler:                      handler,
		BaseContext:                  func(net.Listener) context.Context { return ctx },
		DisableGeneralOptionsHandler: true,
		ReadHeaderTimeout:            handshakeTimeout,
		IdleTimeout:                  guestIdleTimeout,
		MaxHeaderBytes:               sniff.Limit,
		ErrorLog:                     silent,
		HTTP2: &http.HTTP2Config{
			MaxConcurrentStreams:          maxStreams,
			MaxReadFrameSize:              64 << 10,
			MaxReceiveBufferPerConnection: streamWindow,
			MaxReceiveBufferPerStream:     streamWindow,
		},
	}
	_ = server.Serve(&soleListener{conn: conn, addr: conn.LocalAddr(), done: socket.closed})
	return nil
}

// servedConn tells when an HTTP server is done with a connection.
type servedConn struct {
	*guestConn
	once   sync.Once
	closed chan struct{}
}

func newServedConn(guest *guestConn) *servedConn {
	return &servedConn{guestConn: guest, closed: make(chan struct{})}
}

func (c *servedConn) Close() error {
	c.once.Do(func() { close(c.closed) })
	return c.guestConn.Close()
}

// soleListener accepts one connection, and fails once that is done.
type soleListener struct {
	conn net.Conn
	addr net.Addr
	done <-chan struct{}
}

func (l *soleListener) Accept() (net.Conn, error) {
	if conn := l.conn; conn != nil {
		l.conn = nil
		return conn, nil
	}
	<-l.done
	return nil, net.ErrClosed
}

func (l *soleListener) Addr() net.Addr { return l.addr }
func (*soleListener) Close() error     { return nil }
