package egress

import (
	"context"
	"log/slog"
	"sync"
	"time"
)

// pruneInterval is also how long a record is spared while its sandbox is made.
const pruneInterval = time.Hour

// Store keeps one opaque record for each sandbox.
type Store interface {
	// LoadEgress returns nil if there is none.
	LoadEgress(ctx context.Context, sandboxID string) ([]byte, error)
	SaveEgress(ctx context.Context, sandboxID string, record []byte) error
	// PruneEgress removes those last saved before a time whose sandbox is gone.
	PruneEgress(ctx context.Context, before time.Time) error
}

type memoryStore struct{ records sync.Map }

func (m *memoryStore) LoadEgress(_ context.Context, id string) ([]byte, error) {
	value, _ := m.records.Load(id)
	data, _ := value.([]byte)
	return data, nil
}

func (m *memoryStore) SaveEgress(_ context.Context, id string, data []byte) error {
	m.records.Store(id, data)
	return nil
}

// PruneEgress cannot tell which sandboxes are gone, so it keeps all.
func (*memoryStore) PruneEgress(context.Context, time.Time) error { return nil }

// ledgers gives all who use a sandbox's ledger at once the same one: two runs
// overlap during a rollback.
type ledgers struct {
	store Store
	now   func() time.Time

	mu       sync.Mutex
	open     map[string]*ledger
	prunedAt time.Time
}

func newLedgers(store Store, now func() time.Time) *ledgers {
	if store == nil {
		store = new(memoryStore)
	}
	return &ledgers{store: store, now: now, open: map[string]*ledger{}}
}

// acquire returns a ledger that the caller must release.
func (ls *ledgers) acquire(ctx context.Context, id string) (l *ledger, err error) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if l = ls.open[id]; l == nil {
		if l, err = loadLedger(ctx, ls.store, id); err != nil {
			return nil, err
		}
		ls.open[id] = l
	}
	l.users++
	return l, nil
}

func (ls *ledgers) release(l *ledger) error {
	err := l.save()
	ls.mu.Lock()
	if l.users--; l.users == 0 {
		l.retire()
		delete(ls.open, l.id)
	}
	now := ls.now()
	due := now.Sub(ls.prunedAt) > pruneInterval
	if due {
		ls.prunedAt = now
	}
	ls.mu.Unlock()
	if due {
		if err := ls.store.PruneEgress(context.Background(), now.Add(-pruneInterval)); err != nil {
			slog.Warn("cannot remove the network records of old sandboxes", "error", err)
		}
	}
	return err
}
