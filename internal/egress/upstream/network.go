// Package upstream is the one place where hutch connects out for a caller. It
// resolves a name once, checks each address just before it dials it, and goes
// through the proxies that apply.
package upstream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/hutchbox/hutch/internal/netpolicy"
)

const (
	lookupTimeout = 10 * time.Second
	// proxiedLookupTimeout is short, since a host behind a proxy may have no DNS.
	proxiedLookupTimeout = 2 * time.Second
	dialTimeout          = 30 * time.Second
	// fallbackTimeout is how long one address gets while others remain.
	fallbackTimeout = 4 * time.Second
	maxAddresses    = 16
)

// Resolver is the part of net.Resolver that is used.
type Resolver interface {
	LookupNetIP(ctx context.Context, network, host string) ([]netip.Addr, error)
}

// DialFunc connects over "tcp" or "udp". It is given no name, so it cannot look
// one up a second time.
type DialFunc func(ctx context.Context, network string, addr netip.AddrPort) (net.Conn, error)

// Config is what a Network is made from.
type Config struct {
	// Hosts, Proxy and NoProxy are the operator's settings.
	Hosts   []string
	Proxy   string
	NoProxy []string
	// Resolver and Dial are the system's, if nil.
	Resolver Resolver
	Dial     DialFunc
}

// Network is the way out of this machine.
type Network struct {
	resolver Resolver
	dial     DialFunc
	hosts    map[netpolicy.Name][]netip.Addr
	proxy    *proxy
	noProxy  netpolicy.Rules
}

// New checks config. An error names the setting that is wrong.
func New(config Config) (n *Network, err error) {
	n = &Network{resolver: config.Resolver, dial: config.Dial, hosts: map[netpolicy.Name][]netip.Addr{}}
	if n.resolver == nil {
		n.resolver = net.DefaultResolver
	}
	if n.dial == nil {
		n.dial = func(ctx context.Context, network string, addr netip.AddrPort) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, addr.String())
		}
	}
	for _, entry := range config.Hosts {
		left, right, _ := strings.Cut(entry, "=")
		name, nameErr := netpolicy.ParseTypedName(left)
		host, hostErr := netpolicy.ParseHost(strings.TrimSpace(right))
		if nameErr != nil || hostErr != nil || !host.Addr.IsValid() {
			return nil, fmt.Errorf("--egress-host %q: write NAME=IP, such as db.internal=10.1.2.3", entry)
		}
		n.hosts[name] = append(n.hosts[name], host.Addr)
	}
	if n.proxy, err = parseProxy(config.Proxy); err != nil {
		return nil, err
	}
	if n.noProxy, err = netpolicy.ParseRules("--egress-no-proxy", config.NoProxy); err != nil {
		return nil, err
	}
	return n, nil
}

// StaticNames returns the names that the operator gave fixed addresses.
func (n *Network) StaticNames() (names []netpolicy.Name) {
	for name := range n.hosts {
		names = append(names, name)
	}
	return names
}

// Lookup returns name's addresses, IPv4 first. It checks none of them.
func (n *Network) Lookup(ctx context.Context, name netpolicy.Name) ([]netip.Addr, error) {
	if addrs, found := n.hosts[name]; found {
		return addrs, nil
	}
	timeout := lookupTimeout
	if n.proxy != nil {
		timeout = proxiedLookupTimeout
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	query := name.String()
	if strings.Contains(query, ".") {
		query += "." // the name that was allowed, not that name in a search domain
	}
	found, err := n.resolver.LookupNetIP(ctx, "ip", query)
	if err != nil {
		return nil, err
	}
	addrs := make([]netip.Addr, len(found))
	for i, addr := range found {
		addrs[i] = addr.Unmap()
	}
	slices.SortStableFunc(addrs, func(a, b netip.Addr) int { return cmp.Compare(a.BitLen(), b.BitLen()) })
	return addrs[:min(len(addrs), maxAddresses)], nil
}

// HasProxy reports whether the operator has set a proxy.
func (n *Network) HasProxy() bool { return n.proxy != nil }

// Proxied reports whether the operator's proxy stands between here and t.
func (n *Network) Proxied(t netpolicy.Target) bool { return n.proxy != nil && !n.noProxy.Covers(t) }

// Route is an allowed target and the checks on reaching it.
type Route struct {
	netpolicy.Target
	// Lookup stands in for Network.Lookup, if set.
	Lookup func(context.Context, netpolicy.Name) ([]netip.Addr, error)
	// Admit judges each address.
	Admit func(netip.Addr) netpolicy.Verdict
	// MustResolve forbids leaving the name for a proxy to resolve.
	MustResolve bool
	// Via is the caller's own proxy, if any, and AdmitVia judges its addresses.
	Via      *netpolicy.ParsedProxy
	AdmitVia func(netip.Addr) netpolicy.Verdict
}

// Refusal is the error when no address of a target was admitted.
type Refusal struct {
	Target  netpolicy.Target
	Verdict netpolicy.Verdict
}

func (r *Refusal) Error() string {
	if r.Verdict.Reason == netpolicy.Banned {
		return fmt.Sprintf("%s has an address that hutch keeps closed (%s); the operator can open it with --egress-allow-private", r.Target, r.Verdict.Class)
	}
	return fmt.Sprintf("%s is closed by this server's network settings (%s)", r.Target, r.Verdict.Reason)
}

// Dial connects to r. It returns the address that it reached, which is not
// valid if a proxy chose it.
func (n *Network) Dial(ctx context.Context, r Route) (net.Conn, netip.Addr, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	_, static := n.hosts[r.Name]
	leavesName := !r.Name.IsZero() && !r.MustResolve && !static
	if r.Via != nil && leavesName {
		conn, err := n.dialVia(ctx, r, r.Host)
		return conn, netip.Addr{}, err
	}

	addrs, err := n.candidates(ctx, r)
	// Only the resolver's own failure counts: a guest can cause the others at will.
	_, unknown := errors.AsType[*net.DNSError](err)
	if n.Proxied(r.Target) && leavesName && (unknown || err == nil && r.admitsAll(addrs) && !n.bypassesProxy(r, addrs)) {
		// The operator's proxy filters by name, and may know names that this host does not.
		conn, err := n.proxy.connect(ctx, n, r.WithPort(r.Port))
		return conn, netip.Addr{}, err
	}
	if err != nil {
		return nil, netip.Addr{}, err
	}
	var refusal error
	for i, addr := range addrs {
		if verdict := r.Admit(addr); !verdict.Allowed() {
			refusal = &Refusal{r.Target, verdict}
			continue
		}
		var conn net.Conn
		if conn, err = n.dialAddr(ctx, r, addr, i < len(addrs)-1); err == nil {
			return conn, addr, nil
		}
	}
	return nil, netip.Addr{}, cmp.Or(err, refusal)
}

func (n *Network) candidates(ctx context.Context, r Route) ([]netip.Addr, error) {
	if r.Name.IsZero() {
		return []netip.Addr{r.Addr}, nil
	}
	lookup := r.Lookup
	if lookup == nil {
		lookup = n.Lookup
	}
	addrs, err := lookup(ctx, r.Name)
	if err == nil && len(addrs) == 0 {
		err = &net.DNSError{Err: "no such host", Name: r.Name.String(), IsNotFound: true}
	}
	return addrs, err
}

func (r Route) admitsAll(addrs []netip.Addr) bool {
	return !slices.ContainsFunc(addrs, func(addr netip.Addr) bool { return !r.Admit(addr).Allowed() })
}

func (n *Network) bypassesProxy(r Route, addrs []netip.Addr) bool {
	return slices.ContainsFunc(addrs, func(addr netip.Addr) bool { return !n.Proxied(r.at(addr)) })
}

func (r Route) at(addr netip.Addr) netpolicy.Target {
	return netpolicy.Target{Host: netpolicy.Host{Addr: addr}, Port: r.Port, Protocol: r.Protocol}
}

// dialAddr connects to one admitted address of r.
func (n *Network) dialAddr(ctx context.Context, r Route, addr netip.Addr, othersRemain bool) (net.Conn, error) {
	if othersRemain {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, fallbackTimeout)
		defer cancel()
	}
	proxied := n.Proxied(r.Target) && n.Proxied(r.at(addr))
	switch endpoint := netip.AddrPortFrom(addr, r.Port); {
	case r.Via != nil:
		return n.dialVia(ctx, r, netpolicy.Host{Addr: addr})
	case r.Protocol == netpolicy.UDP && proxied:
		return nil, errNoUDP
	case r.Protocol == netpolicy.UDP:
		return n.dial(ctx, "udp", endpoint)
	case proxied:
		return n.proxy.connect(ctx, n, endpoint.String())
	default:
		return n.dial(ctx, "tcp", endpoint)
	}
}
