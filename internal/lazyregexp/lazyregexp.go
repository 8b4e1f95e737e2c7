// Package lazyregexp compiles a pattern when it is first used. One with a count
// such as {1,128} takes a fraction of a millisecond, which every command would
// otherwise pay as it starts.
package lazyregexp

import (
	"regexp"
	"sync"
)

// Regexp returns the compiled pattern.
type Regexp func() *regexp.Regexp

// New returns a Regexp that panics at its first use if pattern is malformed.
func New(pattern string) Regexp {
	return sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(pattern) })
}

// MatchString reports whether text has a match.
func (r Regexp) MatchString(text string) bool { return r().MatchString(text) }
