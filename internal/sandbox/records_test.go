package sandbox

import (
	"context"
	"encoding/json"
	"strings"
	"testing"
	"time"

	"github.com/hutchbox/hutch/internal/audit"
	"github.com/hutchbox/hutch/internal/netpolicy"
)

// recorder keeps the last record that was put, and ignores the rest.
type recorder struct {
	Store
	Quotas
	last Sandbox
}

func (r *recorder) PutSandbox(_ context.Context, s Sandbox, _ bool) error { r.last = s; return nil }
func (*recorder) AllSnapshots(context.Context) ([]Snapshot, error)        { return nil, nil }
func (*recorder) Admit(string, string, Limits) error                      { return nil }
func (*recorder) Release(string, bool)                                    {}
func (*recorder) Record(context.Context, audit.Event)                     {}

// managerOf returns a Manager that has no machines, and these paused sandboxes.
func managerOf(paused ...Sandbox) (*Manager, *recorder) {
	r := &recorder{}
	m := &Manager{opts: Options{Store: r, Quotas: r, Audit: r}, entries: map[string]*entry{}, runningIn: map[string]int{}, closing: context.Background()}
	m.pool = newPool(m)
	for _, s := range paused {
		s.State = Paused
		e := newEntry(s)
		m.entries[s.ID] = e
		e.release()
	}
	return m, r
}

func TestEndedRecordKeepsNoCredentials(t *testing.T) {
	const secret = "MARKER"
	m, records := managerOf(Sandbox{ID: "i", AccessToken: secret, TrafficToken: secret, Config: Config{
		Env: map[string]string{"A": secret}, Template: Template{Env: map[string]string{"B": secret}},
		Egress: netpolicy.Spec{
			Rules: map[string][]netpolicy.HostRule{"api.test": {{Headers: map[string]netpolicy.Sensitive{"Authorization": secret}}}},
			Proxy: &netpolicy.Proxy{Password: secret},
		},
	}})
	if err := m.Kill(t.Context(), "", "i"); err != nil {
		t.Fatal(err)
	}
	if stored, _ := json.Marshal(records.last); records.last.State != Ended || strings.Contains(string(stored), secret) {
		t.Fatalf("the record is %s", stored)
	}
}

func TestRetentionStartsAtThePauseAndNotAtAnEarlierDrain(t *testing.T) {
	start := time.Now()
	m, records := managerOf(Sandbox{ID: "i", Drained: true, PausedAt: start.Add(-48 * time.Hour), Deadline: start.Add(time.Hour)})
	if err := m.Pause(t.Context(), "", "i", false); err != nil || records.last.PausedAt.Before(start) {
		t.Fatalf("paused at %v (%v)", records.last.PausedAt, err)
	}
}

func TestImageOfAStartingSandboxIsInUse(t *testing.T) {
	m, _ := managerOf()
	var during InUse
	_, _ = m.spawn(t.Context(), "", Config{Template: Template{Root: Root{Image: "old"}}}, func([]Share) (*instance, error) {
		during, _ = m.InUse(t.Context())
		return nil, errClosing
	})
	if after, _ := m.InUse(t.Context()); !during.Images["old"] || len(after.Images) != 0 {
		t.Fatalf("in use while it started: %v; after it failed: %v", during.Images, after.Images)
	}
}
