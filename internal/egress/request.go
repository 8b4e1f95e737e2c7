package egress

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/hutchbox/hutch/internal/netpolicy"
)

const (
	// maxRequests bounds one sandbox's requests in progress.
	maxRequests = 512
	// flushDelay applies to replies of a stated length. Others are flushed at once.
	flushDelay = 5 * time.Millisecond
)

// overrideHeaders make some servers act on another method, path or host than
// the request's own, which is the one that was judged.
var overrideHeaders = []string{
	"X-Http-Method-Override", "X-Http-Method", "X-Method-Override", "X-Original-Url", "X-Rewrite-Url",
}

// upgrades may follow a 101. Any other, such as h2c, could carry requests unread.
var upgrades = []string{"websocket", "spdy/3.1"}

// serveRequest judges one request on a connection to site, and passes it on.
func (s *session) serveRequest(w http.ResponseWriter, r *http.Request, site netpolicy.Target) {
	ctx, leave, ok := s.enter(r.Context())
	if !ok {
		panic(http.ErrAbortHandler)
	}
	defer leave()
	defer s.requests.Add(-1)
	e := &exchange{session: s, target: site}
	e.target.Method, e.target.Path = r.Method, r.URL.EscapedPath()
	var err error
	if s.requests.Add(1) > maxRequests {
		err = &denial{e.target, netpolicy.Verdict{Reason: tooMany}}
	} else if err = e.check(r); err == nil {
		e.verdict, err = s.authorize(ctx, e.target)
	}
	if err == nil {
		err = e.forward(ctx, w, r)
	}
	if err != nil && ctx.Err() != nil {
		panic(http.ErrAbortHandler) // the guest has gone, or its run is over
	}
	if err != nil {
		e.fail(ctx, w, err)
	}
}

// check refuses a request that would not go where its connection was judged to.
func (e *exchange) check(r *http.Request) error {
	host, port, err := netpolicy.ParseAuthority(r.Host)
	if err != nil || host != e.target.Host || port != 0 && port != e.target.Port {
		asked := e.target
		if err == nil {
			asked.Host = host
		}
		return &denial{asked, netpolicy.Verdict{Reason: hostMismatch}}
	}
	e.authority = host.String()
	if port != 0 {
		e.authority = host.WithPort(port)
	}
	if slices.Contains([]string{http.MethodConnect, http.MethodTrace, "TRACK"}, strings.ToUpper(r.Method)) ||
		r.URL.Opaque != "" || !strings.HasPrefix(e.target.Path, "/") || strings.Contains(r.URL.RawQuery, " ") {
		return &denial{e.target, netpolicy.Verdict{Reason: unforwardable}}
	}
	return nil
}

// forward rebuilds the request upstream and streams the reply back.
func (e *exchange) forward(ctx context.Context, w http.ResponseWriter, r *http.Request) (err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	e.flow = &flow{target: e.target, approved: e.verdict.Reason == netpolicy.Approved, stop: cancel}
	if err := e.track(e.flow); err != nil {
		return err
	}
	defer e.untrack(e.flow)

	control := http.NewResponseController(w)
	_ = control.EnableFullDuplex()
	body := &gatedBody{body: r.Body, ctx: ctx}
	disarm := func() {}
	defer func() { disarm() }()
	e.kind = transportKind{protocol: e.target.Protocol, http2: r.ProtoMajor == 2, roots: e.gateway.sites.rootsFor(e.target)}
	proxy := httputil.ReverseProxy{
		Rewrite:       e.rewrite,
		Transport:     e,
		FlushInterval: flushDelay,
		BufferPool:    proxyBuffers{},
		ErrorLog:      silent,
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, failure error) {
			err = failure
			body.closeIfUnread(w, r)
		},
		ModifyResponse: func(reply *http.Response) error {
			if reply.Header["Content-Type"] == nil {
				w.Header()["Content-Type"] = nil // or net/http would guess one
			}
			body.closeIfUnread(w, r)
			disarm = cutWhenDone(ctx, control, e.upstreamBody)
			return nil
		},
	}
	gated := r.WithContext(ctx)
	gated.Body = body
	proxy.ServeHTTP(w, gated)
	if errors.Is(err, context.Canceled) && r.Context().Err() == nil {
		return &denial{e.target, netpolicy.Verdict{Reason: policyChanged}}
	}
	return err
}

// cutWhenDone ends a reply that is under way, even if both its ends are silent.
func cutWhenDone(ctx context.Context, guest *http.ResponseController, upstream io.Closer) (disarm func()) {
	cut := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		defer close(cut)
		_ = guest.SetReadDeadline(time.Now())
		_ = guest.SetWriteDeadline(time.Now())
		_ = upstream.Close()
	})
	return func() {
		if !stop() {
			<-cut // guest must not be used once its handler has returned
		}
	}
}

// rewrite runs after the hop-by-hop headers are gone.
func (e *exchange) rewrite(pr *httputil.ProxyRequest) {
	in, out := pr.In, pr.Out
	out.Host, out.Trailer = e.authority, nil
	out.URL = &url.URL{
		Scheme: string(e.target.Protocol), Host: e.target.String(),
		Path: in.URL.Path, RawPath: e.target.Path, RawQuery: in.URL.RawQuery, ForceQuery: in.URL.ForceQuery,
	}
	if !slices.Contains(upgrades, strings.ToLower(out.Header.Get("Upgrade"))) {
		out.Header.Del("Upgrade")
		out.Header.Del("Connection")
	}
	if e.policy.Load().LimitsRequests(e.target) || !e.flow.injection.IsZero() || e.flow.approved {
		for name := range out.Header {
			if slices.Contains(overrideHeaders, http.CanonicalHeaderKey(strings.ReplaceAll(name, "_", "-"))) {
				delete(out.Header, name)
			}
		}
	}
}

// gatedBody passes on nothing that arrives after its request was revoked.
type gatedBody struct {
	body  io.Reader
	ctx   context.Context
	ended atomic.Bool
}

func (b *gatedBody) Read(p []byte) (int, error) {
	if b.ended.Load() {
		return 0, io.EOF
	}
	n, err := b.body.Read(p)
	if b.ctx.Err() != nil {
		return 0, b.ctx.Err()
	}
	b.ended.Store(errors.Is(err, io.EOF))
	return n, err
}

// Close leaves the body to the server. Closing it here would wait for a read
// that a silent guest never ends.
func (*gatedBody) Close() error { return nil }

// closeIfUnread keeps the rest of a body from being read as the next request.
func (b *gatedBody) closeIfUnread(w http.ResponseWriter, r *http.Request) {
	if r.ProtoMajor == 1 && r.ContentLength != 0 && !b.ended.Load() {
		w.Header().Set("Connection", "close")
	}
}

// gatedTunnel is the same for an upgraded connection.
type gatedTunnel struct {
	io.ReadWriteCloser
	ctx context.Context
}

func (t gatedTunnel) Write(p []byte) (int, error) {
	if err := t.ctx.Err(); err != nil {
		return 0, err
	}
	return t.ReadWriteCloser.Write(p)
}

type proxyBuffers struct{}

func (proxyBuffers) Get() []byte  { return largeBuffers.Get().(*[2 * segmentSize]byte)[:] }
func (proxyBuffers) Put(b []byte) { largeBuffers.Put((*[2 * segmentSize]byte)(b)) }
