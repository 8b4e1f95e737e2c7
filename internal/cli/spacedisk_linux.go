package cli

import (
	"context"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/size"
)

const (
	diskCheckEvery = 100 * time.Millisecond
	spareInodes    = 4096
	// The allowances are what a run may still use on a disk that was short already.
	byteAllowance  = 32 * size.MiB
	inodeAllowance = 1024
	// slack is how far a run that starts past its limit may still grow.
	slack = size.MiB

	measureEvery = 5 * time.Second
	settleTime   = 2 * time.Second
	// restFactor is how many times as long as a chore took it then waits.
	restFactor = 30
)

func freeBytes(disk *unix.Statfs_t) int64 { return int64(disk.Bavail) * disk.Bsize }

// overdrawn reports whether a disk has gone from start into its reserve.
func overdrawn(start, now *unix.Statfs_t, reserve size.Bytes) bool {
	return freeBytes(now) < min(int64(reserve), freeBytes(start)-byteAllowance) ||
		now.Files > 0 && now.Ffree < spareInodes && now.Ffree+inodeAllowance < start.Ffree
}

// tend watches the disk, and saves what a named run installs, until stop. That
// says why it ended the sandbox, if it did.
func (s space) tend(ctx context.Context, p *privateSandbox, ref string, reserve size.Bytes) (stop func() error) {
	if s.work == nil {
		return func() error { return nil }
	}
	running, cancel := context.WithCancel(ctx)
	var tasks errgroup.Group
	tasks.Go(func() error {
		full := s.guardDisk(running, p, reserve)
		if full != nil && client.Done(p.api.KillSandbox(ctx, p.ID)) != nil {
			return nil // it had ended anyway
		}
		return full
	})
	if s.work.Named {
		tasks.Go(func() error {
			s.keepInstalls(running, p, ref)
			return nil
		})
	}
	return func() error {
		cancel()
		return tasks.Wait()
	}
}

// pause reports whether ctx lasted for d.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}

// guardDisk returns once the sandbox must end, since no limit of the server's
// covers the workspace's plain files, or else with ctx.
func (s space) guardDisk(ctx context.Context, p *privateSandbox, reserve size.Bytes) error {
	var start, now unix.Statfs_t
	if unix.Statfs(s.layer, &start) != nil {
		return nil
	}
	meter := diskMeter{measure: s.work.Usage, used: s.used, free: freeBytes(&start), due: time.Now().Add(measureEvery)}
	var limit int64
	for pause(ctx, diskCheckEvery) {
		if unix.Statfs(s.layer, &now) != nil {
			continue
		}
		if overdrawn(&start, &now, reserve) {
			return fmt.Errorf("the run was ended because the disk is at its reserve of %s, or out of inodes; free some space, or lower disk-reserve", reserve)
		}
		if limit == 0 {
			_, limit, _ = p.server.Disk(ctx, p.ID)
		}
		// A run that comes back too large may still delete files.
		if limit > 0 && meter.exceeds(max(limit, s.used+slack), freeBytes(&now)) {
			return fmt.Errorf("the run was ended because its changes to the workspace passed %s; give it a larger --disk", size.Bytes(limit))
		}
	}
	return nil
}

// diskMeter follows the size of a tree. Walking it is slow, so in between it
// goes by how much the whole disk has filled.
type diskMeter struct {
	measure func() (bytes int64, whole bool)
	// used and free are from the last walk, and due is when the next is.
	used, free int64
	due        time.Time
	// rested is when a walk may next be made early.
	rested time.Time
}

func (m *diskMeter) exceeds(limit, free int64) bool {
	began, guess := time.Now(), m.used+m.free-free
	if began.Before(m.rested) || guess <= limit && began.Before(m.due) {
		return false
	}
	used, whole := m.measure()
	if !whole {
		used = max(used, guess)
	}
	took := time.Since(began)
	m.used, m.free, m.rested, m.due = used, free, began.Add(2*took), began.Add(max(measureEvery, restFactor*took))
	return used > limit
}

// keepInstalls saves the sandbox's own files each time that their size has
// changed and then settled, so that a crash loses only the latest.
func (s space) keepInstalls(ctx context.Context, p *privateSandbox, ref string) {
	var saved, last int64
	for wait := settleTime; pause(ctx, wait); {
		wait = settleTime
		used, _, err := p.server.Disk(ctx, p.ID)
		if err == nil && used == last && used != saved {
			began := time.Now()
			// The save at the end reports a failure that lasts.
			if p.server.Keep(context.WithoutCancel(ctx), p.ID, ref, s.work.PinImage) == nil {
				saved = used
			}
			wait = max(settleTime, restFactor*time.Since(began))
		}
		last = used
	}
}
