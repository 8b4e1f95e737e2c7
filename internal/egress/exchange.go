package egress

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"strings"
	"sync"
	"time"

	"github.com/hutchbox/hutch/internal/audit"
	"github.com/hutchbox/hutch/internal/egress/credential"
	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/netpolicy"
)

const (
	upstreamIdleTimeout = time.Minute
	maxIdleUpstreams    = 64
	maxReplyHeader      = 1 << 20
)

// exchange is one inspected request and its reply.
type exchange struct {
	*session
	target    netpolicy.Target
	authority string // the Host header to send
	verdict   netpolicy.Verdict
	flow      *flow
	kind      transportKind
	mask      *credential.Mask
	// upstreamBody may be closed while it is being read.
	upstreamBody io.Closer
}

// RoundTrip puts in the credentials and sends the request. It follows no redirect.
func (e *exchange) RoundTrip(r *http.Request) (*http.Response, error) {
	ctx := r.Context()
	var injected credential.Injected
	if !e.flow.injection.IsZero() {
		var err error
		if injected, err = credential.Inject(r.Header, e.flow.injection, e.gateway.reveal(ctx, e.project)); err != nil {
			if fault.KindOf(err) == fault.Internal {
				slog.ErrorContext(ctx, "the gateway cannot read a secret", "sandbox", e.id, "error", err)
			}
			return nil, &denial{e.target, netpolicy.Verdict{Reason: secretMissing}}
		}
		e.mask = injected.Mask
	}
	if err := e.charge(e.target, injected.Secrets); err != nil {
		return nil, err
	}
	// A request counts, and is recorded, once it has a connection to go out on.
	var settle sync.Once
	defer settle.Do(func() { e.ledger.refund(injected.Secrets) })
	trace := &httptrace.ClientTrace{
		GotConn: func(httptrace.GotConnInfo) { settle.Do(func() { e.recordSent(ctx, injected.Secrets) }) },
		Got1xxResponse: func(_ int, header textproto.MIMEHeader) error {
			e.mask.Header(http.Header(header))
			return nil
		},
	}
	reply, err := e.transport(e.kind).RoundTrip(r.WithContext(httptrace.WithClientTrace(ctx, trace)))
	if err != nil {
		return nil, err
	}
	e.upstreamBody = reply.Body
	if reply.StatusCode == http.StatusSwitchingProtocols {
		tunnel, ok := reply.Body.(io.ReadWriteCloser)
		if asked := r.Header.Get("Upgrade"); !ok || asked == "" || !strings.EqualFold(asked, reply.Header.Get("Upgrade")) {
			return nil, errors.Join(errors.New("the server switched to a protocol that was not asked for"), reply.Body.Close())
		}
		reply.Body = gatedTunnel{tunnel, ctx}
	}
	if err := e.mask.Reply(reply); err != nil {
		_ = reply.Body.Close()
		return nil, err
	}
	return reply, nil
}

func (e *exchange) recordSent(ctx context.Context, secrets []string) {
	e.allow(ctx, e.target, e.verdict)
	for _, name := range secrets {
		fields := targetFields(e.target)
		fields["secret"] = name
		e.record(ctx, audit.Secret, "use", fields)
	}
}

// fail answers a request that got no reply from upstream.
func (e *exchange) fail(ctx context.Context, w http.ResponseWriter, err error) {
	if d, denied := errors.AsType[*denial](err); denied {
		e.deny(ctx, d)
		e.writeDenial(w, d)
		return
	}
	e.recordFailure(ctx, e.target, err)
	text := fmt.Sprintf("hutch: the request to %s failed: %s", e.target, failureClass(err))
	if failure, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		text += fmt.Sprintf(" (%v). The operator can add roots with SSL_CERT_FILE", failure.Err)
	}
	http.Error(w, e.mask.String(text)+".", http.StatusBadGateway)
}

// transportKind tells a sandbox's connection pools apart. A guest that speaks
// HTTP/1 is given that upstream too.
type transportKind struct {
	protocol netpolicy.Protocol
	http2    bool
	roots    *x509.CertPool
}

func (s *session) transport(kind transportKind) *http.Transport {
	s.mu.Lock()
	defer s.mu.Unlock()
	if t := s.transports[kind]; t != nil {
		return t
	}
	t := &http.Transport{
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			return s.dialForRequests(ctx, address, kind.protocol)
		},
		TLSClientConfig:        &tls.Config{RootCAs: kind.roots, ClientSessionCache: tls.NewLRUClientSessionCache(0)},
		ForceAttemptHTTP2:      kind.http2,
		DisableCompression:     true,
		TLSHandshakeTimeout:    handshakeTimeout,
		ExpectContinueTimeout:  time.Second,
		IdleConnTimeout:        upstreamIdleTimeout,
		MaxIdleConns:           maxIdleUpstreams,
		MaxIdleConnsPerHost:    maxIdleUpstreams,
		MaxResponseHeaderBytes: maxReplyHeader,
		HTTP2:                  &http.HTTP2Config{MaxReceiveBufferPerStream: streamWindow},
	}
	if s.transports == nil {
		s.transports = map[transportKind]*http.Transport{}
	}
	s.transports[kind] = t
	return t
}

func (s *session) dialForRequests(ctx context.Context, address string, protocol netpolicy.Protocol) (net.Conn, error) {
	host, port, err := netpolicy.ParseAuthority(address)
	if err != nil {
		return nil, err
	}
	t := netpolicy.Target{Host: host, Port: port, Protocol: protocol}
	// Each request on it is approved separately.
	conn, err := s.dial(ctx, t, s.decide(t).Reason == netpolicy.Unapproved)
	if err != nil {
		return nil, err
	}
	return conn, nil
}
