package sandbox

import (
	"context"
	"time"

	"github.com/hutchbox/hutch/internal/fault"
)

// pauseRetry is how soon a sandbox that could not be paused at its deadline is
// tried again. It keeps running meanwhile.
const pauseRetry = 15 * time.Second

// Kill ends a running or paused sandbox and removes all that it had.
func (m *Manager) Kill(ctx context.Context, project, id string) error {
	return m.change(ctx, project, id, func(ctx context.Context, e *entry) error {
		return m.end(ctx, e, EndKilled)
	})
}

func (m *Manager) end(ctx context.Context, e *entry, reason EndReason) error {
	was, r := e.sandbox(), m.runOf(e)
	s := was
	s.State, s.EndReason, s.Deadline = Ended, reason, time.Now()
	s.Machine, s.Save, s.Drained = "", Save{}, false
	// What is kept for the record needs no credentials.
	s.AccessToken, s.TrafficToken, s.Env = "", "", nil
	if err := m.commit(ctx, e, s, nil); err != nil {
		// A full disk must not make a sandbox immortal, least of all the one
		// that filled it. Removing it may make room for the record.
		if was.State == Paused && fault.KindOf(err) != fault.NoSpace {
			return err
		}
		m.publish(e, s, nil)
		defer func() { m.tidy("record the end of "+s.ID, m.opts.Store.PutSandbox(ctx, s, true)) }()
	}
	m.note(ctx, &s, "end", "reason", string(reason))
	m.opts.Quotas.Release(s.ID, true)
	if r != nil {
		m.finish(r)
	}
	m.discard(was.Save)
	return nil
}

// SetTimeout moves a running sandbox's deadline to d from now, nearer or further.
func (m *Manager) SetTimeout(ctx context.Context, project, id string, d time.Duration) error {
	return m.change(ctx, project, id, func(ctx context.Context, e *entry) error {
		s := e.sandbox()
		if !s.ticking() {
			return isPaused(fault.NotFound, id)
		}
		if d != 0 { // zero means now
			if err := m.opts.Settings.checkTimeout(d); err != nil {
				return err
			}
		}
		s.Deadline = time.Now().Add(d)
		if err := m.commit(ctx, e, s, m.runOf(e)); err != nil {
			return err
		}
		m.note(ctx, &s, "timeout", "deadline", s.Deadline.UTC().Format(time.RFC3339))
		return nil
	})
}

// expireIn has e's deadline looked at after d. The caller holds e's turn.
func (m *Manager) expireIn(e *entry, d time.Duration) {
	// Timers stand still while the host sleeps, so none is set for long.
	e.timer = time.AfterFunc(min(d, 5*time.Minute), func() { _ = m.inTurn(m.closing, e, m.expire) })
}

// expire kills or pauses a sandbox whose deadline has passed.
func (m *Manager) expire(ctx context.Context, e *entry) (err error) {
	s := e.sandbox()
	if !s.ticking() {
		return nil
	}
	e.stopTimer()
	if left := time.Until(s.Deadline.Round(0)); left > 0 {
		m.expireIn(e, left)
		return nil
	}
	if s.Lifetime.PauseOnTimeout {
		err = m.pause(ctx, e, s.Lifetime.PauseFilesOnly, "timeout")
	} else {
		err = m.end(ctx, e, EndTimeout)
	}
	if err != nil && e.record.Load().ticking() {
		m.opts.Log.Warn("could not stop a sandbox at its deadline; will try again", "sandbox", s.ID, "error", err)
		m.expireIn(e, pauseRetry)
	}
	return err
}
