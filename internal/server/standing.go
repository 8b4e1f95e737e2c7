package server

import (
	"context"
	"maps"
	"slices"

	"github.com/hutchbox/hutch/internal/sandbox"
)

// standingShares serves a private server's own shares, and leaves any other
// mount to the operator's rules.
type standingShares struct {
	byPath map[string]sandbox.Share
	others sandbox.Volumes
}

func (s standingShares) Share(ctx context.Context, project string, m sandbox.Mount) (sandbox.Mount, sandbox.Share, error) {
	if share, ok := s.byPath[m.Path]; ok && m.Host == share.Source {
		return m, share, nil
	}
	return s.others.Share(ctx, project, m)
}

// standingMounts lists the shares so that each comes after any that it lies in.
func standingMounts(byPath map[string]sandbox.Share) (mounts []sandbox.Mount) {
	for _, path := range slices.Sorted(maps.Keys(byPath)) {
		mounts = append(mounts, sandbox.Mount{Path: path, Host: byPath[path].Source, ReadOnly: byPath[path].ReadOnly})
	}
	return mounts
}
