// Package netpolicy parses egress rules and decides on them, with no I/O.
//
// A Spec is what a sandbox's owner states, a Ceiling is what the operator
// states, and Compile joins them into the Policy that the gateway consults.
package netpolicy

import (
	"fmt"
	"io"
	"log/slog"
)

// Spec is a sandbox's egress configuration as its owner stated it. The zero
// value states no policy, which leaves every public address open.
type Spec struct {
	// AllowOut holds entries in the forms that ParseRule takes. It beats DenyOut.
	AllowOut []string `json:"allowOut,omitempty"`
	// DenyOut holds addresses and CIDRs. AllTraffic denies all that is not allowed.
	DenyOut []string `json:"denyOut,omitempty"`
	// AllowInternet is nil if it was never set. False is the same as denying AllTraffic.
	AllowInternet *bool `json:"allowInternet,omitempty"`
	// DNSServers may be asked about allowed names. Nil and empty differ.
	DNSServers []string `json:"dnsServers,omitzero"`
	// Rules set headers on requests to the host in each key. They allow nothing.
	Rules map[string][]HostRule `json:"rules,omitempty"`
	// Proxy carries the sandbox's outbound TCP, after filtering.
	Proxy *Proxy `json:"proxy,omitempty"`

	Options `json:"options,omitzero"`
}

// AllTraffic in DenyOut covers both address families and every name.
const AllTraffic = "0.0.0.0/0"

// Options are the parts of a Spec that E2B's API has no field for.
type Options struct {
	Mode Mode `json:"mode,omitempty"`
	// Passthrough lists hosts whose TLS is relayed unread. It allows nothing.
	Passthrough []string `json:"passthrough,omitempty"`
	// Credentials act for the sandbox at the gateway. They allow nothing.
	Credentials []Credential `json:"credentials,omitempty"`
	Budget      Budget       `json:"budget,omitzero"`
}

// Mode says what happens to a destination that no entry lists.
type Mode string

// The modes. Without one, DenyOut and AllowInternet choose Open or Closed.
const (
	// Open allows it, unless AllTraffic is denied.
	Open Mode = "open"
	// Closed denies it.
	Closed Mode = "closed"
	// Ask holds it until a person decides.
	Ask Mode = "ask"
	// Learn allows and records it, unless AllTraffic is denied.
	Learn Mode = "learn"
)

// HostRule is one entry of Spec.Rules.
type HostRule struct {
	// Headers may hold "${e2b.secrets.NAME}".
	Headers map[string]Sensitive `json:"headers,omitempty"`
}

// Proxy is a SOCKS5 server.
type Proxy struct {
	// Address is host:port.
	Address  string    `json:"address"`
	Username string    `json:"username,omitempty"`
	Password Sensitive `json:"password,omitempty"`
	TLS      ProxyTLS  `json:"tls,omitzero"`
}

// ProxyTLS wraps the connection to a Proxy.
type ProxyTLS struct {
	Enabled bool `json:"enabled,omitempty"`
	// ServerName is the name to verify, if it is not the host of the address.
	ServerName string `json:"serverName,omitempty"`
	// CACert is PEM. It replaces the system's roots.
	CACert string `json:"caCert,omitempty"`
}

// Credential has the gateway put a secret into requests to one host, while the
// guest's variable holds only a placeholder.
type Credential struct {
	// Env is the guest's variable, and Secret the name of the stored secret.
	Env    string `json:"env"`
	Secret string `json:"secret"`
	// Host is a name, with any port, methods and path that ParseRule takes. It
	// means HTTPS unless it begins with "http://".
	Host string `json:"host"`
	// As is "bearer", "basic:USER" or "header:NAME", to send the secret that
	// way on every request. If it is empty, the secret goes in whichever usual
	// authentication header the guest sent.
	As string `json:"as,omitempty"`
}

// Budget caps what a sandbox may do over its whole life. Zero means no cap.
type Budget struct {
	// Requests counts HTTP requests, and one for each other flow.
	Requests int64 `json:"requests,omitempty"`
	// BytesSent counts what the gateway sends out for it.
	BytesSent int64 `json:"bytesSent,omitempty"`
	// SecretUses counts the requests that carry any one secret.
	SecretUses int64 `json:"secretUses,omitempty"`
}

// Sensitive is text that prints redacted. JSON keeps it, for the store: mask
// it before a Spec goes into a reply.
type Sensitive string

const redacted = "[redacted]"

// Format implements fmt.Formatter.
func (Sensitive) Format(f fmt.State, _ rune) { _, _ = io.WriteString(f, redacted) }

// LogValue implements slog.LogValuer.
func (Sensitive) LogValue() slog.Value { return slog.StringValue(redacted) }
