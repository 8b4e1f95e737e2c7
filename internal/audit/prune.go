package audit

import (
	"context"
	"errors"
	"log/slog"
	"time"
)

const (
	pruneEvery = time.Minute
	// measureAfter is how much a source adds before its stored size is checked.
	measureAfter = 256 << 10
	// forgetAfter is how long a silent source's allowance is remembered.
	forgetAfter = 20 * time.Minute
)

func (l *Log) keepPruning(ctx context.Context) {
	tick := time.NewTicker(pruneEvery)
	defer tick.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
		}
		if err := l.Prune(ctx, time.Now()); err != nil && ctx.Err() == nil {
			slog.Error("cannot prune the audit log", "error", err)
		}
	}
}

// Prune applies the retention and the size limit as of now. The log calls it by
// itself every minute.
func (l *Log) Prune(ctx context.Context, now time.Time) error {
	errs := []error{l.writeQueue(ctx)}
	if l.settings.Retention > 0 {
		errs = append(errs, l.store.ExpireEvents(ctx, now.Add(-l.settings.Retention)))
	}
	for _, source := range l.grownSources(now) {
		deleted, err := l.store.TrimEvents(ctx, source, int64(l.settings.Max))
		errs = append(errs, err)
		if deleted > 0 {
			l.mu.Lock()
			l.markLocked(source, Trimmed, deleted)
			l.mu.Unlock()
		}
	}
	return errors.Join(errs...)
}

// grownSources returns the sources to measure, and forgets the silent ones.
func (l *Log) grownSources(now time.Time) []Source {
	l.mu.Lock()
	defer l.mu.Unlock()
	var grown []Source
	for source, a := range l.sources {
		if a.unmeasured >= measureAfter && l.settings.Max > 0 && source.Sandbox != "" {
			grown = append(grown, source)
			a.unmeasured = 0
		}
		if now.Sub(a.used) > forgetAfter && a.limiter.TokensAt(now) >= float64(a.limiter.Burst()) {
			delete(l.sources, source)
		}
	}
	return grown
}
