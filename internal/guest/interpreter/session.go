package interpreter

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"sync"
	"sync/atomic"
)

// identityVariable changes when a sandbox's memory becomes another sandbox's.
const identityVariable = "E2B_SANDBOX_ID"

// session is what the SDKs call a context: a language, a directory and the
// kernel that holds its variables. A kernel is started when it is needed.
type session struct {
	ID       string `json:"id"`
	Language string `json:"language"`
	Cwd      string `json:"cwd"`

	service   *Service
	isDefault bool
	// turn is held to use or start the kernel. waiting counts those who want it.
	turn    chan struct{}
	waiting atomic.Int32

	mu      sync.Mutex
	kernel  *kernel
	removed bool
}

// take waits for the session's turn. Call release if it returns true.
func (s *session) take(ctx context.Context) bool {
	s.waiting.Add(1)
	defer s.waiting.Add(-1)
	select {
	case s.turn <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}

func (s *session) release() { <-s.turn }

// stop ends the kernel without waiting for the turn. Its loss is no news to the
// next cell.
func (s *session) stop(reason *failure, remove bool) {
	s.mu.Lock()
	k := s.kernel
	s.kernel, s.removed = nil, s.removed || remove
	s.mu.Unlock()
	if k != nil {
		k.stop(reason)
	}
}

// warm makes sure that a kernel is running.
func (s *session) warm(ctx context.Context) error {
	if !s.take(ctx) {
		return ctx.Err()
	}
	defer s.release()
	_, err := s.live(func(*failure) {})
	return err
}

// live returns a running kernel. If the last one has died unseen, it first tells
// lost why. It needs the turn.
func (s *session) live(lost func(*failure)) (*kernel, error) {
	s.mu.Lock()
	k := s.kernel
	s.mu.Unlock()
	if k != nil && !k.dead() {
		return k, nil
	}
	if k != nil {
		lost(k.death())
		s.stop(nil, false)
	}
	k, err := s.spawn()
	if err == nil {
		if err = k.connect(); err != nil {
			s.stop(nil, false)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("the %s kernel did not start: %w", s.Language, err)
	}
	return k, nil
}

func (s *session) spawn() (*kernel, error) {
	claims := s.service.claims.Load()
	root, err := s.service.defaults.Caller("root")
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.removed {
		return nil, fmt.Errorf("context %s was removed", s.ID)
	}
	if s.kernel, err = spawnKernel(s.service.table, root, s.service.dir, s.Language, s.Cwd); err == nil {
		s.kernel.claims = claims
	}
	return s.kernel, err
}

// run runs code, with env for this once, after the cells that came before it.
func (s *session) run(ctx context.Context, code string, env map[string]string, out *stream) {
	if !s.take(ctx) {
		return
	}
	defer s.release()
	var notice string
	k, err := s.live(func(why *failure) { notice = why.Value })
	if err != nil {
		out.fail(&failure{Name: unexpectedEnd, Value: err.Error()})
		return
	}
	if ctx.Err() != nil {
		return
	}
	k.cells++
	out.begin(k.cells)
	if notice != "" {
		out.notice(notice)
	}
	changes := s.catchUp(k)
	changes.Once = env
	lost := k.run(ctx, cell{code: code, setup: changes, publish: out.publish, wanted: func() bool { return s.waiting.Load() > 0 }})
	if lost != nil && ctx.Err() == nil {
		out.fail(lost)
		s.stop(nil, false)
	}
}

// catchUp returns what k must do about the claims since its last cell. Doing it
// now, and not at the claim, keeps kernels off the path of a create.
func (s *session) catchUp(k *kernel) (changes setup) {
	claims := s.service.claims.Load()
	if claims == k.claims {
		return changes
	}
	env := s.service.defaults.As(k.user).Env(nil)
	changes.Set = map[string]string{}
	for name, value := range env {
		if old, had := k.env[name]; !had || old != value {
			changes.Set[name] = value
		}
	}
	for name := range k.env {
		if _, kept := env[name]; !kept {
			changes.Unset = append(changes.Unset, name)
		}
	}
	if env[identityVariable] != k.env[identityVariable] {
		changes.Seed = newSeed()
	}
	k.env, k.claims = env, claims
	return changes
}

func newSeed() int32 {
	var b [4]byte
	_, _ = rand.Read(b[:])
	return max(int32(binary.BigEndian.Uint32(b[:])>>1), 1)
}
