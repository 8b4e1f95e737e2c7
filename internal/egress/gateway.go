// Package egress is the gateway: it decides every flow that leaves a sandbox.
package egress

import (
	"context"
	"net"
	"net/netip"

	"github.com/hutchbox/hutch/internal/audit"
	"github.com/hutchbox/hutch/internal/egress/ca"
	"github.com/hutchbox/hutch/internal/link"
	"github.com/hutchbox/hutch/internal/netpolicy"
	"github.com/hutchbox/hutch/internal/sandbox"
)

// Secrets holds the values that the gateway injects.
type Secrets interface {
	// Reveal returns the current value, or a fault.NotFound.
	Reveal(ctx context.Context, project, name string) (string, error)
}

// Config is what a Gateway is made from.
type Config struct {
	Settings Settings
	// Keys is the directory that holds the certificate authority.
	Keys    string
	Audit   audit.Recorder
	Secrets Secrets
}

// Gateway implements sandbox.Gateway. For now it refuses every flow.
type Gateway struct{ authority *ca.Authority }

// New makes the certificate authority if it is missing.
func New(config Config) (*Gateway, error) {
	authority, err := ca.Open(config.Keys)
	return &Gateway{authority}, err
}

// CA returns the PEM certificate that guests must trust.
func (g *Gateway) CA() []byte { return g.authority.PEM() }

// Check returns a fault.Invalid if spec is malformed.
func (g *Gateway) Check(_ context.Context, _ string, spec netpolicy.Spec) error {
	_, err := netpolicy.Compile(spec, nil)
	return err
}

// Env returns the variables that hold a sandbox's placeholders.
func (g *Gateway) Env(string, netpolicy.Spec) map[string]string { return nil }

// Protect keeps sandboxes from reaching hutch itself.
func (g *Gateway) Protect(string) error { return nil }

// Open starts deciding for one run of one sandbox.
func (g *Gateway) Open(context.Context, string, string, netpolicy.Spec) (sandbox.Egress, error) {
	return refuser{}, nil
}

type refuser struct{}

func (refuser) TCP(context.Context, *link.TCPFlow)                 {}
func (refuser) UDP(netip.AddrPort) func(context.Context, net.Conn) { return nil }
func (refuser) Update(context.Context, netpolicy.Spec) error       { return nil }
func (refuser) Close() error                                       { return nil }
