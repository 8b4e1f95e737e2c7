// Package audit is the host's record of what happened to each sandbox. It is
// also the source of a sandbox's logs.
package audit

import (
	"context"
	"time"
)

// Kind groups events.
type Kind string

// The kinds of event.
const (
	Lifecycle Kind = "lifecycle"
	Command   Kind = "command"
	File      Kind = "file"
	Network   Kind = "network"
	Secret    Kind = "secret"
	Approval  Kind = "approval"
	// Admin is a change to a project, key, quota or volume, or to the server.
	Admin Kind = "admin"
)

// Kinds lists every kind.
var Kinds = []Kind{Lifecycle, Command, File, Network, Secret, Approval, Admin}

// The actions that mark a gap. Their "action" field says which events are
// missing, and "count" how many.
const (
	// Dropped events came faster than the log takes them.
	Dropped = "dropped"
	// Trimmed events were the oldest of a sandbox that passed its size limit.
	Trimmed = "trimmed"
)

// Event is one thing that happened. It never holds a credential, a body, a
// header's value or a query string.
type Event struct {
	// Seq orders events, and Time and Key are filled in when it is recorded.
	Seq  int64     `json:"seq"`
	Time time.Time `json:"time"`
	// Key is the id of the API key that asked, if one did.
	Key     string `json:"key,omitempty"`
	Project string `json:"project"`
	Sandbox string `json:"sandbox,omitempty"`
	Kind    Kind   `json:"kind"`
	// Action is a word such as "create", "start", "upload", "allow" or "deny".
	Action string `json:"action"`
	// Fields may hold guest text: escape it before showing it to a person.
	Fields map[string]string `json:"fields,omitempty"`
}

// Recorder takes events. Record never waits for storage, and bounds the size
// and rate of what each sandbox adds, marking what it drops.
type Recorder interface {
	Record(ctx context.Context, e Event)
}

type keyContext struct{}

// WithKey marks ctx as acting for the API key with this id.
func WithKey(ctx context.Context, keyID string) context.Context {
	return context.WithValue(ctx, keyContext{}, keyID)
}

// KeyFrom returns the id that WithKey set, or "".
func KeyFrom(ctx context.Context) string {
	id, _ := ctx.Value(keyContext{}).(string)
	return id
}
