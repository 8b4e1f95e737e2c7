package folder

import (
	"encoding/binary"
	"errors"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	ledgerVersion = 1
	// BlockSize is what a file's size is rounded up to when it is counted.
	BlockSize = 4096
	// countDepth bounds the descriptors that a recount holds.
	countDepth = 1024
)

// The ways in which a volume is full. Each is an ENOSPC.
var (
	ErrBytes   = fullError("the volume is at its size limit")
	ErrFiles   = fullError("the volume is at its limit of files")
	ErrReserve = fullError("the host's disk is at its reserve")
)

// ErrNewerFormat means that a later hutch wrote the volume.
var ErrNewerFormat = errors.New("the volume was written by a newer hutch")

type fullError string

func (e fullError) Error() string { return string(e) }
func (fullError) Unwrap() error   { return unix.ENOSPC }

// Amount is how much a volume holds, or may hold. Files counts every name.
type Amount struct{ Bytes, Files int64 }

// entry is the ledger file, in little-endian order.
type entry struct {
	Version uint32
	// Unsettled is set during a change. Whoever finds it set counts afresh.
	Unsettled bool
	Used      Amount
	// Reserve is the free space that writes must leave on the host's disk.
	Reserve int64
	// Boot is when Used was right. The file is never synced, so after a loss of
	// power it may not be.
	Boot [36]byte
}

type ledger struct {
	// mu stands for the file's lock among this process's goroutines.
	mu    sync.Mutex
	fd    int
	limit Amount
}

func (l *ledger) read() (entry, error) {
	var e entry
	buf := make([]byte, binary.Size(e))
	n, err := unix.Pread(l.fd, buf, 0)
	if err != nil {
		return e, err
	}
	if _, err := binary.Decode(buf, binary.LittleEndian, &e); err != nil {
		return e, err
	}
	if e.Version > ledgerVersion {
		return e, ErrNewerFormat
	}
	if n < len(buf) || e.Version == 0 {
		e = entry{Version: ledgerVersion, Unsettled: true}
	}
	return e, nil
}

// write is best effort, so that files can be deleted from a disk that is full.
func (l *ledger) write(e entry) {
	if buf, err := binary.Append(nil, binary.LittleEndian, e); err == nil {
		_, _ = unix.Pwrite(l.fd, buf, 0)
	}
}

// tally is a volume's ledger while it is locked. A nil one is a host mount's,
// and allows everything.
type tally struct {
	entry
	ledger *ledger
}

// afford checks that the volume and the disk have room for more. It must come
// before any change that add will record, even one that only frees space.
func (t *tally) afford(more Amount) error {
	switch {
	case t == nil:
		return nil
	case more.Bytes > 0 && more.Bytes > t.ledger.limit.Bytes-t.Used.Bytes:
		return ErrBytes
	case more.Files > 0 && more.Files > t.ledger.limit.Files-t.Used.Files:
		return ErrFiles
	case more.Bytes > 0 || more.Files > 0:
		if err := t.spareDisk(more.Bytes); err != nil {
			return err
		}
	}
	if !t.Unsettled {
		t.Unsettled = true
		t.ledger.write(t.entry)
	}
	return nil
}

func (t *tally) spareDisk(bytes int64) error {
	var disk unix.Statfs_t
	if err := unix.Fstatfs(t.ledger.fd, &disk); err != nil {
		return err
	}
	const spareInodes = 4096
	if int64(disk.Bavail)*disk.Bsize-bytes < t.Reserve || disk.Files > 0 && disk.Ffree < spareInodes {
		return ErrReserve
	}
	return nil
}

func (t *tally) add(more Amount) {
	if t != nil {
		t.Used.Bytes += more.Bytes
		t.Used.Files += more.Files
	}
}

// cost is the bytes that a file counts for. A hole counts, so that filling it is free.
func cost(st *unix.Statx_t) int64 {
	switch {
	case !Is(st, unix.S_IFREG):
		return 0
	case isDirect(st):
		return directBytes
	}
	return roundUp(int64(st.Size))
}

func roundUp(size int64) int64 { return (min(size, 1<<62) + BlockSize - 1) &^ (BlockSize - 1) }

// change runs act with the ledger locked. If there is no room, it frees what
// can be freed and runs act once more.
func (f *Folder) change(act func(*tally) error) error {
	if !f.IsVolume() {
		return act(nil)
	}
	err := f.locked(act)
	if errors.Is(err, unix.ENOSPC) && f.Sweep() {
		err = f.locked(act)
	}
	return err
}

func (f *Folder) locked(act func(*tally) error) error {
	l := f.ledger
	l.mu.Lock()
	defer l.mu.Unlock()
	if _, err := retry(func() (int, error) { return 0, unix.Flock(l.fd, unix.LOCK_EX) }); err != nil {
		return err
	}
	defer func() { _ = unix.Flock(l.fd, unix.LOCK_UN) }()
	e, err := l.read()
	if err != nil {
		return err
	}
	t := &tally{entry: e, ledger: l}
	if t.Unsettled {
		f.recount(t)
	}
	err = act(t)
	if t.Unsettled {
		t.Unsettled = false
		l.write(t.entry)
	}
	return err
}

// recount keeps the old figures, if they are higher, when it cannot see everything.
func (f *Folder) recount(t *tally) {
	c := counter{Folder: f, linked: map[uint64]bool{}}
	if errors.Join(c.walk(f.root, 0), c.walk(f.held, 0)) == nil {
		t.Used = c.total
	} else {
		t.Used = Amount{Bytes: max(t.Used.Bytes, c.total.Bytes), Files: max(t.Used.Files, c.total.Files)}
	}
}

type counter struct {
	*Folder
	total Amount
	// linked has the inodes with several names that are counted already.
	linked map[uint64]bool
}

func (c *counter) walk(dir, depth int) error {
	if depth > countDepth {
		return unix.ELOOP
	}
	return c.Entries(dir, func(name string) error {
		st, err := hostStat(dir, name)
		if err != nil {
			return err
		}
		c.total.Files++
		if Is(&st, unix.S_IFDIR) {
			child, err := c.Child(dir, name)
			if err != nil {
				return err
			}
			defer unix.Close(child)
			return c.walk(child, depth+1)
		}
		if !c.linked[st.Ino] {
			c.total.Bytes += cost(&st)
		}
		if st.Nlink > 1 {
			c.linked[st.Ino] = true
		}
		return nil
	})
}

// Used returns how much a volume holds.
func (f *Folder) Used() (used Amount, err error) {
	f.Sweep()
	err = f.locked(func(t *tally) error {
		used = t.Used
		return nil
	})
	return used, err
}

// Statfs describes the room in the folder: a volume's own, or the host's disk.
func (f *Folder) Statfs() (unix.Statfs_t, error) {
	var disk unix.Statfs_t
	if err := unix.Fstatfs(f.root, &disk); err != nil || !f.IsVolume() {
		return disk, err
	}
	f.Sweep()
	err := f.locked(func(t *tally) error {
		limit := f.ledger.limit
		free := max(0, min(limit.Bytes-t.Used.Bytes, int64(disk.Bavail)*disk.Bsize-t.Reserve))
		disk.Bsize, disk.Blocks = BlockSize, uint64(limit.Bytes/BlockSize)
		disk.Bfree, disk.Bavail = uint64(max(0, limit.Bytes-t.Used.Bytes)/BlockSize), uint64(free/BlockSize)
		disk.Files, disk.Ffree = uint64(limit.Files), uint64(max(0, limit.Files-t.Used.Files))
		return nil
	})
	return disk, err
}
