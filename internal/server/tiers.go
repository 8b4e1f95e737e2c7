package server

import (
	"context"
	"maps"
	"slices"

	"github.com/hutchbox/hutch/internal/runtime/gvisor"
	"github.com/hutchbox/hutch/internal/sandbox"
)

// tiers opens each isolation tier that this hutch has.
var tiers = map[string]func(context.Context, *plan) (sandbox.Runtime, error){
	gvisor.Tier: func(ctx context.Context, p *plan) (sandbox.Runtime, error) {
		return gvisor.Open(ctx, gvisor.Options{Data: p.data, Live: p.live, Attached: p.private, Settings: p.settings.GVisor, Log: p.log})
	},
}

func tierNames() []string { return slices.Sorted(maps.Keys(tiers)) }
