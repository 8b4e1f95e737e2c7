package folder

import (
	"io"
	"math"
	"time"

	"golang.org/x/sys/unix"
)

// A volume's file is direct once a guest's kernel has been given a writable
// descriptor for it, whose writes no ledger sees. It counts for directBytes
// whatever its size, and is cut back to that while it is open.
const (
	directBytes = 8 << 20
	directCheck = 500 * time.Millisecond
	// directMark is a mode bit that means nothing on a regular file.
	directMark = unix.S_ISVTX
)

func isDirect(host *unix.Statx_t) bool { return Is(host, unix.S_IFREG) && host.Mode&directMark != 0 }

// File is an open regular file or directory.
type File struct {
	folder *Folder
	fd     int
	// closing stops the watch on a direct file, which then closes watched.
	closing, watched chan struct{}
}

// newFile marks a volume's file as open, with a shared lock that dropName looks for.
func (f *Folder) newFile(fd int) *File {
	if f.IsVolume() {
		_ = unix.Flock(fd, unix.LOCK_SH|unix.LOCK_NB)
	}
	return &File{folder: f, fd: fd}
}

// Open opens a handle with an access mode and perhaps O_TRUNC. It refuses
// anything but a regular file or a directory, without touching it. ESTALE means
// that a volume's file has been deleted or replaced since the handle was made.
func (f *Folder) Open(handle, flags int) (*File, error) {
	st, err := hostStat(handle, "")
	if err != nil {
		return nil, err
	}
	if !hasAttrs(&st) {
		return nil, unix.EPERM
	}
	// Linux clears these on write(2), but not on a write through a mapping.
	if flags != unix.O_RDONLY && st.Mode&(unix.S_ISUID|unix.S_ISGID) != 0 {
		if err := f.chmod(handle, uint32(st.Mode)&0o777); err != nil {
			return nil, err
		}
	}
	if !f.IsVolume() || Is(&st, unix.S_IFDIR) {
		fd, err := f.proc.reopen(handle, flags&(unix.O_ACCMODE|unix.O_TRUNC))
		if err != nil {
			return nil, err
		}
		return &File{folder: f, fd: fd}, nil
	}
	fd, err := f.proc.reopen(handle, flags&unix.O_ACCMODE)
	if err != nil {
		return nil, err
	}
	file := &File{folder: f, fd: fd}
	if err = file.markOpen(); err == nil && flags&unix.O_TRUNC != 0 {
		err = f.Truncate(handle, 0)
	}
	if err != nil {
		file.Close()
		return nil, err
	}
	return file, nil
}

func (file *File) markOpen() error {
	if unix.Flock(file.fd, unix.LOCK_SH|unix.LOCK_NB) != nil {
		// It is being deleted, by someone who holds the ledger until that is done.
		err := file.folder.locked(func(*tally) error { return unix.Flock(file.fd, unix.LOCK_SH|unix.LOCK_NB) })
		if err != nil {
			return err
		}
	}
	st, err := hostStat(file.fd, "")
	if err == nil && st.Nlink == 0 {
		return unix.ESTALE
	}
	return err
}

// Fd returns the descriptor. Writing to a volume through it takes MakeDirect.
func (file *File) Fd() int { return file.fd }

// Close closes the file.
func (file *File) Close() {
	if file.closing != nil {
		close(file.closing)
		<-file.watched
	}
	if file.folder.IsVolume() {
		_ = unix.Flock(file.fd, unix.LOCK_UN) // a copy of the descriptor may linger
	}
	unix.Close(file.fd)
	if file.folder.parked.Swap(false) {
		file.folder.Sweep()
		_ = file.folder.Entries(file.folder.held, func(string) error {
			file.folder.parked.Store(true)
			return io.EOF
		})
	}
}

// ReadAt implements io.ReaderAt.
func (file *File) ReadAt(p []byte, offset int64) (done int, err error) {
	for done < len(p) {
		n, err := retry(func() (int, error) { return unix.Pread(file.fd, p[done:], offset+int64(done)) })
		if err != nil {
			return done, err
		} else if n == 0 {
			return done, io.EOF
		}
		done += n
	}
	return done, nil
}

// WriteAt implements io.WriterAt.
func (file *File) WriteAt(p []byte, offset int64) (done int, err error) {
	err = file.folder.resize(file.fd, offset, int64(len(p)), func(t *tally) error {
		if t != nil { // filling a hole is free in the ledger, but not on the disk
			if err := t.spareDisk(int64(len(p))); err != nil {
				return err
			}
		}
		for done < len(p) {
			n, err := retry(func() (int, error) { return unix.Pwrite(file.fd, p[done:], offset+int64(done)) })
			if err != nil {
				return err
			}
			done += n
		}
		return nil
	})
	return done, err
}

// Allocate is fallocate(2) in its plain mode.
func (file *File) Allocate(offset, length int64) error {
	return file.folder.resize(file.fd, offset, length, func(t *tally) error {
		if t != nil {
			if err := t.spareDisk(length); err != nil {
				return err
			}
		}
		return unix.Fallocate(file.fd, 0, offset, length)
	})
}

// Truncate sets the size of a regular file's handle.
func (f *Folder) Truncate(handle int, size int64) error {
	if st, err := hostStat(handle, ""); err != nil {
		return err
	} else if !Is(&st, unix.S_IFREG) {
		return unix.EINVAL
	}
	fd, err := f.proc.reopen(handle, unix.O_WRONLY)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return f.resize(fd, 0, size, func(*tally) error { return unix.Ftruncate(fd, size) })
}

// resize runs act, which may make the file as long as offset+length, and
// records what that cost.
func (f *Folder) resize(fd int, offset, length int64, act func(*tally) error) error {
	if offset < 0 || length < 0 || length > math.MaxInt64-offset {
		return unix.EINVAL
	}
	return f.change(func(t *tally) error {
		if t == nil {
			return act(nil)
		}
		before, err := hostStat(fd, "")
		growth := roundUp(offset+length) - cost(&before)
		switch {
		case err != nil:
			return err
		case before.Nlink == 0:
			return unix.ESTALE
		case growth > 0 && isDirect(&before):
			return unix.EFBIG
		}
		if err := t.afford(Amount{Bytes: growth}); err != nil {
			return err
		}
		err = act(t)
		if after, statErr := hostStat(fd, ""); statErr == nil {
			t.add(Amount{Bytes: cost(&after) - cost(&before)})
		}
		return err
	})
}

// MakeDirect allows writes to a volume's small file through Fd, until Close.
func (file *File) MakeDirect() error {
	err := file.folder.change(func(t *tally) error {
		st, err := hostStat(file.fd, "")
		if err != nil || isDirect(&st) {
			return err
		}
		more := Amount{Bytes: directBytes - cost(&st)}
		if more.Bytes < 0 {
			return unix.EFBIG
		}
		if err = t.afford(more); err == nil {
			err = unix.Fchmod(file.fd, uint32(st.Mode)&0o777|directMark)
		}
		if err == nil {
			t.add(more)
		}
		return err
	})
	if err == nil {
		file.closing, file.watched = make(chan struct{}), make(chan struct{})
		go file.watch()
	}
	return err
}

func (file *File) watch() {
	defer close(file.watched)
	for open := true; open; {
		select {
		case <-file.closing:
			open = false
		case <-time.After(directCheck):
		}
		if st, err := hostStat(file.fd, ""); err == nil && st.Size > directBytes {
			_ = unix.Ftruncate(file.fd, directBytes)
		}
	}
}
