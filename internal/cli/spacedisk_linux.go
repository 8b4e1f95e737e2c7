package cli

import (
	"context"
	"fmt"
	"time"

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
)

// overdrawn reports whether a disk has gone from start into its reserve.
func overdrawn(start, now *unix.Statfs_t, reserve size.Bytes) bool {
	free := func(disk *unix.Statfs_t) int64 { return int64(disk.Bavail) * disk.Bsize }
	return free(now) < min(int64(reserve), free(start)-byteAllowance) ||
		now.Files > 0 && now.Ffree < spareInodes && now.Ffree+inodeAllowance < start.Ffree
}

// guardDisk ends the sandbox if the disk runs short, since no limit of the
// server's covers the workspace's plain files. stop says whether it did.
func (s space) tend(ctx context.Context, p *privateSandbox, _ string, reserve size.Bytes) (stop func() error) {
	var start unix.Statfs_t
	if s.work == nil || unix.Statfs(s.layer, &start) != nil {
		return func() error { return nil }
	}
	stopped, verdict := make(chan struct{}), make(chan error, 1)
	go func() {
		defer close(verdict)
		tick := time.NewTicker(diskCheckEvery)
		defer tick.Stop()
		for {
			select {
			case <-stopped:
				return
			case <-tick.C:
			}
			var now unix.Statfs_t
			if unix.Statfs(s.layer, &now) == nil && overdrawn(&start, &now, reserve) && client.Done(p.api.KillSandbox(ctx, p.ID)) == nil {
				verdict <- fmt.Errorf("the run was ended because the disk is at its reserve of %s, or out of inodes; free some space, or lower disk-reserve", reserve)
				return
			}
		}
	}()
	return func() error {
		close(stopped)
		return <-verdict
	}
}
