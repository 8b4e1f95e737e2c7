package ingress

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/hutchbox/hutch/internal/guestclient"
	"github.com/hutchbox/hutch/internal/sandbox"
)

const (
	// portWait is how long a server that is still starting has to open its port.
	portWait = time.Second
	// dialLimit bounds a dial that the guest leaves unanswered.
	dialLimit = 30 * time.Second
)

var errPortNotOpen = errors.New("port is not open")

// pools keeps connections to guests' own servers. Each run of a sandbox has a
// pool to itself, so a connection can never serve another sandbox.
type pools struct {
	mu sync.Mutex
	// byRun is keyed by Visit.Done.
	byRun map[<-chan struct{}]*http.Transport
}

func (p *pools) of(v *sandbox.Visit) *http.Transport {
	p.mu.Lock()
	defer p.mu.Unlock()
	guest, done := v.Guest, v.Done
	if pool := p.byRun[done]; pool != nil {
		return pool
	}
	if p.byRun == nil {
		p.byRun = map[<-chan struct{}]*http.Transport{}
	}
	pool := newPool(guest, done)
	p.byRun[done] = pool
	go func() {
		<-done
		p.mu.Lock()
		delete(p.byRun, done)
		p.mu.Unlock()
		pool.CloseIdleConnections()
	}()
	return pool
}

func newPool(guest *guestclient.Client, done <-chan struct{}) *http.Transport {
	return &http.Transport{
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			_, portText, _ := net.SplitHostPort(address)
			port, err := strconv.ParseUint(portText, 10, 16)
			if err != nil {
				return nil, err
			}
			return dialPort(ctx, guest, done, uint16(port))
		},
		// The wire leads to this guest alone, so a certificate has nothing to prove.
		TLSClientConfig:        &tls.Config{InsecureSkipVerify: true},
		TLSHandshakeTimeout:    dialLimit,
		DisableCompression:     true,
		MaxResponseHeaderBytes: 256 << 10,
		MaxIdleConns:           64,
		MaxIdleConnsPerHost:    32,
		// An idle connection costs the guest's kernel timers, so keep none for long.
		IdleConnTimeout: 30 * time.Second,
	}
}

func dialPort(ctx context.Context, guest *guestclient.Client, done <-chan struct{}, port uint16) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialLimit)
	defer cancel()
	giveUp := time.Now().Add(portWait)
	for pause := 25 * time.Millisecond; ; pause *= 2 {
		conn, err := guest.DialPort(ctx, port)
		if err == nil {
			return conn, nil
		}
		if left := time.Until(giveUp); left > 0 {
			select {
			case <-time.After(min(pause, left)):
				continue
			case <-done:
			case <-ctx.Done():
			}
		}
		return nil, fmt.Errorf("%w: %w", errPortNotOpen, err)
	}
}

// guestURL is the request's URL as a pool dials it.
func (x *exchange) guestURL() *url.URL {
	u := &url.URL{
		Scheme: "http", Host: net.JoinHostPort(localhost, strconv.Itoa(int(x.port))),
		Path: x.r.URL.Path, RawPath: x.r.URL.RawPath, RawQuery: x.r.URL.RawQuery, ForceQuery: x.r.URL.ForceQuery,
	}
	if slices.Contains(x.sandbox.Ingress.HTTPSPorts, x.port) {
		u.Scheme = "https"
	}
	return u
}
