package mcp

import (
	"cmp"
	"slices"

	"github.com/hutchbox/hutch/internal/apiv1"
)

// budgets are the limits that last one sandbox's life.
var budgets = []string{"hutch.max-requests", "hutch.max-secret-uses", "hutch.max-bytes-sent"}

// barToAnother says how a second sandbox would widen the network policy, if it
// would. A model can always bring about the end of the first.
func (s *session) barToAnother() string {
	switch {
	case slices.ContainsFunc(budgets, func(key string) bool { return s.Request.Metadata[key] != "" }):
		return "a new one would renew its network budget"
	case s.amended:
		return "a new one would lose what a person changed in its network policy"
	}
	return ""
}

// next says what follows the end of a sandbox.
func (s *session) next() string {
	if bar := s.barToAnother(); bar != "" {
		return bar + ", so only the user can start another, by reconnecting"
	}
	return "the next call gets a fresh one"
}

// keepsPolicy reports that a sandbox is known to have the rules that it was made with.
func keepsPolicy(box apiv1.SandboxDetail, request apiv1.NewSandbox) bool {
	has, asked := box.Network, cmp.Or(request.Network, &apiv1.Network{})
	return has != nil && box.AllowInternetAccess == nil && has.EgressProxy == nil && has.DNSServers == nil &&
		slices.Equal(has.AllowOut, asked.AllowOut) && slices.Equal(has.DenyOut, asked.DenyOut) &&
		// The record of one that has ended has no header rules.
		(len(has.Rules) == len(asked.Rules) || box.State == "ended")
}
