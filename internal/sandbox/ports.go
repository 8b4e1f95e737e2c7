package sandbox

import (
	"context"

	"github.com/hutchbox/hutch/internal/link"
	"github.com/hutchbox/hutch/internal/netpolicy"
)

// Templates finds what sandboxes are made from.
type Templates interface {
	// Resolve returns the template that ref names for project. It waits, as
	// long as ctx allows, for one that is being built or pulled; past that it
	// returns a fault.Busy that says so. An unknown ref is fault.NotFound.
	Resolve(ctx context.Context, project, ref string) (Template, error)
	// Revision returns the present revision of t's root, which differs from
	// t.Revision when the host's own files have changed under it.
	Revision(t Template) (string, error)
}

// Volumes approves mounts and finds their host directories.
type Volumes interface {
	// Share checks that project may use m, at creation and again at each
	// resume. It returns m with VolumeID set, and its share without a Name.
	Share(ctx context.Context, project string, m Mount) (Mount, Share, error)
}

// Gateway decides every flow that leaves a sandbox.
type Gateway interface {
	// CA returns the PEM certificate that guests must trust. It never changes.
	CA() []byte
	// Check returns a fault.Invalid if the gateway cannot enforce spec.
	Check(ctx context.Context, project string, spec netpolicy.Spec) error
	// Open starts deciding for one run of one sandbox.
	Open(ctx context.Context, project, sandboxID string, spec netpolicy.Spec) (Egress, error)
}

// Egress is the gateway's session with one run of one sandbox.
type Egress interface {
	link.Handler
	// Update replaces the policy and returns once the flows that it revokes are
	// closed. On error the old policy stands.
	Update(ctx context.Context, spec netpolicy.Spec) error
	// Close ends every flow.
	Close() error
}
