package netpolicy

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/net/publicsuffix"
)

// Description is a Policy as it is enforced, fit to show. It holds no header
// value and no password.
type Description struct {
	// Mode is what happens to a destination that Allow and Deny leave out.
	Mode  Mode     `json:"mode"`
	Allow []string `json:"allow,omitempty"`
	Deny  []string `json:"deny,omitempty"`
	// Passthrough hosts are relayed unread: only the name in the TLS handshake is checked.
	Passthrough []string            `json:"passthrough,omitempty"`
	Injections  []InjectionSummary  `json:"injections,omitempty"`
	DNSServers  []string            `json:"dnsServers,omitempty"`
	Proxy       string              `json:"proxy,omitempty"`
	Budget      Budget              `json:"budget,omitzero"`
	Operator    OperatorDescription `json:"operator,omitzero"`
	// Warnings are sentences about entries that do more or less than they seem to.
	Warnings []string `json:"warnings,omitempty"`
}

// InjectionSummary says what acts for the sandbox at one host.
type InjectionSummary struct {
	Host    string   `json:"host"`
	Headers []string `json:"headers,omitempty"`
	Secrets []string `json:"secrets,omitempty"`
	// Env is the guest's variable that holds a placeholder.
	Env string `json:"env,omitempty"`
}

// OperatorDescription is the Ceiling.
type OperatorDescription struct {
	Allow        []string `json:"allow,omitempty"`
	Deny         []string `json:"deny,omitempty"`
	AllowPrivate []string `json:"allowPrivate,omitempty"`
}

// Describe states the policy.
func (p *Policy) Describe() Description {
	d := Description{
		Mode:        p.mode,
		Allow:       p.allow.Strings(),
		Deny:        p.deny.Strings(),
		Passthrough: p.ceiling.passthrough.Strings(),
		Budget:      p.budget,
		Operator:    OperatorDescription{p.ceiling.allow.Strings(), p.ceiling.deny.Strings(), p.ceiling.exceptions.Strings()},
		Warnings:    p.warnings(),
	}
	if len(p.ceiling.allow) == 0 {
		d.Passthrough = append(d.Passthrough, p.passthrough.Strings()...)
	}
	for _, tr := range p.transforms {
		summary := InjectionSummary{Host: tr.scope.String(), Secrets: secretsIn(tr.headers)}
		for _, header := range tr.headers {
			summary.Headers = append(summary.Headers, header.Name)
		}
		d.Injections = append(d.Injections, summary)
	}
	for _, b := range p.bindings {
		summary := InjectionSummary{Host: b.scope.String(), Secrets: []string{b.Secret}, Env: b.Env}
		if b.Header != "" {
			summary.Headers = []string{b.Header}
		}
		d.Injections = append(d.Injections, summary)
	}
	for _, addr := range p.dnsServers {
		d.DNSServers = append(d.DNSServers, addr.String())
	}
	if p.proxy != nil {
		d.Proxy = p.proxy.Target.String()
	}
	return d
}

func (p *Policy) warnings() (warnings []string) {
	for _, r := range p.allow {
		t := Target{Host: Host{Name: r.name, Addr: r.prefix.Addr()}, Port: cmp.Or(r.port, 443), Protocol: cmp.Or(r.scheme, HTTPS)}
		switch {
		case r.wildcard && isPublicSuffix(r.name):
			warnings = append(warnings, fmt.Sprintf("%s covers sites that anyone can set up.", r))
		case !r.named() && r.prefix.Bits() >= 8 && !p.ceiling.Reachable(t.Addr) && !slices.ContainsFunc(p.ceiling.exceptions, func(e Rule) bool { return e.prefix.Overlaps(r.prefix) }):
			warnings = append(warnings, fmt.Sprintf("%s stays closed: only the operator can open host and private addresses, with --egress-allow-private.", r))
		case r.named() && !r.wildcard && !p.ceiling.decide(t).Allowed():
			warnings = append(warnings, fmt.Sprintf("%s is outside what the operator allows.", r))
		}
	}
	for _, scope := range p.injectionScopes() {
		t := Target{Host: Host{Name: scope.name, Addr: scope.prefix.Addr()}, Port: scope.port, Protocol: scope.scheme}
		if verdict := p.Decide(t); !scope.wildcard && !verdict.Allowed() && verdict.Reason != Unapproved {
			warnings = append(warnings, fmt.Sprintf("Headers are set for %s, but it is not allowed.", t.Entry()))
		}
		if scope.scheme == HTTP && !t.IsLoopback() {
			warnings = append(warnings, fmt.Sprintf("Headers for %s cross the network unencrypted.", scope))
		}
	}
	return warnings
}

func isPublicSuffix(name Name) bool {
	suffix, managed := publicsuffix.PublicSuffix(name.text)
	// An unknown single label, such as "internal", is nobody's to register.
	return name.IsZero() || suffix == name.text && (managed || strings.Contains(suffix, "."))
}
