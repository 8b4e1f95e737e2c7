package server

import (
	"context"
	"errors"
	"io/fs"
	"os"

	"github.com/hutchbox/hutch/internal/build"
	"github.com/hutchbox/hutch/internal/store"
)

func (n *node) openBuilds(context.Context) error {
	n.builds = build.New(build.Options{
		Settings: n.settings.Build, Data: n.data, Catalog: n.templates, Sandboxes: n.sandboxes,
		DiskReserve: n.settings.Sandbox.DiskReserve, IsSnapshot: n.isSnapshot, Log: n.log,
	})
	return nil
}

// isSnapshot asks the data directory's database even in a private server, since
// the templates that it builds outlive it.
func (n *node) isSnapshot(ctx context.Context, project, name string) (bool, error) {
	if !n.private {
		return n.store.HasSnapshot(ctx, project, name)
	}
	if _, err := os.Stat(n.data.Database()); errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	db, err := store.Open(ctx, n.data.Database())
	if err != nil {
		return false, err
	}
	defer func() { _ = db.Close() }()
	return db.HasSnapshot(ctx, project, name)
}
