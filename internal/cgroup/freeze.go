package cgroup

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// Only cgroup v2's freezer is used. A process that v1's has frozen cannot be
// killed, and would hang a shutdown.

// WithFreezer lets the groups of a v1 tree be frozen, if the host mounts the v2
// hierarchy too. It moves the keeper there, which takes some milliseconds.
func (t Tree) WithFreezer(keeper, uid, gid int) Tree {
	base := spareUnified()
	name, err := treeName(keeper)
	if t.Unified || base == "" || err != nil {
		return t
	}
	dir := filepath.Join(base, name)
	if mkdir(dir) == nil && errors.Join(write(dir, "cgroup.procs", keeper), handOver(dir, uid, gid), handOver(filepath.Join(dir, "cgroup.procs"), uid, gid)) == nil {
		t.Freezer = dir
	}
	return t
}

// spareUnified returns this process's v2 cgroup, if it may make others there
// and the controllers are on v1.
func spareUnified() string {
	own, err := locate(os.Getpid())
	if err != nil || own.Freezer == "" || unix.Access(filepath.Join(own.Freezer, "cgroup.procs"), unix.W_OK) != nil {
		return ""
	}
	return own.Freezer
}

// CanFreeze reports whether groups are frozen by the kernel, and not by signals.
func (p place) CanFreeze() bool { return p.freezer() != "" }

// PredictFreezer returns what CanFreeze would for a tree with WithFreezer.
func PredictFreezer() bool {
	own, err := locate(os.Getpid())
	if err == nil && own.Unified {
		own, _ = predictV2(own)
		return own.CanFreeze()
	}
	return spareUnified() != ""
}

func (p place) freezer() string {
	if p.Unified {
		return p.Dirs[cpuacct]
	}
	return p.Freezer
}

// Freeze stops every process of a native group. With no freezer it signals the
// tracked process and its descendants, which can arrange to be woken.
func (g *Group) Freeze(ctx context.Context) error {
	frozen := g.stopFamily
	if dir := g.freezer(); dir != "" {
		if err := write(dir, "cgroup.freeze", 1); err != nil {
			return err
		}
		frozen = func() bool {
			events, _ := readTable(dir, "cgroup.events")
			return events.sum("frozen") > 0
		}
	}
	for wait := 200 * time.Microsecond; !frozen(); wait = min(2*wait, 50*time.Millisecond) {
		select {
		case <-ctx.Done():
			return fmt.Errorf("the processes did not stop: %w", ctx.Err())
		case <-time.After(wait):
		}
	}
	return nil
}

// stopFamily signals whatever still runs, and reports whether nothing did.
// Parents stop first and go on last, so none sees a child stopped.
func (g *Group) stopFamily() bool {
	still := true
	eachInFamily(g.meter.tracked(), func(pid int) {
		stat, err := readProcess(pid)
		// One that waits for a child of vfork takes no signal until that child runs.
		if err != nil || stat.stopped || stat.zombie && stat.threads <= 1 || (stat.waiting || stat.zombie) && slices.Contains(g.stopped, pid) {
			return
		}
		if still = false; unix.Kill(pid, unix.SIGSTOP) == nil && !slices.Contains(g.stopped, pid) {
			g.stopped = append(g.stopped, pid)
		}
	})
	return still
}

// Thaw undoes Freeze. The two must not run at once.
func (g *Group) Thaw() error {
	if dir := g.freezer(); dir != "" {
		return write(dir, "cgroup.freeze", 0)
	}
	// A pid may have passed to another machine's process meanwhile.
	family := map[int]bool{}
	eachInFamily(g.meter.tracked(), func(pid int) { family[pid] = true })
	for _, pid := range slices.Backward(g.stopped) {
		if family[pid] {
			_ = unix.Kill(pid, unix.SIGCONT)
		}
	}
	g.stopped = nil
	return nil
}
