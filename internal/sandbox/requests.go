package sandbox

import (
	"time"

	"github.com/hutchbox/hutch/internal/netpolicy"
)

// CreateRequest asks for a new sandbox.
type CreateRequest struct {
	Project string
	// Template names a template or a snapshot.
	Template string
	// Tier and each field of Limits take their defaults when zero.
	Tier     string
	Limits   Limits
	Metadata map[string]string
	Env      map[string]string
	Egress   netpolicy.Spec
	Ingress  Ingress
	Mounts   []Mount
	Lifetime Lifetime
	// FilesOnly boots afresh on a snapshot's files, leaving its memory aside.
	FilesOnly bool
}

// ConnectRequest asks for a sandbox to be running.
type ConnectRequest struct {
	// Timeout is the least time that it must have left.
	Timeout time.Duration
	// FilesOnly boots a paused sandbox afresh on its saved files.
	FilesOnly bool
}

// SnapshotRequest asks for a snapshot of a running sandbox.
type SnapshotRequest struct {
	// Name is empty, "name" or "name:tag". Reusing one replaces its snapshot.
	Name      string
	FilesOnly bool
}

// RollbackRequest asks for a sandbox to become one of its snapshots again.
type RollbackRequest struct {
	Snapshot  string
	FilesOnly bool
}

// Forked is the outcome for one child of a fork.
type Forked struct {
	Sandbox Sandbox
	Err     error
}

// Query selects a page of one project's sandboxes, newest first.
type Query struct {
	Project string
	// States is empty for running and paused.
	States []State
	// Metadata pairs must all match.
	Metadata map[string]string
	// Template is a template's id or name.
	Template string
	// Search is part of the id, the template's name or the metadata.
	Search       string
	StartedAfter time.Time
	OldestFirst  bool
	Page
}

// SnapshotQuery selects a page of one project's snapshots, newest first.
type SnapshotQuery struct {
	Project string
	Source  string
	// Name is a name or id, with or without a tag.
	Name string
	Page
}

// Page asks for at most Limit items after Cursor, which an earlier page returned.
type Page struct {
	Limit  int
	Cursor string
}
