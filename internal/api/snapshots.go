package api

import (
	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/sandbox"
)

func describeSnapshot(snapshot sandbox.Snapshot) apiv1.Snapshot {
	described := apiv1.Snapshot{
		SnapshotID: snapshot.Ref(), SandboxID: snapshot.Source, CreatedAt: snapshot.CreatedAt.UTC(),
		Memory: snapshot.Save.Parts.Memory, SizeBytes: snapshot.Save.Size,
	}
	if snapshot.Name != "" {
		described.Names = []string{snapshot.Project + "/" + snapshot.Ref()}
	}
	return described
}

func (s *server) createSnapshot(c *call) (reply, error) {
	body, err := decode[apiv1.NewSnapshot](c)
	if err != nil {
		return reply{}, err
	}
	snapshot, err := s.Sandboxes.Snapshot(c.ctx, c.key.Project, c.sandboxID(), sandbox.SnapshotRequest{Name: body.Name, FilesOnly: isFalse(body.Memory)})
	return created(describeSnapshot(snapshot)), err
}

func (s *server) listSnapshots(c *call) (reply, error) {
	p := c.params()
	q := sandbox.SnapshotQuery{Project: c.key.Project, Source: p.text("sandboxID"), Name: p.text("name"), Page: p.page()}
	if err := p.check(); err != nil {
		return reply{}, err
	}
	page, next, err := s.Sandboxes.Snapshots(c.ctx, q)
	c.setNextPage(next)
	return success(convert(page, describeSnapshot)), err
}

func (s *server) rollback(c *call) (reply, error) {
	body, err := decode[apiv1.RollbackOptions](c)
	if err != nil {
		return reply{}, err
	}
	if body.SnapshotID == "" {
		return reply{}, invalid("snapshotID is required")
	}
	box, err := s.Sandboxes.Rollback(c.ctx, c.key.Project, c.sandboxID(), sandbox.RollbackRequest{Snapshot: body.SnapshotID, FilesOnly: isFalse(body.Memory)})
	return success(s.handle(box)), err
}
