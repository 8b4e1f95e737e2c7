// Package client calls a hutch server for the command line: the control API
// through the generated client, and commands and files inside a sandbox.
package client

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/hutchbox/hutch/internal/apiv1"
)

// Target says how to reach a server.
type Target struct {
	URL string
	Key string
	// Socket, if set, is a Unix socket to dial in place of the URL's host.
	Socket string
	// Dial, if set, makes each connection, within this process.
	Dial func(context.Context) (net.Conn, error)
	// CAFile is a certificate to trust besides the system's.
	CAFile string
	// Check, if set, runs before each new connection and may refuse it.
	Check func() error
}

// Client calls one server with one key. Its calls return an *Error for any
// reply but a success, so their results go straight to Decode, Done or Lines.
type Client struct {
	*apiv1.Client
	url  string
	http *http.Client
}

// New returns a client for target. It makes no connection.
func New(target Target) (*Client, error) {
	base, err := parseURL(target.URL)
	if err != nil {
		return nil, err
	}
	transport, err := newTransport(target)
	if err != nil {
		return nil, err
	}
	c := &Client{url: base, http: &http.Client{
		Transport: transport,
		// A redirect would take the key elsewhere.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}
	c.Client, err = apiv1.NewClient(base, apiv1.WithHTTPClient(doer(func(req *http.Request) (*http.Response, error) {
		req.Header.Set(apiv1.KeyHeader, target.Key)
		return c.do(req)
	})))
	return c, err
}

// CloseIdle closes the connections that are not in use. The client stays usable.
func (c *Client) CloseIdle() { c.http.CloseIdleConnections() }

func parseURL(text string) (string, error) {
	u, err := url.Parse(strings.TrimSpace(text))
	if err != nil || (u.Scheme != "http" && u.Scheme != "https") || u.Host == "" || u.User != nil || u.RawQuery != "" {
		return "", errors.New("the server's address must look like http://127.0.0.1:7070; check HUTCH_URL")
	}
	return strings.TrimRight(u.String(), "/"), nil
}

func newTransport(target Target) (*http.Transport, error) {
	dialer := &net.Dialer{Timeout: 10 * time.Second, KeepAlive: 15 * time.Second}
	transport := &http.Transport{
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			if target.Check != nil {
				if err := target.Check(); err != nil {
					return nil, err
				}
			}
			if target.Dial != nil {
				return target.Dial(ctx)
			}
			if target.Socket != "" {
				return dialSocket(ctx, dialer, target.Socket)
			}
			return dialer.DialContext(ctx, network, address)
		},
		TLSHandshakeTimeout: 10 * time.Second,
		MaxIdleConnsPerHost: 8,
		DisableCompression:  true,
	}
	if target.Socket == "" && target.Dial == nil && target.Check == nil {
		transport.Proxy = http.ProxyFromEnvironment
	}
	if target.CAFile != "" {
		pem, err := os.ReadFile(target.CAFile)
		if err != nil {
			return nil, fmt.Errorf("cannot read the server's CA: %w", err)
		}
		roots, err := x509.SystemCertPool()
		if err != nil {
			roots = x509.NewCertPool()
		}
		roots.AppendCertsFromPEM(pem)
		transport.TLSClientConfig = &tls.Config{RootCAs: roots, MinVersion: tls.VersionTLS12}
	}
	return transport, nil
}

// maxSocketPath is the longest path that a socket's address holds.
const maxSocketPath = 107

// dialSocket reaches a longer one by way of its folder's descriptor.
func dialSocket(ctx context.Context, dialer *net.Dialer, path string) (net.Conn, error) {
	if len(path) > maxSocketPath {
		dir, err := os.Open(filepath.Dir(path))
		if err != nil {
			return nil, err
		}
		defer dir.Close()
		path = fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), filepath.Base(path))
	}
	return dialer.DialContext(ctx, "unix", path)
}

type doer func(*http.Request) (*http.Response, error)

func (d doer) Do(req *http.Request) (*http.Response, error) { return d(req) }

// Error is a server's refusal.
type Error struct {
	Status int
	// Message may hold guest text.
	Message string
}

func (e *Error) Error() string { return e.Message }

// Status returns the HTTP status of the refusal in err's chain, or 0.
func Status(err error) int {
	if refusal, ok := errors.AsType[*Error](err); ok {
		return refusal.Status
	}
	return 0
}

// ErrUnreachable is wrapped when a call got no reply.
var ErrUnreachable = errors.New("cannot reach the server")

func (c *Client) do(req *http.Request) (*http.Response, error) {
	resp, err := c.http.Do(req)
	if err != nil {
		return nil, c.unreachable(req.Context(), err)
	}
	if resp.StatusCode/100 == 2 || resp.StatusCode == http.StatusSwitchingProtocols {
		return resp, nil
	}
	defer resp.Body.Close()
	var body struct{ Message string }
	if json.NewDecoder(io.LimitReader(resp.Body, 16<<10)).Decode(&body) != nil || body.Message == "" {
		body.Message = fmt.Sprintf("%s answered with status %d and no reason; check that it is a hutch server", c.url, resp.StatusCode)
	}
	return nil, &Error{Status: resp.StatusCode, Message: body.Message}
}

func (c *Client) unreachable(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if urlErr, ok := errors.AsType[*url.Error](err); ok {
		err = urlErr.Err
	}
	fix := "check that `hutch serve` is running there"
	if _, ok := errors.AsType[x509.UnknownAuthorityError](err); ok {
		fix = "set HUTCH_CA_FILE to the certificate of its CA"
	}
	return fmt.Errorf("%w at %s (%w); %s", ErrUnreachable, c.url, err, fix)
}
