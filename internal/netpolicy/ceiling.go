package netpolicy

import (
	"fmt"
	"net/netip"
	"slices"
)

// Machine is what a Ceiling needs to know of the host that it protects.
type Machine interface {
	// Owns reports whether addr is on one of the host's interfaces.
	Owns(addr netip.Addr) bool
	// Serves reports whether hutch itself answers at t.
	Serves(t Target) bool
	// NamedOn reports whether hutch answers to some name on port.
	NamedOn(port uint16) bool
}

// CeilingSpec is the operator's policy, in the forms that ParseRule takes.
type CeilingSpec struct {
	// AllowPrivate lifts the fixed ban for some addresses. It allows nothing.
	AllowPrivate []string
	// Chosen are names and addresses, each with a port, that may be on this
	// machine or its own network. They allow nothing either.
	Chosen []string
	// Allow, unless empty, is all that any sandbox can reach.
	Allow []string
	// Deny beats everything. A name without a port is denied on every port.
	Deny []string
	// Passthrough lists hosts whose TLS is relayed unread for every sandbox.
	Passthrough []string
}

// Ceiling is what no sandbox's Spec can loosen.
type Ceiling struct {
	machine                                      Machine
	exceptions, chosen, allow, deny, passthrough Rules
}

// NewCeiling parses spec. An error names the setting that is wrong.
func NewCeiling(spec CeilingSpec, machine Machine) (c *Ceiling, err error) {
	c = &Ceiling{machine: machine}
	if c.exceptions, err = ParseRules("--egress-allow-private", spec.AllowPrivate); err != nil {
		return nil, err
	}
	if at := slices.IndexFunc(c.exceptions, Rule.beyondAddresses); at >= 0 {
		return nil, fmt.Errorf("--egress-allow-private entry %q: give an address or CIDR, such as 10.1.0.0/16 or 127.0.0.1:5432", c.exceptions[at])
	}
	if c.chosen, err = ParseRules("--allow", spec.Chosen); err != nil {
		return nil, err
	}
	if c.allow, err = ParseRules("--egress-allow", spec.Allow); err != nil {
		return nil, err
	}
	if c.deny, err = ParseRules("--egress-deny", spec.Deny); err != nil {
		return nil, err
	}
	if at := slices.IndexFunc(c.deny, Rule.Scoped); at >= 0 {
		return nil, fmt.Errorf("--egress-deny entry %q: deny a whole host or port, without methods or a path", c.deny[at])
	}
	if c.passthrough, err = parsePassthrough("--egress-passthrough", spec.Passthrough); err != nil {
		return nil, err
	}
	return c, nil
}

func parsePassthrough(list string, entries []string) (Rules, error) {
	rules, err := ParseRules(list, entries)
	for _, r := range rules {
		if !r.named() || r.name.IsZero() || r.Scoped() {
			return nil, fmt.Errorf("%s entry %q: give a host, such as example.com or *.example.com", list, r)
		}
	}
	return rules, err
}

// Guard applies the fixed ban and the operator's denials to t. It is the check
// for every address that hutch dials on a caller's behalf.
func (c *Ceiling) Guard(t Target) Verdict { return c.guard(t, c.chosen.Covers(t)) }

// guard is told whether t, or the name that led to it, is among the chosen.
func (c *Ceiling) guard(t Target, chosen bool) Verdict {
	class := c.classify(t.Host)
	if class != Public && (!chosen || !class.Nearby()) && !c.excepts(class, t.Addr, func(r Rule) bool { return r.coversEndpoint(t) }) {
		return Verdict{Reason: Banned, Class: class}
	}
	if c.machine.Serves(t) {
		return Verdict{Reason: OwnService}
	}
	if c.deny.Covers(t) || c.deniesEverything() {
		return Verdict{Reason: OperatorDenied}
	}
	return Verdict{Reason: Default}
}

// Reachable reports whether the fixed ban leaves any port of addr open.
func (c *Ceiling) Reachable(addr netip.Addr) bool {
	host := Host{Addr: addr}
	class := c.classify(host)
	return class == Public || class.Nearby() && c.chosen.coversHost(host) ||
		c.excepts(class, addr, func(r Rule) bool { return r.coversHost(host) })
}

func (c *Ceiling) classify(h Host) Class {
	if !h.Name.IsZero() {
		return Public
	}
	class := Classify(h.Addr)
	if class == Public && c.machine.Owns(h.Addr.Unmap()) {
		return Own
	}
	return class
}

// excepts reports whether an exception that covers addr lifts its ban. A
// metadata service opens only to an exception that names it alone.
func (c *Ceiling) excepts(class Class, addr netip.Addr, covers func(Rule) bool) bool {
	if class == Unspecified || class == Multicast || !addr.IsValid() {
		return false
	}
	return slices.ContainsFunc(c.exceptions, func(r Rule) bool {
		return covers(r) && (class != Metadata || r.prefix.IsSingleIP())
	})
}

func (c *Ceiling) deniesEverything() bool { return slices.ContainsFunc(c.deny, Rule.everything) }

func (r Rule) everything() bool {
	return r.prefix.Bits() == 0 && r.prefix.Addr().Is4() && r.port == 0
}

func (c *Ceiling) decide(t Target) Verdict {
	verdict := c.Guard(t)
	if verdict.Allowed() && len(c.allow) > 0 && c.allow.allowing(t, c.passthrough.Covers(t)) == nil {
		return Verdict{Reason: OperatorUnlisted}
	}
	return verdict
}

// resolves reports whether the operator lets name be looked up.
func (c *Ceiling) resolves(name Name) bool {
	host := Host{Name: name}
	// With no port, only the entries that deny every port match.
	if c.deny.Covers(Target{Host: host}) || c.deniesEverything() {
		return false
	}
	return len(c.allow) == 0 || c.allow.coversHost(host)
}
