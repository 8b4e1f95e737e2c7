package egress

import (
	"time"

	"github.com/spf13/pflag"
)

const defaultApprovalTimeout = 2 * time.Minute

// Settings are the operator's. No caller can loosen them. The zero value has
// the defaults.
type Settings struct {
	// AllowPrivate, Allow, Deny and Passthrough are a netpolicy.CeilingSpec.
	AllowPrivate, Allow, Deny, Passthrough []string
	// Hosts are static answers, each NAME=IP.
	Hosts []string
	// Proxy carries all outbound TCP, but for the destinations in NoProxy.
	Proxy   string
	NoProxy []string
	// Sites have no flag: `hutch run` finds them in what its user allows.
	Sites []Site
	// ApprovalTimeout is how long a request waits for a person.
	ApprovalTimeout time.Duration
}

// Flags declares the settings, with their defaults.
func (s *Settings) Flags(fs *pflag.FlagSet) {
	fs.StringSliceVar(&s.AllowPrivate, "egress-allow-private", nil, "lift the ban on host and private addresses for `CIDR[:PORT]`")
	fs.StringSliceVar(&s.Allow, "egress-allow", nil, "let no sandbox reach anything but `HOST[:PORT]` and the other entries given")
	fs.StringSliceVar(&s.Deny, "egress-deny", nil, "let no sandbox reach `HOST[:PORT]`, a name or CIDR")
	fs.StringSliceVar(&s.Passthrough, "egress-passthrough", nil, "relay TLS to `HOST` unread, for clients that pin certificates")
	fs.StringSliceVar(&s.Hosts, "egress-host", nil, "resolve a name to a fixed address: `NAME=IP`")
	fs.StringVar(&s.Proxy, "egress-proxy", "", "send outbound TCP through the http, https or socks5 proxy at `URL`")
	fs.StringSliceVar(&s.NoProxy, "egress-no-proxy", nil, "reach `HOST[:PORT]`, a name or CIDR, without the proxy")
	fs.DurationVar(&s.ApprovalTimeout, "egress-approval-timeout", defaultApprovalTimeout, "how long a request waits for approval before it is denied")
}
