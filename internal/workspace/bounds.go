package workspace

import (
	"fmt"
	"io/fs"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/size"
)

const (
	// maxFreeBytes bounds what one command reads that cost the sandbox no disk.
	maxFreeBytes = 4 * size.GiB
	// spareDisk is what a copy of a large file must leave free.
	spareDisk = 256 * size.MiB
	largeFile = size.MiB
)

var errTooSparse = fmt.Errorf("the run's files have over %s of holes and repeated hard links", size.Bytes(maxFreeBytes))

// freeBytes counts the holes and the further names of the sandbox's files, with
// which it could keep the host reading and copying for days.
type freeBytes struct {
	spent  int64
	linked map[uint64]bool
}

// spend accounts for reading a file, or says that it must not be read.
func (f *freeBytes) spend(info fs.FileInfo) error {
	if info == nil || !info.Mode().IsRegular() || info.Size() > maxFileSize {
		return nil // it will not be read
	}
	st := info.Sys().(*syscall.Stat_t)
	cost := max(st.Size-st.Blocks*512, 0)
	if f.linked[st.Ino] {
		cost = st.Size
	}
	if f.spent+cost > maxFreeBytes && (cost > 0 || f.spent > maxFreeBytes) {
		return errTooSparse
	}
	if f.spent += cost; st.Nlink > 1 {
		if f.linked == nil {
			f.linked = map[uint64]bool{}
		}
		f.linked[st.Ino] = true
	}
	return nil
}

// checkRoom keeps a copy in dir from filling the disk. Small files always pass,
// so that work can be got out of a disk that is nearly full.
func checkRoom(dir string, need int64) error {
	var disk unix.Statfs_t
	if need < largeFile || unix.Statfs(dir, &disk) != nil || disk.Blocks == 0 || int64(disk.Bavail)*disk.Bsize-need >= spareDisk {
		return nil
	}
	return fmt.Errorf("a copy of a file of %s does not fit in the data directory; free some space: %w", size.Bytes(need), syscall.ENOSPC)
}
