// Package folder works on a host directory that guests can change: a volume or
// a host mount. It takes directory handles and single names, never paths, so a
// link that a guest plants cannot lead it anywhere. Errors are bare errnos.
//
// A volume is a directory that holds
//
//	data    the files that users see
//	held    uploads under way, and what is deleted but still open
//	ledger  how much the two hold, shared by every process that writes there
//
// All of it belongs to one host user. The owner and mode that guests see are
// kept in an extended attribute, so no file on the host is ever setuid.
package folder

import (
	"errors"
	"strconv"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

const (
	dataName   = "data"
	heldName   = "held"
	ledgerName = "ledger"
)

// Proc is a descriptor of this process's /proc/self/fd, through which a handle
// is opened again in another mode.
type Proc int

// OpenProc opens this process's Proc, which is never closed.
func OpenProc() (Proc, error) {
	fd, err := unix.Open("/proc/self/fd", unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	return Proc(fd), err
}

func (p Proc) reopen(handle, flags int) (int, error) {
	return retry(func() (int, error) {
		return unix.Openat(int(p), strconv.Itoa(handle), flags|unix.O_CLOEXEC|unix.O_NOCTTY, 0)
	})
}

func retry[T any](call func() (T, error)) (T, error) {
	for {
		if v, err := call(); !errors.Is(err, unix.EINTR) {
			return v, err
		}
	}
}

// Folder is an open volume or host directory. Its methods are safe for
// concurrent use, also beside other processes' Folders.
type Folder struct {
	proc Proc
	root int
	// system marks a folder that is shown as root's, mounts beneath it included.
	system bool

	// The rest is set for a volume only.
	ledger *ledger
	held   int
	// hostUID and hostGID own every file on the host, if this process does not.
	hostUID, hostGID int
	// parked is set when this Folder has left an open file in held.
	parked atomic.Bool
}

// OpenHost opens the directory dir as a host mount. Everything in it appears
// to belong to the guest's default user, and nothing is capped.
func OpenHost(proc Proc, dir int) (*Folder, error) {
	root, err := unix.Openat(dir, ".", unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return &Folder{proc: proc, root: root, held: -1, hostUID: -1, hostGID: -1}, nil
}

// OpenSystem is OpenHost for system directories, which appear to be root's.
func OpenSystem(proc Proc, dir int) (*Folder, error) {
	f, err := OpenHost(proc, dir)
	if err == nil {
		f.system = true
	}
	return f, err
}

// Close releases the folder. Handles that it returned stay open.
func (f *Folder) Close() {
	unix.Close(f.root)
	if f.IsVolume() {
		unix.Close(f.held)
		unix.Close(f.ledger.fd)
	}
}

// IsVolume is false for a host mount.
func (f *Folder) IsVolume() bool { return f.ledger != nil }

// Root returns a new handle of the top directory.
func (f *Folder) Root() (int, error) { return f.Child(f.root, ".") }

// Child returns a handle of the entry name in dir, which may be a link.
func (f *Folder) Child(dir int, name string) (int, error) {
	return f.handle(dir, name, unix.O_NOFOLLOW, unix.RESOLVE_BENEATH|unix.RESOLVE_NO_SYMLINKS)
}

// Resolve returns a handle of what path leads to, following links as though
// the folder were the whole file system.
func (f *Folder) Resolve(path string) (int, error) {
	return f.handle(f.root, path, 0, unix.RESOLVE_IN_ROOT|unix.RESOLVE_NO_MAGICLINKS)
}

// Find returns a handle of path, which must not lead through a link.
func (f *Folder) Find(path string) (int, error) {
	return f.handle(f.root, path, unix.O_NOFOLLOW, unix.RESOLVE_BENEATH|unix.RESOLVE_NO_SYMLINKS)
}

func (f *Folder) handle(dir int, path string, flags, resolve uint64) (int, error) {
	if !f.system {
		resolve |= unix.RESOLVE_NO_XDEV
	}
	how := unix.OpenHow{Flags: flags | unix.O_PATH | unix.O_CLOEXEC, Resolve: resolve}
	for attempts := 16; ; attempts-- {
		fd, err := unix.Openat2(dir, path, &how)
		switch {
		case errors.Is(err, unix.EXDEV):
			return -1, unix.EACCES // another file system, mounted beneath the folder
		case attempts == 0 || !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR):
			return fd, err
		}
	}
}

// Entries calls visit with each name in the directory handle, until visit fails.
func (f *Folder) Entries(dir int, visit func(name string) error) error {
	fd, err := f.proc.reopen(dir, unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	buf := make([]byte, 8192)
	for {
		n, err := retry(func() (int, error) { return unix.Getdents(fd, buf) })
		if n <= 0 {
			return err
		}
		_, _, names := unix.ParseDirent(buf[:n], -1, nil)
		for _, name := range names {
			if err := visit(name); err != nil {
				return err
			}
		}
	}
}

// Sync makes a file's or a directory's present state survive a loss of power.
func (f *Folder) Sync(handle int) error {
	fd, err := f.proc.reopen(handle, unix.O_RDONLY|unix.O_NONBLOCK)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return unix.Fsync(fd)
}

// Readlink returns the target of a link's handle.
func Readlink(handle int) (string, error) {
	var buf [unix.PathMax]byte
	n, err := unix.Readlinkat(handle, "", buf[:])
	return string(buf[:max(n, 0)]), err
}

// hostStat describes name in dir, or dir itself if name is empty, as it is on the host.
func hostStat(dir int, name string) (unix.Statx_t, error) {
	var st unix.Statx_t
	err := unix.Statx(dir, name, unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW, unix.STATX_BASIC_STATS|unix.STATX_BTIME, &st)
	return st, err
}

// Is reports whether st has the file type kind, such as unix.S_IFDIR.
func Is(st *unix.Statx_t, kind uint16) bool { return st.Mode&unix.S_IFMT == kind }
