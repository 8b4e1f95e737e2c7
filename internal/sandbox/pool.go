package sandbox

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hutchbox/hutch/internal/saves"
)

const (
	// refillDelay lets a new sandbox's first command have the CPU to itself.
	refillDelay = 150 * time.Millisecond
	// refillPatience is the longest that a command which is still running adds to that.
	refillPatience = time.Second
	// shelfLife is how long an unused shelf keeps its machines.
	shelfLife = 10 * time.Minute
	// refillBackoff is the pause after a failed refill.
	refillBackoff = 10 * time.Second
)

// pool supplies unclaimed machines: a ready one if it has one, else one
// restored from the template's memory snapshot, its seed.
type pool struct {
	m *Manager
	// seeds is nil if every machine boots afresh.
	seeds *saves.Store
	wake  chan struct{}
	// newest is the run that began last.
	newest atomic.Pointer[run]

	mu       sync.Mutex
	shelves  map[string]*shelf
	lastTake time.Time
}

// shelf is the pool's stock for one recipe. Its other fields are guarded by pool.mu.
type shelf struct {
	key    string
	recipe recipe
	// origin is the shelf that has the seed: this one or, if this is for sharing
	// machines, the one for the others.
	origin *shelf

	seed  *seed
	ready []*instance
	// wanted grows with use, so a template used once does not fill a shelf.
	wanted   int
	lastUsed time.Time
	// permanent keeps the shelf stocked even while it is unused.
	permanent bool
	retryAt   time.Time
}

func newPool(m *Manager) *pool {
	return &pool{m: m, shelves: map[string]*shelf{}, wake: make(chan struct{}, 1)}
}

// Warm prepares a template at its default sizes and keeps its shelf stocked.
// It returns once a machine has been made from it.
func (m *Manager) Warm(ctx context.Context, t Template) error {
	if err := m.begin(); err != nil {
		return err
	}
	defer m.work.Done()
	limits, err := m.opts.Settings.limits(Limits{}, t)
	if err != nil {
		return err
	}
	p := m.pool
	s := p.shelfFor(recipe{runtime: m.opts.Runtimes[0], template: t, limits: limits})
	in, err := p.make(ctx, s)
	if err != nil {
		return err
	}
	p.mu.Lock()
	for _, other := range p.shelves {
		other.permanent = other.permanent && other.recipe.template.ID != t.ID
	}
	s.permanent, s.wanted = true, m.opts.Settings.Pool
	p.mu.Unlock()
	p.stock(s, in)
	p.nudge()
	return nil
}

func (p *pool) shelfFor(r recipe) *shelf {
	key := r.key(p.m.opts.Gateway.CA())
	p.mu.Lock()
	defer p.mu.Unlock()
	plain := r
	plain.sharing = false
	s := p.useLocked(key, plain, nil)
	if r.sharing {
		s = p.useLocked(key+"-sharing", r, s)
	}
	return s
}

func (p *pool) useLocked(key string, r recipe, origin *shelf) *shelf {
	s := p.shelves[key]
	if s == nil {
		s = &shelf{key: key, recipe: r}
		s.origin = cmp.Or(origin, s)
		p.shelves[key] = s
	}
	s.lastUsed = time.Now()
	return s
}

// take returns an unclaimed machine, and whether it was waiting.
func (p *pool) take(ctx context.Context, r recipe) (in *instance, hit bool, err error) {
	if p.seeds == nil {
		in, err = p.m.start(ctx, r, Origin{}, nil, 0)
		return in, false, err
	}
	s := p.shelfFor(r)
	defer p.nudge()
	p.mu.Lock()
	s.wanted = min(s.wanted+1, p.m.opts.Settings.Pool)
	p.lastTake = time.Now()
	p.mu.Unlock()
	for in = p.pop(s); in != nil; in = p.pop(s) {
		if in.usable() {
			return in, true, nil
		}
		p.m.destroy(in)
	}
	in, err = p.make(ctx, s)
	return in, false, err
}

func (p *pool) pop(s *shelf) *instance {
	p.mu.Lock()
	defer p.mu.Unlock()
	return s.pop()
}

func (s *shelf) pop() *instance {
	if len(s.ready) == 0 {
		return nil
	}
	in := s.ready[0]
	s.ready[0] = nil
	s.ready = s.ready[1:]
	return in
}

// make restores a machine for a caller. A seed is only a cache: one that
// cannot be had or used costs a boot, not the request.
func (p *pool) make(ctx context.Context, s *shelf) (*instance, error) {
	sd, err := p.seedFor(ctx, s.origin)
	if errors.Is(err, errUnsaved) {
		return p.m.start(ctx, s.recipe, Origin{}, nil, 0)
	}
	if err != nil {
		return nil, err
	}
	t, err := p.m.admission.admit(ctx, s.recipe.limits.Memory, sd.size)
	if err != nil {
		return nil, err
	}
	in, err := p.restore(ctx, t, s, sd)
	if err != nil && ctx.Err() == nil && s.recipe.runtime.SavesMemory() {
		return p.m.start(ctx, s.recipe, Origin{}, nil, 0)
	}
	return in, err
}

// stock shelves a machine, or destroys it if it is not wanted.
func (p *pool) stock(s *shelf, in *instance) {
	p.mu.Lock()
	keep := p.shelves[s.key] == s && len(s.ready) < s.wanted
	if keep {
		s.ready = append(s.ready, in)
	}
	p.mu.Unlock()
	if !keep {
		p.m.destroy(in)
	}
}

func (p *pool) nudge() {
	select {
	case p.wake <- struct{}{}:
	default:
	}
}

// refill restocks the shelves, one machine at a time, while callers leave the
// host alone.
func (p *pool) refill(ctx context.Context) {
	var again <-chan time.Time
	for ctx.Err() == nil {
		select {
		case <-ctx.Done():
			return
		case <-p.wake:
		case <-again:
		}
		again = nil
		if wait, more := p.refillOne(ctx); more {
			again = time.After(wait)
		}
	}
}

// refillOne says when to come back, if there may be more to do.
func (p *pool) refillOne(ctx context.Context) (wait time.Duration, more bool) {
	s, sd, wait, overBudget := p.neediest()
	if s == nil {
		return 0, false
	}
	if wait > 0 {
		return wait, true
	}
	if overBudget && !p.evict(s) {
		return 0, false
	}
	t := p.m.admission.admitSpare(s.recipe.limits.Memory, sd.size)
	if t == nil {
		return refillDelay, true
	}
	in, err := p.restore(ctx, t, s, sd)
	if err != nil {
		p.mu.Lock()
		s.retryAt = time.Now().Add(refillBackoff)
		p.mu.Unlock()
		return 0, true
	}
	if s.recipe.runtime.SavesMemory() && p.m.admission.demand.Load() == 0 {
		in.rehearse(ctx)
	}
	p.stock(s, in)
	return 0, true
}

// neediest picks the most recently used shelf that is short and has a seed.
func (p *pool) neediest() (s *shelf, sd *seed, wait time.Duration, overBudget bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	total := 0
	for _, c := range p.shelves {
		total += len(c.ready)
		short := len(c.ready) < c.wanted && c.origin.seed.made() && time.Now().After(c.retryAt)
		if short && (s == nil || c.lastUsed.After(s.lastUsed)) {
			s = c
		}
	}
	if s == nil {
		return nil, nil, 0, false
	}
	if 2*len(s.ready) >= s.wanted-1 { // else a steady trickle of creates would empty it
		since := time.Since(p.lastTake)
		wait = refillDelay - since
		if r := p.newest.Load(); wait <= 0 && since < refillPatience && r != nil && r.door.idle() == 0 {
			wait = refillDelay / 3
		}
	}
	return s, s.origin.seed, wait, total >= p.m.opts.Settings.poolBudget()
}

// evict destroys one ready machine from the least recently used shelf, which
// must have been used before forShelf if that is given.
func (p *pool) evict(forShelf *shelf) bool {
	p.mu.Lock()
	var oldest *shelf
	for _, s := range p.shelves {
		if len(s.ready) > 0 && (oldest == nil || s.lastUsed.Before(oldest.lastUsed)) {
			oldest = s
		}
	}
	if oldest == nil || forShelf != nil && !oldest.lastUsed.Before(forShelf.lastUsed) {
		p.mu.Unlock()
		return false
	}
	in := oldest.pop()
	p.mu.Unlock()
	p.m.destroy(in)
	return true
}

// clear removes the shelves that gone selects, with their machines.
func (p *pool) clear(gone func(*shelf) bool) {
	var spare []*instance
	p.mu.Lock()
	for key, s := range p.shelves {
		if gone(s) || gone(s.origin) {
			spare = append(spare, s.ready...)
			s.ready = nil
			delete(p.shelves, key)
		}
	}
	p.mu.Unlock()
	var wg sync.WaitGroup
	for _, in := range spare {
		wg.Go(func() { p.m.destroy(in) })
	}
	wg.Wait()
}

func (p *pool) empty() { p.clear(func(*shelf) bool { return true }) }

func (p *pool) clearUnused() {
	p.clear(func(s *shelf) bool {
		return !s.permanent && !s.origin.seed.making() && time.Since(s.lastUsed) > shelfLife
	})
	p.nudge()
}

// images lists the root images that the shelves need.
func (p *pool) images() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	var names []string
	for _, s := range p.shelves {
		names = append(names, s.recipe.template.Root.Image)
	}
	return names
}
