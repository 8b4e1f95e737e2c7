package quota

import (
	"context"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/sandbox"
	"github.com/hutchbox/hutch/internal/size"
)

// Meter counts in memory, so that admitting a sandbox or a request does no I/O.
// It implements sandbox.Quotas, and is safe for concurrent use.
type Meter struct {
	store    Store
	settings Settings

	// writing keeps writes to the store in order. It is taken before mu.
	writing sync.Mutex

	mu       sync.Mutex
	accounts map[string]*account
	running  map[string]Run
	// interrupted holds the runs that the last server left going.
	interrupted map[string]Run
	// unwritten holds the changes to runs, in order.
	unwritten []Run

	stop       context.CancelFunc
	background sync.WaitGroup
}

type account struct {
	quota Quota
	use   Use
	// A limiter is nil where there is no limit.
	starts, requests *rate.Limiter
}

// Open loads the quotas. Close the meter before its store.
func Open(ctx context.Context, store Store, settings Settings) (*Meter, error) {
	m := &Meter{
		store: store, settings: settings,
		accounts: map[string]*account{}, running: map[string]Run{}, interrupted: map[string]Run{},
	}
	quotas, err := store.Quotas(ctx)
	if err != nil {
		return nil, err
	}
	for project, q := range quotas {
		m.accountLocked(project).set(q)
	}
	interrupted, err := store.EndRuns(ctx)
	// A server must start on a full disk, to be told what to delete.
	if err != nil && fault.KindOf(err) != fault.NoSpace {
		return nil, err
	}
	for _, run := range interrupted {
		m.interrupted[run.Sandbox] = run
	}
	background, stop := context.WithCancel(context.WithoutCancel(ctx))
	m.stop = stop
	m.background.Go(func() { m.keepWriting(background) })
	return m, nil
}

// Close stores what is still waiting. Runs that are going stay open, for the
// next server to take over.
func (m *Meter) Close() error {
	m.stop()
	m.background.Wait()
	return m.flush(context.Background(), true)
}

func (m *Meter) accountLocked(project string) *account {
	a := m.accounts[project]
	if a == nil {
		a = &account{}
		m.accounts[project] = a
	}
	return a
}

func (a *account) set(q Quota) {
	if q.StartsPerMinute != a.quota.StartsPerMinute {
		a.starts = limiter(q.StartsPerMinute, time.Minute)
	}
	if q.RequestsPerSecond != a.quota.RequestsPerSecond {
		a.requests = limiter(q.RequestsPerSecond, time.Second)
	}
	a.quota = q
}

// limiter allows n at once, and n in each period after that.
func limiter(n int, period time.Duration) *rate.Limiter {
	if n == 0 {
		return nil
	}
	return rate.NewLimiter(rate.Limit(float64(n)/period.Seconds()), n)
}

// take uses one of l's turns, or says how long it is until there is one.
func take(l *rate.Limiter) (wait time.Duration, ok bool) {
	if l == nil || l.Allow() {
		return 0, true
	}
	seconds := (1 - l.Tokens()) / float64(l.Limit())
	return max(time.Duration(seconds*float64(time.Second)), time.Millisecond), false
}

// Status returns a project's quota and what it uses now.
func (m *Meter) Status(project string) (Quota, Use) {
	m.mu.Lock()
	defer m.mu.Unlock()
	a := m.accountLocked(project)
	return a.quota, a.use
}

// Set replaces a project's quota. Sandboxes that are running stay.
func (m *Meter) Set(ctx context.Context, project string, q Quota) error {
	if err := q.check(); err != nil {
		return err
	}
	m.writing.Lock()
	defer m.writing.Unlock()
	if err := m.store.PutQuota(ctx, project, q); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.accountLocked(project).set(q)
	return nil
}

// Request counts one API call, or returns a fault.Quota.
func (m *Meter) Request(project string) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	a := m.accountLocked(project)
	if wait, ok := take(a.requests); !ok {
		return fault.New(fault.Quota, "project %q may make %d requests a second; slow down, or ask the operator to raise its quota",
			project, a.quota.RequestsPerSecond).After(wait)
	}
	return nil
}

// Admit counts a sandbox that is about to run, or returns a fault.Quota.
func (m *Meter) Admit(project, sandboxID string, l sandbox.Limits) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if _, ok := m.running[sandboxID]; ok {
		return nil
	}
	a := m.accountLocked(project)
	if err := a.fits(project, l); err != nil {
		return err
	}
	if wait, ok := take(a.starts); !ok {
		return fault.New(fault.Quota, "project %q may start %d sandboxes a minute; slow down, or ask the operator to raise its quota",
			project, a.quota.StartsPerMinute).After(wait)
	}
	m.startLocked(project, sandboxID, l, time.Now().UTC())
	return nil
}

func (a *account) fits(project string, l sandbox.Limits) error {
	const fix = "; kill or pause a sandbox, or ask the operator to raise its quota"
	switch most, use := a.quota.Max, a.use; {
	case most.Sandboxes > 0 && use.Sandboxes >= most.Sandboxes:
		return fault.New(fault.Quota, "project %q may run %d sandboxes at once and has %d"+fix, project, most.Sandboxes, use.Sandboxes)
	case most.CPUs > 0 && use.CPUs+l.CPUs > most.CPUs:
		return fault.New(fault.Quota, "project %q may use %d CPUs at once, has %d and asks for %d more"+fix, project, most.CPUs, use.CPUs, l.CPUs)
	case most.Memory > 0 && use.Memory+l.Memory > most.Memory:
		return fault.New(fault.Quota, "project %q may use %s of memory at once, has %s and asks for %s more"+fix,
			project, size.Bytes(most.Memory), size.Bytes(use.Memory), size.Bytes(l.Memory))
	}
	return nil
}

// Readmit counts a sandbox that kept running through a restart, whatever the quota.
func (m *Meter) Readmit(project, sandboxID string, l sandbox.Limits) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if _, ok := m.running[sandboxID]; ok {
		return
	}
	start := time.Now().UTC()
	if run, ok := m.interrupted[sandboxID]; ok {
		start = run.Start
	}
	m.startLocked(project, sandboxID, l, start)
}

func (m *Meter) startLocked(project, sandboxID string, l sandbox.Limits, start time.Time) {
	delete(m.interrupted, sandboxID)
	run := Run{Project: project, Sandbox: sandboxID, CPUs: l.CPUs, Memory: l.Memory, Start: start}
	m.running[sandboxID] = run
	m.accountLocked(project).use.add(run, 1)
	m.unwritten = append(m.unwritten, run)
}

// Release stops counting a sandbox. One that never ran leaves no record.
func (m *Meter) Release(sandboxID string, ran bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	run, ok := m.running[sandboxID]
	if !ok {
		return
	}
	delete(m.running, sandboxID)
	m.accountLocked(run.Project).use.add(run, -1)
	if run.End = time.Now().UTC(); !ran {
		run.End = run.Start.Add(-time.Nanosecond)
	}
	m.unwritten = append(m.unwritten, run)
}

func (u *Use) add(run Run, times int) {
	u.Sandboxes += times
	u.CPUs += times * run.CPUs
	u.Memory += int64(times) * run.Memory
}
