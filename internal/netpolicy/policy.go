package netpolicy

import (
	"net/netip"
	"slices"
)

// Decide judges t. The operator comes first, then allow entries, then denied
// ranges, then the mode. A name that it allows must still pass Admit, once for
// each address that is dialled.
func (p *Policy) Decide(t Target) Verdict {
	if verdict := p.ceiling.decide(t); !verdict.Allowed() {
		return verdict
	}
	if rule := p.allow.allowing(t, p.PassesThrough(t)); rule != nil {
		return Verdict{Reason: Listed, Rule: rule}
	}
	switch {
	case p.deny.Covers(t):
		return Verdict{Reason: DeniedAddress}
	case p.mode == Open:
		return Verdict{Reason: Default}
	case p.mode == Learn && (t.Protocol != UDP || t.Name.IsZero()):
		return Verdict{Reason: Learning}
	case p.mode == Ask && t.Protocol != UDP:
		return Verdict{Reason: Unapproved}
	case t.Method != "" && p.allow.allowing(t.Connection(), false) != nil:
		return Verdict{Reason: OutOfScope}
	default:
		return Verdict{Reason: Unlisted}
	}
}

// Admit judges an address to which the name of t, an allowed target, resolved.
// A listed name beats the sandbox's denied ranges, but never the operator's.
func (p *Policy) Admit(t Target, addr netip.Addr) Verdict {
	resolved := Target{Host: Host{Addr: addr}, Port: t.Port, Protocol: t.Protocol}
	verdict := p.ceiling.guard(resolved, p.ceiling.chosen.Covers(t))
	if verdict.Allowed() && p.DependsOnAddress(t) && p.deny.Covers(resolved) && !p.allow.Covers(resolved) {
		return Verdict{Reason: DeniedAddress}
	}
	return verdict
}

// DependsOnAddress reports whether the sandbox's denied ranges apply to the
// addresses of t's name, which then cannot be left for a proxy to resolve.
func (p *Policy) DependsOnAddress(t Target) bool {
	return len(p.deny) > 0 && p.allow.allowing(t, p.PassesThrough(t)) == nil
}

// PassesThrough reports whether TLS to t is exempt from being read.
func (p *Policy) PassesThrough(t Target) bool {
	return p.ceiling.passthrough.Covers(t) || len(p.ceiling.allow) == 0 && p.passthrough.Covers(t)
}

// Inspects reports whether the gateway reads the requests on a connection to
// t, an HTTP or HTTPS target with a name.
func (p *Policy) Inspects(t Target) bool {
	if t.Protocol == HTTPS && p.PassesThrough(t) {
		return false
	}
	return p.mode != Open || len(p.ceiling.allow) > 0 || p.budget.Requests > 0 || p.Injects(t)
}

// LimitsRequests reports whether the sandbox or the operator has an entry that
// allows only some methods or paths at t's host and port.
func (p *Policy) LimitsRequests(t Target) bool {
	limits := func(r Rule) bool { return r.Scoped() && r.allows(t.Connection(), false) }
	return slices.ContainsFunc(p.allow, limits) || slices.ContainsFunc(p.ceiling.allow, limits)
}

// ReadsNames reports whether a connection to some address on port could be
// treated differently for the name that its first bytes carry.
func (p *Policy) ReadsNames(port uint16) bool {
	if isWebPort(port) && (p.mode == Ask || p.mode == Learn || p.budget.Requests > 0) {
		return true
	}
	return p.allow.NamesPort(port) || p.ceiling.allow.NamesPort(port) || p.ceiling.deny.NamesPort(port) ||
		p.injectionScopes().NamesPort(port) || p.ceiling.machine.NamedOn(port)
}

// ReadsAddress reports whether the gateway reads the HTTP requests to t even
// though they name no host.
func (p *Policy) ReadsAddress(t Target) bool {
	return slices.ContainsFunc(slices.Concat(p.allow, p.ceiling.allow, p.injectionScopes()), func(r Rule) bool {
		return r.readsAddress() && r.allows(t, false)
	})
}

// PrefersAddress reports whether a connection that the guest aimed at byAddr,
// and that names byName, is relayed to that address instead of to the name.
func (p *Policy) PrefersAddress(byName, byAddr Target) bool {
	address, name := p.Decide(byAddr), p.Decide(byName)
	switch {
	case address.Reason != Listed && address.Reason != Default:
		return false
	case name.Reason == OperatorDenied || name.Reason == OwnService:
		return false
	case name.Allowed() && (p.Injects(byName) || p.budget.Requests > 0):
		return false
	}
	return name.Reason != Listed || p.mode == Open
}

// Lookup is how the gateway answers a guest that asks for a name's address.
type Lookup int

// The ways to answer.
const (
	// StandIn is an address that means nothing outside the gateway. Nothing is
	// looked up, and a connection to it is judged by the name.
	StandIn Lookup = iota
	// StandInIfFound is the same, but the name is looked up to see that it exists.
	StandInIfFound
	// Resolve gives the name's own addresses.
	Resolve
)

// Lookup says how to answer a query for name.
func (p *Policy) Lookup(name Name) Lookup {
	host := Host{Name: name}
	if !p.ceiling.resolves(name) {
		return StandIn
	}
	// A sandbox that may reach the usual resolver could ask it anyway.
	reachesResolver := p.Decide(Target{Host: Host{Addr: defaultDNSServer}, Port: 53, Protocol: UDP}).Reason == Listed
	if p.mode != Open && !p.allow.coversHost(host) && !reachesResolver {
		return StandIn
	}
	// Raw TCP carries no name, so only the address can say which is meant.
	hasPort := func(r Rule) bool { return r.coversHost(host) && r.port != 0 }
	if p.mode == Ask || p.mode == Learn || slices.ContainsFunc(p.allow, hasPort) || slices.ContainsFunc(p.ceiling.allow, hasPort) ||
		p.ceiling.deny.coversHost(host) {
		return StandInIfFound
	}
	return Resolve
}

// DNSServer says how to treat queries that the guest sends to addr. If answer
// is set the gateway answers them, within the policy; if ask is set too, it
// puts its own question to addr and not to the host's resolver.
func (p *Policy) DNSServer(addr netip.Addr) (answer, ask bool) {
	server := Target{Host: Host{Addr: addr}, Port: 53, Protocol: UDP}
	if reason := p.Decide(server).Reason; reason == Listed || reason == Default {
		// Relayed queries would get past the operator's denied names.
		return slices.ContainsFunc(p.ceiling.deny, Rule.named), true
	}
	if p.dnsServers == nil {
		return addr == defaultDNSServer, false
	}
	return slices.Contains(p.dnsServers, addr), p.ceiling.decide(server).Allowed()
}

// Proxy returns the sandbox's proxy, or nil. The verdict is the operator's on it.
func (p *Policy) Proxy() (*ParsedProxy, Verdict) {
	if p.proxy == nil {
		return nil, Verdict{Reason: Default}
	}
	return p.proxy, p.ceiling.decide(p.proxy.Target)
}

// Budget returns the sandbox's caps.
func (p *Policy) Budget() Budget { return p.budget }

// Learns reports whether the owner asked for the least policy to be recorded.
func (p *Policy) Learns() bool { return p.learns }

// Names returns the exact names that the allow entries state.
func (p *Policy) Names() (names []Name) {
	for _, r := range slices.Concat(p.allow, p.ceiling.allow) {
		if r.named() && !r.wildcard {
			names = append(names, r.name)
		}
	}
	return names
}
