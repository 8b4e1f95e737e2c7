package egress

import (
	"context"
	"maps"
	"slices"

	"github.com/hutchbox/hutch/internal/netpolicy"
)

// Report is a sandbox's network contract as enforced, and what it has done under it.
type Report struct {
	Policy netpolicy.Description `json:"policy"`
	Usage  Usage                 `json:"usage"`
	// Approved and Refused are the entries that people settled for its life.
	Approved []string `json:"approved,omitempty"`
	Refused  []string `json:"refused,omitempty"`
	// Learned is the least allow list that covers what it reached in learn mode.
	Learned []string `json:"learned,omitempty"`
	Denied  []Denial `json:"denied,omitempty"`
	// Incomplete means that Learned or Denied grew past its limit.
	Incomplete bool `json:"incomplete,omitempty"`
}

// Usage is what counts against a netpolicy.Budget, over a sandbox's life.
type Usage struct {
	Requests      int64 `json:"requests"`
	BytesSent     int64 `json:"bytesSent"`
	BytesReceived int64 `json:"bytesReceived"`
	// SecretUses is by the secret's name.
	SecretUses map[string]int64 `json:"secretUses,omitempty"`
}

// Denial is a destination that was denied, and how often.
type Denial struct {
	Entry  string           `json:"entry"`
	Reason netpolicy.Reason `json:"reason"`
	// Allowable means that adding Entry to the allow list would lift it.
	Allowable bool  `json:"allowable"`
	Count     int64 `json:"count"`
}

// Report describes a sandbox in any state. The caller has checked that the
// project owns it.
func (g *Gateway) Report(ctx context.Context, _, sandboxID string, spec netpolicy.Spec) (Report, error) {
	policy, err := netpolicy.Compile(spec, g.ceiling)
	if err != nil {
		return Report{}, err
	}
	l, err := g.ledgers.acquire(ctx, sandboxID)
	if err != nil {
		return Report{}, err
	}
	report := l.report()
	report.Policy = policy.Describe()
	return report, g.ledgers.release(l)
}

func (l *ledger) report() Report {
	l.mu.Lock()
	defer l.mu.Unlock()
	report := Report{Usage: l.Usage, Learned: slices.Clone(l.Learned), Denied: slices.Clone(l.Denied), Incomplete: l.Incomplete}
	report.Usage.SecretUses = maps.Clone(l.Usage.SecretUses)
	for _, entry := range slices.Sorted(maps.Keys(l.Answers)) {
		if l.Answers[entry] {
			report.Approved = append(report.Approved, entry)
		} else {
			report.Refused = append(report.Refused, entry)
		}
	}
	return report
}
