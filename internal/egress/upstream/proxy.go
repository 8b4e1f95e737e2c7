package upstream

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"

	xproxy "golang.org/x/net/proxy"

	"github.com/hutchbox/hutch/internal/netpolicy"
)

var errNoUDP = errors.New("UDP cannot go through a proxy")

const maxProxyReply = 64 << 10

// ProxyError is a failure at a proxy, not at the target.
type ProxyError struct {
	// Proxy says whose it is.
	Proxy string
	// Reached means that it took the connection and then gave no tunnel.
	Reached bool
	Err     error
}

func (e *ProxyError) Error() string { return e.Proxy + ": " + e.Err.Error() }

func (e *ProxyError) Unwrap() error { return e.Err }

// proxy is the operator's.
type proxy struct {
	target             netpolicy.Target
	socks, tls         bool
	username, password string
}

func parseProxy(text string) (*proxy, error) {
	if text = strings.TrimSpace(text); text == "" {
		return nil, nil
	}
	// The text may hold a password, so the error never quotes it.
	malformed := errors.New("--egress-proxy: write http://, https:// or socks5://, then [USER:PASSWORD@]HOST[:PORT]")
	u, err := url.Parse(text)
	if err != nil {
		return nil, malformed
	}
	defaultPort, known := map[string]uint16{"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}[u.Scheme]
	host, port, err := netpolicy.ParseAuthority(u.Host)
	if !known || err != nil {
		return nil, malformed
	}
	p := &proxy{
		target:   netpolicy.Target{Host: host, Port: cmp.Or(port, defaultPort), Protocol: netpolicy.TCP},
		socks:    strings.HasPrefix(u.Scheme, "socks"),
		tls:      u.Scheme == "https",
		username: u.User.Username(),
	}
	p.password, _ = u.User.Password()
	return p, nil
}

// connect opens a tunnel to address. The operator chose the proxy, so the ban
// does not apply to its own address.
func (p *proxy) connect(ctx context.Context, n *Network, address string) (net.Conn, error) {
	direct := &Network{resolver: n.resolver, dial: n.dial, hosts: n.hosts}
	conn, _, err := direct.Dial(ctx, Route{
		Target: p.target,
		Admit:  func(netip.Addr) netpolicy.Verdict { return netpolicy.Verdict{Reason: netpolicy.Default} },
	})
	if err == nil {
		if p.tls {
			conn = tls.Client(conn, &tls.Config{ServerName: p.target.Host.String()})
		}
		err = negotiate(ctx, conn, func() error {
			if p.socks {
				return socksConnect(conn, p.username, p.password, address)
			}
			return httpConnect(conn, p.username, p.password, address)
		})
	}
	if err != nil {
		return nil, &ProxyError{Proxy: "the server's proxy (--egress-proxy)", Reached: conn != nil, Err: err}
	}
	return conn, nil
}

// dialVia opens a tunnel to host through the caller's own proxy.
func (n *Network) dialVia(ctx context.Context, r Route, host netpolicy.Host) (net.Conn, error) {
	if r.Protocol == netpolicy.UDP {
		return nil, errNoUDP
	}
	via := r.Via
	conn, _, err := n.Dial(ctx, Route{Target: via.Target, Lookup: r.Lookup, Admit: r.AdmitVia})
	if err == nil {
		if via.TLS.Enabled {
			conn = tls.Client(conn, &tls.Config{ServerName: cmp.Or(via.TLS.ServerName, via.Target.Host.String()), RootCAs: via.Roots})
		}
		err = negotiate(ctx, conn, func() error {
			return socksConnect(conn, via.Username, string(via.Password), host.WithPort(r.Port))
		})
	}
	if err != nil {
		return nil, &ProxyError{Proxy: "the sandbox's egressProxy", Reached: conn != nil, Err: err}
	}
	return conn, nil
}

// negotiate runs exchange within ctx, and closes conn if that fails.
func negotiate(ctx context.Context, conn net.Conn, exchange func() error) error {
	stop := context.AfterFunc(ctx, func() { Reset(conn) })
	err := exchange()
	if !stop() {
		return ctx.Err()
	}
	if err != nil {
		Reset(conn)
	}
	return err
}

// Reset closes a connection that Dial made, and discards what it has not sent.
// It does not block.
func Reset(conn net.Conn) {
	for {
		layered, ok := conn.(*tls.Conn)
		if !ok {
			break
		}
		conn = layered.NetConn()
	}
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0)
	}
	_ = conn.Close()
}

// existing is a dialer whose connection has been made already.
type existing struct{ conn net.Conn }

func (e existing) Dial(string, string) (net.Conn, error) { return e.conn, nil }

func socksConnect(conn net.Conn, username, password, address string) error {
	var auth *xproxy.Auth
	if username != "" {
		auth = &xproxy.Auth{User: username, Password: password}
	}
	dialer, err := xproxy.SOCKS5("tcp", "proxy:1080", auth, existing{conn})
	if err == nil {
		_, err = dialer.Dial("tcp", address)
	}
	if op, ok := errors.AsType[*net.OpError](err); ok {
		return op.Err
	}
	return err
}

func httpConnect(conn net.Conn, username, password, address string) error {
	request := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: address}, Host: address, Header: http.Header{"User-Agent": {"hutch"}}}
	if username != "" {
		request.Header.Set("Proxy-Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(username+":"+password)))
	}
	if err := request.Write(conn); err != nil {
		return err
	}
	// The body is the tunnel, so it is neither read nor closed.
	reply, err := http.ReadResponse(bufio.NewReader(byteAtATime{io.LimitReader(conn, maxProxyReply)}), request)
	if err != nil {
		return err
	}
	if reply.StatusCode/100 != 2 {
		return fmt.Errorf("it answered CONNECT with status %d", reply.StatusCode)
	}
	return nil
}

// byteAtATime keeps a buffer from taking what a server sends after the reply.
type byteAtATime struct{ io.Reader }

func (r byteAtATime) Read(p []byte) (int, error) { return r.Reader.Read(p[:min(len(p), 1)]) }
