package server

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/google/renameio/v2"

	"github.com/hutchbox/hutch/internal/auth"
	"github.com/hutchbox/hutch/internal/sandbox"
)

const (
	keptFormat = 1
	keptFile   = "kept.json"
)

// Kept is the files of a private server's sandbox, saved for a later one.
type Kept struct {
	Format int `json:"format"`
	// Ref is the template that the first sandbox was made from, as it was named.
	Ref      string           `json:"ref"`
	Snapshot sandbox.Snapshot `json:"snapshot"`
}

// ReadKept returns what Keep last saved in dir, or nil.
func ReadKept(dir string) (*Kept, error) {
	text, err := os.ReadFile(filepath.Join(dir, keptFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil //nolint:nilnil // nothing kept is an answer
	}
	var kept Kept
	if err == nil {
		err = json.Unmarshal(text, &kept)
	}
	if kept.Format > keptFormat {
		return nil, fmt.Errorf("%s has format %d and this hutch reads up to %d; upgrade hutch", dir, kept.Format, keptFormat)
	}
	if err != nil {
		return nil, fmt.Errorf("reading the kept sandbox in %s: %w", dir, err)
	}
	return &kept, nil
}

// recallKept makes what an earlier private server kept into a snapshot of this one.
func (n *node) recallKept(ctx context.Context) error {
	if n.keep == "" {
		return nil
	}
	kept, err := ReadKept(n.keep)
	if kept != nil {
		n.recalled, _, err = n.store.Lifecycle(n.sealer).PutSnapshot(ctx, kept.Snapshot)
	}
	return err
}

// Keep saves a sandbox's files in EmbedOptions.Keep, in place of any that were
// there. pin is called first, with the root image that they will need. Calls
// must not overlap.
func (e *Embedded) Keep(ctx context.Context, id, ref string, pin func(image string) error) error {
	n := e.node
	snapshot, err := n.sandboxes.Snapshot(ctx, auth.DefaultProject, id, sandbox.SnapshotRequest{FilesOnly: true})
	if err != nil {
		return err
	}
	// The next run states its own variables, mounts and sizes.
	snapshot.Env, snapshot.Mounts, snapshot.Limits = nil, nil, sandbox.Limits{}
	text, err := json.Marshal(Kept{Format: keptFormat, Ref: ref, Snapshot: snapshot})
	if err == nil {
		err = pin(snapshot.Template.Root.Image)
	}
	if err == nil {
		err = renameio.WriteFile(filepath.Join(n.keep, keptFile), text, 0o600, renameio.WithTempDir(n.keep))
	}
	if err != nil {
		return errors.Join(err, n.sandboxes.DeleteSnapshot(ctx, auth.DefaultProject, snapshot.ID))
	}
	old := n.recalled
	if n.recalled = snapshot; old.ID == "" {
		return nil
	}
	// The old files go only once the new name is sure to outlive a power loss.
	dir, err := os.Open(n.keep)
	if err != nil {
		return err
	}
	if err := errors.Join(dir.Sync(), dir.Close()); err != nil {
		return err
	}
	return n.sandboxes.DeleteSnapshot(ctx, auth.DefaultProject, old.ID)
}

// Disk returns what a sandbox's own files take, outside its mounts, and may take.
func (e *Embedded) Disk(ctx context.Context, id string) (used, limit int64, err error) {
	samples, err := e.node.sandboxes.Metrics(ctx, auth.DefaultProject, id, time.Time{}, time.Time{})
	if err != nil || len(samples) == 0 {
		return 0, 0, cmp.Or(err, errors.New("the sandbox has not been measured"))
	}
	last := samples[len(samples)-1]
	return last.Usage.Disk, last.Limits.Disk, nil
}
