// Package fault marks the errors whose text is meant for the caller, and says
// what kind each is. Any other error is internal: it is logged, not shown.
package fault

import (
	"errors"
	"fmt"
	"time"
)

// Kind is what a caller can branch on.
type Kind int

// The kinds of fault. Each front end maps them to its own codes in one place.
const (
	Internal        Kind = iota
	Invalid              // the request is wrong, or asks for something unsupported
	Unauthenticated      // no valid credential
	Forbidden            // a valid credential without the right
	NotFound             // absent, or owned by another project
	Conflict             // the object is in a state that refuses the request
	TooLarge             // past a stated size limit
	Quota                // past the project's quota or rate
	Busy                 // the host has no capacity now; worth retrying
	NoSpace              // the host's disk is at its reserve
	Damaged              // stored data failed its check or cannot be restored here
)

// Error is a fault with text that is safe to show to the caller.
type Error struct {
	Kind Kind
	// RetryAfter is how long the caller should wait, when waiting helps.
	RetryAfter time.Duration
	err        error
}

// New returns a fault whose text should name the cause and the fix.
// The format may wrap another error with %w.
func New(kind Kind, format string, args ...any) *Error {
	return &Error{Kind: kind, err: fmt.Errorf(format, args...)}
}

// After sets RetryAfter and returns e.
func (e *Error) After(wait time.Duration) *Error {
	e.RetryAfter = wait
	return e
}

func (e *Error) Error() string { return e.err.Error() }

func (e *Error) Unwrap() error { return errors.Unwrap(e.err) }

// KindOf returns the kind of the outermost fault in err's chain, or Internal.
func KindOf(err error) Kind {
	if f, ok := errors.AsType[*Error](err); ok {
		return f.Kind
	}
	return Internal
}
