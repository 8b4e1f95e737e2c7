package egress

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/netpolicy"
)

const (
	recordFormat = 1
	// saveDelay is the most use that a crash of the server forgets.
	saveDelay  = time.Second
	maxDenials = 256
)

// record is the stored form of a ledger.
type record struct {
	Format int   `json:"format"`
	Usage  Usage `json:"usage"`
	// OverBytes is the byte budget that a send was refused for exceeding.
	OverBytes int64 `json:"overBytes,omitempty"`
	// Answers holds, by entry, what people decided for the sandbox's life.
	Answers map[string]bool `json:"answers,omitempty"`
	// Learned is sorted.
	Learned    []string `json:"learned,omitempty"`
	Denied     []Denial `json:"denied,omitempty"`
	Incomplete bool     `json:"incomplete,omitempty"`
}

// ledger is what the gateway knows of a sandbox from one run to the next.
type ledger struct {
	id    string
	store Store
	users int // guarded by ledgers.mu

	saving sync.Mutex // taken before mu
	mu     sync.Mutex
	record
	due *time.Timer // set while there is something to save
	// retired keeps a late count from overwriting the record of the next run.
	retired bool
}

func (l *ledger) retire() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.retired = true
	if l.due != nil {
		l.due.Stop()
		l.due = nil
	}
}

func (l *ledger) changedLocked() {
	if l.due == nil && !l.retired {
		l.due = time.AfterFunc(saveDelay, func() {
			if err := l.save(); err != nil {
				slog.Warn("cannot save a sandbox's network use", "sandbox", l.id, "error", err)
			}
		})
	}
}

func (l *ledger) save() error {
	l.saving.Lock()
	defer l.saving.Unlock()
	l.mu.Lock()
	if l.due == nil {
		l.mu.Unlock()
		return nil
	}
	l.due.Stop()
	l.due = nil
	data, err := json.Marshal(l.record)
	l.mu.Unlock()
	if err != nil {
		return err
	}
	return l.store.SaveEgress(context.Background(), l.id, data)
}

// exhausted names the budget, if any, that leaves no room for another request.
func (l *ledger) exhausted(budget netpolicy.Budget) netpolicy.Reason {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.exhaustedLocked(budget)
}

func (l *ledger) exhaustedLocked(budget netpolicy.Budget) netpolicy.Reason {
	switch {
	case budget.Requests > 0 && l.Usage.Requests >= budget.Requests:
		return overRequests
	case budget.BytesSent > 0 && max(l.Usage.BytesSent, l.OverBytes) >= budget.BytesSent:
		return overBytes
	}
	return ""
}

// charge counts one request to t that carries secrets, or returns a *denial.
func (s *session) charge(t netpolicy.Target, secrets []string) error {
	l, budget := s.ledger, s.policy.Load().Budget()
	l.mu.Lock()
	defer l.mu.Unlock()
	spent := l.exhaustedLocked(budget)
	for _, name := range secrets {
		if budget.SecretUses > 0 && l.Usage.SecretUses[name] >= budget.SecretUses {
			spent = overSecretUse
		}
	}
	if spent != "" {
		return &denial{t, netpolicy.Verdict{Reason: spent}}
	}
	l.countLocked(1, secrets)
	return nil
}

// refund undoes a charge for a request that was never sent.
func (l *ledger) refund(secrets []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.countLocked(-1, secrets)
}

func (l *ledger) countLocked(change int64, secrets []string) {
	l.Usage.Requests += change
	for _, name := range secrets {
		if l.Usage.SecretUses == nil {
			l.Usage.SecretUses = map[string]int64{}
		}
		l.Usage.SecretUses[name] += change
	}
	l.changedLocked()
}

// send counts size bytes, if they fit the budget.
func (l *ledger) send(size int, budget netpolicy.Budget) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.changedLocked()
	if budget.BytesSent > 0 && l.Usage.BytesSent+int64(size) > budget.BytesSent {
		l.OverBytes = budget.BytesSent
		return false
	}
	l.Usage.BytesSent += int64(size)
	return true
}

func (l *ledger) received(size int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.Usage.BytesReceived += int64(size)
	l.changedLocked()
}

func (l *ledger) answer(entry string) (allow, answered bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	allow, answered = l.Answers[entry]
	return allow, answered
}

// setAnswer returns once the answer is stored.
func (l *ledger) setAnswer(entry string, allow bool) error {
	l.mu.Lock()
	if len(l.Answers) >= netpolicy.MaxEntries {
		l.mu.Unlock()
		return fault.New(fault.TooLarge, "the answer holds only once, since the sandbox already has %d lasting ones; update its allow list instead", netpolicy.MaxEntries)
	}
	if l.Answers == nil {
		l.Answers = map[string]bool{}
	}
	l.Answers[entry] = allow
	l.changedLocked()
	l.mu.Unlock()
	return l.save()
}

func (l *ledger) learn(entry string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	at, known := slices.BinarySearch(l.Learned, entry)
	switch {
	case known:
		return
	case len(l.Learned) < netpolicy.MaxEntries:
		l.Learned = slices.Insert(l.Learned, at, entry)
	default:
		l.Incomplete = true
	}
	l.changedLocked()
}

func (l *ledger) denied(d Denial) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch at := slices.IndexFunc(l.Denied, func(known Denial) bool { return known.Entry == d.Entry && known.Reason == d.Reason }); {
	case at >= 0:
		l.Denied[at].Count++
	case len(l.Denied) < maxDenials:
		d.Count = 1
		l.Denied = append(l.Denied, d)
	default:
		l.Incomplete = true
	}
	l.changedLocked()
}

// Inherit starts a fork with what its parent has spent and been refused, so that
// it has no more rights. Call it before the fork's first Open.
func (g *Gateway) Inherit(ctx context.Context, parentID, forkID string) error {
	parent, err := g.ledgers.acquire(ctx, parentID)
	if err != nil {
		return err
	}
	data, err := parent.bequest()
	if err == nil && data != nil {
		err = g.ledgers.store.SaveEgress(ctx, forkID, data)
	}
	return errors.Join(err, g.ledgers.release(parent))
}

// bequest returns a fork's first record, or nil if that would be empty.
func (l *ledger) bequest() ([]byte, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	refusals := maps.Clone(l.Answers)
	maps.DeleteFunc(refusals, func(_ string, allow bool) bool { return allow })
	if l.Usage.Requests == 0 && len(refusals) == 0 {
		return nil, nil
	}
	return json.Marshal(record{Format: recordFormat, Usage: l.Usage, OverBytes: l.OverBytes, Answers: refusals})
}

func loadLedger(ctx context.Context, store Store, id string) (*ledger, error) {
	l := &ledger{id: id, store: store, record: record{Format: recordFormat}}
	data, err := store.LoadEgress(ctx, id)
	if err == nil && data != nil {
		err = json.Unmarshal(data, &l.record)
	}
	if l.Format > recordFormat {
		return nil, fault.New(fault.Damaged, "a newer hutch wrote this sandbox's network record; upgrade hutch")
	}
	if err != nil {
		return nil, fmt.Errorf("read the network record of %s: %w", id, err)
	}
	return l, nil
}
