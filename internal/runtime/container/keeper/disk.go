package keeper

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/runtime/container/layer"
)

const (
	// diskDir is where a root server's file system for the layer goes.
	diskDir = bundleDir + "/disk"
	// upperName holds the upper directory of each of the machine's overlays. It is what a save holds.
	upperName = "upper"
)

// disk holds a machine's writable layer: a file system of the size that it may
// use, or else a folder in the store, which has no cap.
type disk struct {
	// path is valid while the machine starts, and top for as long as it lives.
	path   string
	top    *os.File
	capped bool

	mu sync.Mutex
	// size is what an uncapped disk held when last measured, good until stale.
	size  int64
	stale time.Time
}

func newDisk(id string, mount *os.File) (*disk, error) {
	d := &disk{path: diskDir, capped: mount != nil}
	if d.capped {
		err := attach(mount, diskDir)
		if err == nil {
			d.top, err = openDir(diskDir)
		}
		if err != nil {
			return nil, err
		}
	} else {
		scratch, err := newScratch(id)
		if err != nil {
			return nil, err
		}
		d.path, d.top = scratch.path, scratch.lock
	}
	return d, os.Mkdir(d.path+"/"+upperName, 0o755)
}

func (d *disk) withUpper(f func(dir int) error) error {
	raw, err := d.top.SyscallConn()
	if err != nil {
		return err
	}
	var upper int
	if closed := raw.Control(func(top uintptr) {
		upper, err = unix.Openat(int(top), upperName, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	}); closed != nil || err != nil {
		return errors.Join(closed, err)
	}
	defer unix.Close(upper)
	return f(upper)
}

func (d *disk) restore(saved *os.File) error {
	switch err := d.withUpper(func(dir int) error { return layer.Unpack(dir, saved) }); {
	case d.capped && errors.Is(err, unix.ENOSPC):
		return fault.New(fault.Invalid, "the saved files do not fit the sandbox's disk; ask for a larger one")
	case errors.Is(err, unix.EINVAL):
		return fault.New(fault.Conflict, "the saved files have owners that this user's sandboxes lack; give the user subordinate ids again (hutch doctor says how)")
	case err != nil:
		return fmt.Errorf("restoring the saved files: %w", err)
	}
	return nil
}

// save stops early if ctx ends.
func (d *disk) save(ctx context.Context, to *os.File) error {
	defer context.AfterFunc(ctx, func() { _ = to.Close() })()
	return d.withUpper(func(dir int) error { return layer.Pack(to, dir) })
}

func (d *disk) used() (int64, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	err := d.withUpper(func(dir int) (err error) {
		if d.capped {
			var stat unix.Statfs_t
			err = unix.Fstatfs(dir, &stat)
			d.size = int64(stat.Blocks-stat.Bfree) * stat.Bsize
		} else if began := time.Now(); began.After(d.stale) {
			d.size, err = layer.Size(dir)
			d.stale = time.Now().Add(4 * time.Since(began)) // many files must not keep the keeper busy
		}
		return err
	})
	return d.size, err
}

// remove empties even a capped disk, or unmounting it would write out all that is unwritten.
func (d *disk) remove() {
	if d == nil {
		return
	}
	if d.capped {
		_ = d.withUpper(layer.Clear)
		go d.top.Close()
	} else {
		_ = (&item{d.path, d.top}).remove()
	}
}
