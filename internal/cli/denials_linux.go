package cli

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/netpolicy"
)

// report says what the gateway learned or denied.
func (r *runner) report(cmd *cobra.Command, sandbox *privateSandbox) {
	seen, err := client.Decode[apiv1.LearnedPolicy](sandbox.api.GetLearnedPolicy(cmd.Context(), sandbox.ID))
	if err != nil {
		notef(cmd, "cannot say what the network allowed and denied: %v", err)
		return
	}
	if !r.quiet {
		for _, line := range denialLines(seen.Denied) {
			notef(cmd, "%s", line)
		}
	}
	if netpolicy.Mode(r.network.mode) != netpolicy.Learn {
		return
	}
	if len(seen.AllowOut) == 0 {
		notef(cmd, "this run reached no host, so it needs no --allow")
	} else {
		notef(cmd, "the least policy that allows this run: %s", allowFlags(seen.AllowOut))
	}
}

// maxDenialLines keeps a guest from scrolling its own output away.
const maxDenialLines = 20

func denialLines(denied []apiv1.Denial) []string {
	var lines, allowable, private []string
	for _, d := range denied[:min(len(denied), maxDenialLines)] {
		times := ""
		if d.Count > 1 {
			times = fmt.Sprintf(" %d times", d.Count)
		}
		lines = append(lines, fmt.Sprintf("denied %s%s: %s", d.Entry, times, d.Reason))
		if d.Allowable && !slices.Contains(allowable, d.Entry) {
			allowable = append(allowable, d.Entry)
		}
		addr, err := netip.ParseAddrPort(d.Entry)
		if err == nil && netpolicy.Reason(d.Reason) == netpolicy.Banned && netpolicy.Classify(addr.Addr()).Nearby() {
			private = append(private, "--egress-allow-private "+shellQuote(d.Entry))
		}
	}
	if more := len(denied) - maxDenialLines; more > 0 {
		lines = append(lines, fmt.Sprintf("denied %d more", more))
	}
	if len(allowable) > 0 {
		lines = append(lines, "if you trust that, run again with: "+allowFlags(allowable))
	}
	if len(private) > 0 {
		lines = append(lines, "an address on your own network takes, besides --allow: "+strings.Join(private, " "))
	}
	return lines
}

func allowFlags(entries []string) string {
	var words []string
	for _, entry := range entries {
		words = append(words, "--allow", shellQuote(entry))
	}
	return strings.Join(words, " ")
}
