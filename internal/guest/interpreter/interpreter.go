// Package interpreter serves E2B's code interpreter API on Jupyter kernels. It
// has no global state, so a sandbox that does not use it pays nothing.
package interpreter

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/hutchbox/hutch/internal/guest/account"
	"github.com/hutchbox/hutch/internal/guest/process"
)

// maxSessions is far more kernels than fit in a sandbox of the usual size.
const maxSessions = 256

var errTooManySessions = errors.New("this sandbox has too many contexts")

// Service holds a sandbox's contexts. It is safe for concurrent use.
type Service struct {
	table    *process.Table
	defaults *account.Defaults
	// dir holds the kernels' sources and sockets, and cwd is the default for contexts.
	dir, cwd string
	claims   atomic.Uint64

	mu sync.Mutex
	// sessions are in the order of their making.
	sessions []*session
}

// Start takes over dir, and returns once the Python kernel is warm. Kernels run
// as root, in the table, so they share the limits of commands.
func Start(table *process.Table, defaults *account.Defaults, dir string) (*Service, error) {
	caller, err := defaults.Caller("")
	if err != nil {
		return nil, err
	}
	if err := install(dir); err != nil {
		return nil, err
	}
	s := &Service{table: table, defaults: defaults, dir: dir, cwd: caller.Path("")}
	first := s.defaultSession(python)
	// The SDKs expect to find this one listed.
	s.defaultSession(javascript)
	return s, first.warm(context.Background())
}

// Claimed says that the sandbox's variables or identity may have changed.
func (s *Service) Claimed() { s.claims.Add(1) }

func (s *Service) defaultSession(language string) *session {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, found := range s.sessions {
		if found.isDefault && found.Language == language {
			return found
		}
	}
	made := s.add(language, s.cwd)
	made.isDefault = true
	return made
}

// add needs s.mu.
func (s *Service) add(language, cwd string) *session {
	made := &session{ID: newID(), Language: language, Cwd: cwd, service: s, turn: make(chan struct{}, 1)}
	s.sessions = append(s.sessions, made)
	return made
}

// create returns a new session whose kernel is running.
func (s *Service) create(ctx context.Context, language, cwd string) (*session, error) {
	s.mu.Lock()
	if len(s.sessions) >= maxSessions {
		s.mu.Unlock()
		return nil, fmt.Errorf("%w (%d); remove one first", errTooManySessions, maxSessions)
	}
	made := s.add(language, cwd)
	s.mu.Unlock()
	// A caller that has gone would never learn the id.
	if err := errors.Join(made.warm(ctx), ctx.Err()); err != nil {
		s.remove(made)
		return nil, err
	}
	return made, nil
}

func (s *Service) list() []*session {
	s.mu.Lock()
	defer s.mu.Unlock()
	return append([]*session{}, s.sessions...)
}

func (s *Service) remove(old *session) {
	s.mu.Lock()
	s.sessions = slices.DeleteFunc(s.sessions, func(other *session) bool { return other == old })
	s.mu.Unlock()
	old.stop(&failure{Name: unexpectedEnd, Value: "the context was removed while this cell ran"}, true)
}
