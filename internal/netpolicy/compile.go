package netpolicy

import (
	"crypto/x509"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/hutchbox/hutch/internal/fault"
)

// MaxEntries bounds each list in a Spec.
const MaxEntries = 2048

const maxDNSServers = 8

// defaultDNSServer is the resolver that programs written for E2B expect.
var defaultDNSServer = netip.AddrFrom4([4]byte{8, 8, 8, 8})

// Policy is a Spec under a Ceiling, ready to consult. It never changes.
type Policy struct {
	ceiling     *Ceiling
	mode        Mode // as enforced
	learns      bool
	allow       Rules
	deny        Rules // without AllTraffic
	passthrough Rules
	transforms  []transform
	bindings    []Binding
	dnsServers  []netip.Addr // nil unless stated
	proxy       *ParsedProxy
	budget      Budget
}

// Compile parses spec. Its error is a fault.Invalid that names the entry. It
// accepts a spec that asks for more than ceiling grants, so that a sandbox
// still resumes after the operator has tightened it; see Policy.Check.
func Compile(spec Spec, ceiling *Ceiling) (*Policy, error) {
	p := &Policy{ceiling: ceiling, budget: spec.Budget}
	for _, step := range []func(Spec) error{
		p.compileLists, p.compileInjections, p.compilePassthrough, p.compileDNS, p.compileProxy, p.checkBudget,
	} {
		if err := step(spec); err != nil {
			return nil, fault.New(fault.Invalid, "%w", err)
		}
	}
	return p, nil
}

func (p *Policy) compileLists(spec Spec) (err error) {
	if p.allow, err = ParseRules("allowOut", spec.AllowOut); err != nil {
		return err
	}
	if p.deny, err = ParseRules("denyOut", spec.DenyOut); err != nil {
		return err
	}
	if at := slices.IndexFunc(p.deny, Rule.beyondAddresses); at >= 0 {
		return fmt.Errorf("denyOut entry %q: only addresses and CIDRs can be denied; to limit names, deny %s and list them in allowOut", p.deny[at], AllTraffic)
	}
	deniesAll := slices.ContainsFunc(p.deny, Rule.everything) || spec.AllowInternet != nil && !*spec.AllowInternet
	p.deny = slices.DeleteFunc(p.deny, Rule.everything)

	p.mode = Open
	if spec.Mode != "" {
		if p.mode, err = ParseMode(string(spec.Mode)); err != nil {
			return err
		}
	} else if at := slices.IndexFunc(p.allow, Rule.named); at >= 0 && !deniesAll {
		return fmt.Errorf("allowOut entry %q: when specifying allowed domains, you must include ALL_TRAFFIC (%s) in denyOut to block all other traffic", p.allow[at], AllTraffic)
	}
	p.learns = p.mode == Learn
	if deniesAll && p.mode != Ask {
		p.mode = Closed
	}
	if slices.ContainsFunc(p.allow, Rule.everything) {
		p.mode, p.deny = Open, nil // allow beats deny
	}
	return nil
}

func (p *Policy) compilePassthrough(spec Spec) (err error) {
	if p.passthrough, err = parsePassthrough("passthrough", spec.Passthrough); err != nil {
		return err
	}
	return p.checkPassthrough(p.passthrough, "")
}

// checkPassthrough refuses what could work only if the gateway read a host's TLS.
func (p *Policy) checkPassthrough(passthrough Rules, whose string) error {
	for _, r := range passthrough {
		for _, scope := range p.injectionScopes() {
			if scope.scheme == HTTPS && r.overlaps(scope) {
				return fmt.Errorf("%spassthrough entry %q: the gateway cannot put headers or secrets into requests to %q without reading them; drop one of the two", whose, r, scope.host())
			}
		}
		for _, allow := range p.allow {
			if allow.Scoped() && allow.scheme != HTTP && r.overlaps(allow) {
				return fmt.Errorf("%spassthrough entry %q: the gateway cannot enforce %q without reading requests; drop one of the two", whose, r, allow)
			}
		}
	}
	return nil
}

func (p *Policy) compileDNS(spec Spec) error {
	if len(spec.DNSServers) > maxDNSServers {
		return fmt.Errorf("dnsServers has %d entries and may have %d", len(spec.DNSServers), maxDNSServers)
	}
	if spec.DNSServers != nil {
		p.dnsServers = []netip.Addr{}
	}
	for _, entry := range spec.DNSServers {
		addr, err := netip.ParseAddr(strings.TrimSpace(entry))
		if err != nil || !addr.Is4() {
			return fmt.Errorf("dnsServers entry %s: give an IPv4 address with no port", quote(entry))
		}
		p.dnsServers = append(p.dnsServers, addr)
	}
	return nil
}

// ParsedProxy is a Proxy whose parts have been checked.
type ParsedProxy struct {
	Proxy
	Target Target
	// Roots is nil for the system's.
	Roots *x509.CertPool
}

func (p *Policy) compileProxy(spec Spec) error {
	if spec.Proxy == nil {
		return nil
	}
	proxy := &ParsedProxy{Proxy: *spec.Proxy}
	host, port, err := ParseAuthority(strings.TrimSpace(proxy.Address))
	if err != nil || port == 0 {
		return fmt.Errorf("egressProxy.address %s: write host:port, with no scheme or user name", quote(hideUserinfo(proxy.Address)))
	}
	proxy.Target = Target{Host: host, Port: port, Protocol: TCP}
	switch tls := proxy.TLS; {
	case len(proxy.Username) > 255 || len(proxy.Password) > 255:
		return errors.New("egressProxy: a SOCKS5 username or password has at most 255 bytes")
	case proxy.Username == "" && proxy.Password != "":
		return errors.New("egressProxy.password needs a username")
	case !tls.Enabled && (tls.ServerName != "" || tls.CACert != ""):
		return errors.New("egressProxy.tls: serverName and caCert need enabled set to true")
	}
	if name := proxy.TLS.ServerName; name != "" {
		if _, err := ParseHost(name); err != nil {
			return fmt.Errorf("egressProxy.tls.serverName %s: %w", quote(name), err)
		}
	}
	if proxy.TLS.CACert != "" {
		proxy.Roots = x509.NewCertPool()
		if !proxy.Roots.AppendCertsFromPEM([]byte(strings.TrimPrefix(proxy.TLS.CACert, "\ufeff"))) {
			return errors.New("egressProxy.tls.caCert: give a PEM certificate, beginning with -----BEGIN CERTIFICATE-----")
		}
	}
	p.proxy = proxy
	return nil
}

func (p *Policy) checkBudget(Spec) error {
	if min(p.budget.Requests, p.budget.BytesSent, p.budget.SecretUses) < 0 {
		return errors.New("a budget cannot be negative; leave it out for no cap")
	}
	return nil
}

// Check returns a fault.Invalid if the policy has an option that the Ceiling
// keeps from taking effect.
func (p *Policy) Check() error {
	if err := p.checkPassthrough(p.ceiling.passthrough, "the operator's "); err != nil {
		return fault.New(fault.Invalid, "%w", err)
	}
	for _, r := range p.passthrough {
		if len(p.ceiling.allow) > 0 && !slices.ContainsFunc(p.ceiling.passthrough, r.overlaps) {
			return fault.New(fault.Invalid, "passthrough entry %q: this server limits what sandboxes reach, so only its operator can exempt a host, with --egress-passthrough", r)
		}
	}
	for _, addr := range p.dnsServers {
		if addr != defaultDNSServer && !p.ceiling.decide(Target{Host: Host{Addr: addr}, Port: 53, Protocol: UDP}).Allowed() {
			return fault.New(fault.Invalid, "dnsServers entry %q: this server does not let sandboxes reach that address", addr)
		}
	}
	if p.proxy != nil && !p.ceiling.decide(p.proxy.Target).Allowed() {
		return fault.New(fault.Invalid, "egressProxy.address %q: this server does not let sandboxes reach it; use a public address, or ask the operator for --egress-allow-private", p.proxy.Target)
	}
	return nil
}
