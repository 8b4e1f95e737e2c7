package mcp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/lazyregexp"
)

// maxSnapshots bounds the disk that a model can take, which no quota counts.
const maxSnapshots = 10

// SnapshotName is the name of every snapshot that a session takes of a sandbox.
// The model's own name for each is its tag. They are garbage once it has ended.
func SnapshotName(sandboxID string) string { return "mcp-" + sandboxID }

var validTag = lazyregexp.New(`^[a-z0-9_.-]{1,64}$`)

type snapshotInput struct {
	Name string `json:"name,omitempty" jsonschema:"Letters, digits, '-', '_' and '.'. The default is 'latest'. Using a name again replaces that snapshot."`
}

type rollbackInput struct {
	Name string `json:"name,omitempty" jsonschema:"The snapshot's name. The default is the newest snapshot."`
}

// saved is a session's snapshots of its sandbox, newest first.
type saved []apiv1.Snapshot

func tagOf(snapshot apiv1.Snapshot) string {
	_, tag, _ := strings.Cut(snapshot.SnapshotID, ":")
	return tag
}

func (all saved) find(tag string) int {
	return slices.IndexFunc(all, func(snapshot apiv1.Snapshot) bool { return tagOf(snapshot) == tag })
}

func (all saved) String() string {
	tags := make([]string, len(all))
	for i, snapshot := range all {
		tags[i] = tagOf(snapshot)
	}
	return strings.Join(tags, ", ")
}

// withSnapshots runs work in the session's turn. It is not cut short for a
// cancellation, so that no snapshot appears after the sandbox has been discarded.
func (s *session) withSnapshots(ctx context.Context, work func(context.Context, saved) (*reply, error)) (answer *reply, err error) {
	err = s.inTurn(ctx, func() error {
		box, err := s.ready(ctx, briefCall)
		if err != nil {
			return err
		}
		all, err := client.Decode[saved](s.API.ListSnapshots(ctx, &apiv1.ListSnapshotsParams{SandboxID: &box.ID, Name: new(SnapshotName(box.ID))}))
		if err != nil {
			return err
		}
		ctx, cancel := lingering(s.life, grace)
		defer cancel()
		answer, err = work(ctx, all)
		return err
	})
	return answer, err
}

func (s *session) snapshot(ctx context.Context, in snapshotInput) (*reply, error) {
	tag := cmp.Or(strings.ToLower(strings.TrimSpace(in.Name)), "latest")
	if !validTag.MatchString(tag) {
		return nil, errors.New("name must be up to 64 letters, digits, '-', '_' and '.'")
	}
	return s.withSnapshots(ctx, func(ctx context.Context, all saved) (*reply, error) {
		if len(all) >= maxSnapshots && all.find(tag) < 0 {
			return nil, fmt.Errorf("a sandbox keeps %d snapshots; use one of these names again to replace it: %s", maxSnapshots, all)
		}
		request := apiv1.NewSnapshot{Name: SnapshotName(s.box.ID) + ":" + tag}
		made, err := client.Decode[apiv1.Snapshot](s.API.CreateSnapshot(ctx, s.box.ID, nil, request))
		if status := client.Status(err); status == http.StatusBadRequest || status == http.StatusConflict {
			// Its tier cannot save memory, or cannot just now.
			request.Memory = new(false)
			made, err = client.Decode[apiv1.Snapshot](s.API.CreateSnapshot(ctx, s.box.ID, nil, request))
		}
		if !made.Memory {
			return says("Saved the files alone as %s. A rollback to it ends every process.", tag), err
		}
		return says("Saved the files, processes and variables as %s.", tag), err
	})
}

func (s *session) rollback(ctx context.Context, in rollbackInput) (*reply, error) {
	return s.withSnapshots(ctx, func(ctx context.Context, all saved) (*reply, error) {
		at := 0
		if tag := strings.ToLower(strings.TrimSpace(in.Name)); tag != "" {
			at = all.find(tag)
		}
		if len(all) == 0 {
			return nil, errors.New("this sandbox has no snapshot; to start afresh, call end_sandbox")
		} else if at < 0 {
			return nil, fmt.Errorf("this sandbox has no snapshot named %.64q; it has %s", in.Name, all)
		}
		// The sandbox keeps its present policy and what it has spent of its budgets.
		to := all[at]
		err := client.Done(s.API.RollbackSandbox(ctx, s.box.ID, apiv1.RollbackOptions{SnapshotID: to.SnapshotID, Memory: &to.Memory}))
		if !to.Memory {
			if err == nil && s.Prepare != nil {
				err = s.Prepare(ctx, s.box.Sandbox)
			}
			return says("Rolled back to the files of %s. Every process has ended.", tagOf(to)), err
		}
		return says("Rolled back to %s.", tagOf(to)), err
	})
}
