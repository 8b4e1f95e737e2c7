// Package auth keeps projects and their API keys.
//
// A project owns objects, and a key has a role in one project. An operator's
// key also runs the server: it makes projects and their keys, sets quotas and
// drains. The data directory always holds one, for its owner.
package auth

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"time"

	"github.com/hutchbox/hutch/internal/fault"
)

// DefaultProject is made at first start and cannot be deleted.
const DefaultProject = "default"

// Role is what a key may do in its project.
type Role string

// The roles, each allowed all that the one before is.
const (
	// Read lists and describes. It is never given a token.
	Read Role = "read"
	// Use also makes, changes and ends sandboxes, snapshots, volumes and secrets.
	Use Role = "use"
	// Admin also manages keys and decides approvals.
	Admin Role = "admin"
)

var ranks = map[Role]int{Read: 1, Use: 2, Admin: 3}

// Allows reports whether r may do what needs the other role.
func (r Role) Allows(need Role) bool { return ranks[need] > 0 && ranks[r] >= ranks[need] }

func (r Role) check() error {
	if ranks[r] == 0 {
		return fault.New(fault.Invalid, "%.40q is not a role; use read, use or admin", string(r))
	}
	return nil
}

// Project owns objects. Its name is its id, and is never used twice.
type Project struct {
	Name      string
	CreatedAt time.Time
}

// Key describes an API key, whose text is not kept.
type Key struct {
	ID      string
	Project string
	// Name is a label.
	Name     string
	Role     Role
	Operator bool
	// Hash is the SHA-256 of the text, which is too random to need a slow hash.
	Hash string
	// Hint is the end of the text.
	Hint      string
	CreatedAt time.Time
}

// Store keeps projects and keys. Every change is durable when it returns.
type Store interface {
	// AddProject returns a fault.Conflict if the name is or was ever in use.
	AddProject(ctx context.Context, p Project) error
	// DeleteProject also deletes the project's keys.
	DeleteProject(ctx context.Context, name string, at time.Time) error
	Projects(ctx context.Context) ([]Project, error)
	AddKey(ctx context.Context, k Key) error
	DeleteKey(ctx context.Context, id string) error
	Keys(ctx context.Context) ([]Key, error)
}

func hash(text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:])
}
