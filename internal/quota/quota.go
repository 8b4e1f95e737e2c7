// Package quota limits what each project may run and how fast it may ask, and
// keeps the record of what it ran.
package quota

import (
	"context"
	"errors"
	"time"

	"github.com/spf13/pflag"

	"github.com/hutchbox/hutch/internal/fault"
)

// Use is what a project's running sandboxes add up to, by their limits.
type Use struct {
	Sandboxes, CPUs int
	Memory          int64
}

// Quota is a project's allowance. A zero field is no limit.
type Quota struct {
	Max Use
	// StartsPerMinute counts creates, forked children and resumes.
	StartsPerMinute   int
	RequestsPerSecond int
}

func (q Quota) check() error {
	if min(q.Max.Sandboxes, q.Max.CPUs, q.StartsPerMinute, q.RequestsPerSecond) < 0 || q.Max.Memory < 0 {
		return fault.New(fault.Invalid, "a quota cannot be negative; use 0 for no limit")
	}
	return nil
}

// Run is one stretch of time for which a sandbox ran.
type Run struct {
	Project, Sandbox string
	CPUs             int
	Memory           int64
	// End is zero while it runs.
	Start, End time.Time
}

// RunQuery selects the runs that overlap a period, in order of start.
type RunQuery struct {
	// Project is ignored if AllProjects is set.
	Project     string
	AllProjects bool
	// Since is included and Until is not.
	Since, Until time.Time
}

// Store keeps quotas and runs.
type Store interface {
	Quotas(ctx context.Context) (map[string]Quota, error)
	// PutQuota is durable when it returns.
	PutQuota(ctx context.Context, project string, q Quota) error
	// PutRuns adds or replaces runs, deletes those that end before they start,
	// and notes that every run without an end was still going at now.
	PutRuns(ctx context.Context, runs []Run, now time.Time) error
	// EndRuns ends each run without an end at the last time that PutRuns noted,
	// and returns those.
	EndRuns(ctx context.Context) ([]Run, error)
	// Runs returns at most limit runs that come after the given one.
	Runs(ctx context.Context, q RunQuery, after Run, limit int) ([]Run, error)
	// ExpireRuns deletes the runs that ended before a time.
	ExpireRuns(ctx context.Context, before time.Time) error
}

// Settings are the operator's choices for the usage record.
type Settings struct{ Retention time.Duration }

// Flags sets the defaults and declares the flags.
func (s *Settings) Flags(fs *pflag.FlagSet) {
	fs.DurationVar(&s.Retention, "usage-retention", 400*24*time.Hour, "how long the record of each sandbox's running time is kept; 0 keeps it for ever")
}

// Validate names a setting that cannot work.
func (s *Settings) Validate() error {
	if s.Retention < 0 {
		return errors.New("--usage-retention cannot be negative; 0 keeps the record for ever")
	}
	return nil
}
