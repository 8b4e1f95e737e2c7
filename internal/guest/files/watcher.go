package files

import (
	"bytes"
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/guest/account"
	"github.com/hutchbox/hutch/internal/guest/rpc"
	"github.com/hutchbox/hutch/internal/guestapi/filesystempb"
)

const (
	// maxPending bounds the events that wait for a client.
	maxPending = 50_000
	// maxWatched bounds the directories in one recursive watch.
	maxWatched = 100_000
	watchMask  = unix.IN_CREATE | unix.IN_MODIFY | unix.IN_ATTRIB | unix.IN_DELETE | unix.IN_MOVED_FROM |
		unix.IN_MOVED_TO | unix.IN_DELETE_SELF | unix.IN_MOVE_SELF | unix.IN_ONLYDIR | unix.IN_EXCL_UNLINK
)

const (
	created = filesystempb.EventType_EVENT_TYPE_CREATE
	wrote   = filesystempb.EventType_EVENT_TYPE_WRITE
	removed = filesystempb.EventType_EVENT_TYPE_REMOVE
	renamed = filesystempb.EventType_EVENT_TYPE_RENAME
	changed = filesystempb.EventType_EVENT_TYPE_CHMOD
)

var errOverflow = rpc.Errorf(connect.CodeResourceExhausted, "the watch missed changes, as more than %d were waiting; list the directory and watch it again", maxPending)

// watcher follows one directory. It uses inotify directly, because fsnotify has
// no recursion and cannot promise a poll every change that preceded it.
type watcher struct {
	root         string
	recursive    bool
	includeEntry bool
	accounts     *account.Database
	inotify      *os.File
	// ready holds a token when there may be something to take.
	ready chan struct{}

	mu sync.Mutex
	// fd is inotify's descriptor, or -1 once it is closed.
	fd int
	// dirs maps each watch to its directory, relative to root.
	dirs    map[int32]string
	pending []change
	failure error
}

type change struct {
	name string
	kind filesystempb.EventType
}

type watchRequest interface {
	GetRecursive() bool
	GetIncludeEntry() bool
	GetAllowNetworkMounts() bool
}

// newWatcher returns once the watch is armed.
func newWatcher(accounts *account.Database, root string, request watchRequest) (*watcher, error) {
	if err := requireDirectory(root); err != nil {
		return nil, err
	}
	if !request.GetAllowNetworkMounts() && isShared(root) {
		return nil, rpc.Errorf(connect.CodeInvalidArgument, "%s is on a network mount, where changes made outside the sandbox raise no events; set allowNetworkMounts to watch it anyway", root)
	}
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return nil, rpc.Errorf(connect.CodeResourceExhausted, "cannot start a watch: %w", err)
	}
	w := &watcher{
		root: root, recursive: request.GetRecursive(), includeEntry: request.GetIncludeEntry(), accounts: accounts,
		inotify: os.NewFile(uintptr(fd), "inotify"), fd: fd, ready: make(chan struct{}, 1), dirs: map[int32]string{},
	}
	raw, err := w.inotify.SyscallConn()
	if err == nil {
		err = w.watch(".", false)
	}
	if err != nil {
		w.close()
		return nil, classify(err, connect.CodeNotFound)
	}
	go func() {
		_ = raw.Read(func(uintptr) bool {
			w.mu.Lock()
			defer w.mu.Unlock()
			w.drain()
			return w.failure != nil || w.fd < 0
		})
	}()
	return w, nil
}

func isShared(path string) bool {
	var stat unix.Statfs_t
	if unix.Statfs(path, &stat) != nil {
		return false
	}
	switch stat.Type {
	case unix.V9FS_MAGIC, unix.NFS_SUPER_MAGIC, unix.FUSE_SUPER_MAGIC, unix.CIFS_SUPER_MAGIC, unix.SMB2_SUPER_MAGIC:
		return true
	}
	return false
}

func (w *watcher) close() {
	w.mu.Lock()
	w.fd = -1
	w.mu.Unlock()
	_ = w.inotify.Close()
}

// take returns the changes so far. Once those before a failure are taken, it
// returns the failure.
func (w *watcher) take() ([]*filesystempb.FilesystemEvent, error) {
	w.mu.Lock()
	w.drain()
	pending, failure := w.pending, w.failure
	w.pending = nil
	w.mu.Unlock()
	if len(pending) == 0 {
		return nil, failure
	}
	events := make([]*filesystempb.FilesystemEvent, len(pending))
	for i, c := range pending {
		events[i] = &filesystempb.FilesystemEvent{Name: text(c.name), Type: c.kind}
		if w.includeEntry && c.kind != removed && c.kind != renamed {
			events[i].Entry, _ = describe(w.accounts, filepath.Join(w.root, c.name))
		}
	}
	return events, nil
}

// The methods below need w.mu.

// watch adds dir and, if recursive, the directories beneath it. In a directory
// that has just appeared, it announces what was made before the watch could be.
func (w *watcher) watch(dir string, announce bool) error {
	if len(w.dirs) >= maxWatched {
		return rpc.Errorf(connect.CodeInvalidArgument, "%s holds more than %d directories; watch a smaller tree", w.root, maxWatched)
	}
	path, mask := filepath.Join(w.root, dir), uint32(watchMask)
	if dir != "." {
		mask |= unix.IN_DONT_FOLLOW
	}
	id, err := unix.InotifyAddWatch(w.fd, path, mask)
	if dir != "." && (errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.EACCES)) {
		return nil
	} else if err != nil {
		return &os.PathError{Op: "watch", Path: path, Err: err}
	}
	w.dirs[int32(id)] = dir
	if !w.recursive {
		return nil
	}
	children, _ := os.ReadDir(path)
	for _, child := range children {
		name := filepath.Join(dir, child.Name())
		if announce {
			w.record(name, created)
			if info, err := child.Info(); err == nil && info.Mode().IsRegular() && info.Size() > 0 {
				w.record(name, wrote)
			}
		}
		if child.IsDir() {
			if err := w.watch(name, announce); err != nil {
				return err
			}
		}
	}
	return nil
}

// forget stops watching a directory that has moved, with all beneath it.
func (w *watcher) forget(moved string) {
	for id, dir := range w.dirs {
		if dir == moved || strings.HasPrefix(dir, moved+"/") {
			_, _ = unix.InotifyRmWatch(w.fd, uint32(id))
			delete(w.dirs, id)
		}
	}
}

// drain moves the kernel's events to pending.
func (w *watcher) drain() {
	var buffer [4096]byte
	for w.fd >= 0 && w.failure == nil {
		n, err := unix.Read(w.fd, buffer[:])
		if errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil || n == 0 {
			break
		}
		for rest := buffer[:n]; len(rest) >= unix.SizeofInotifyEvent; {
			id, mask := int32(binary.NativeEndian.Uint32(rest)), binary.NativeEndian.Uint32(rest[4:])
			end := unix.SizeofInotifyEvent + int(binary.NativeEndian.Uint32(rest[12:]))
			w.handle(id, mask, string(bytes.TrimRight(rest[unix.SizeofInotifyEvent:end], "\x00")))
			rest = rest[end:]
		}
	}
	if len(w.pending) > 0 || w.failure != nil {
		select {
		case w.ready <- struct{}{}:
		default:
		}
	}
}

func (w *watcher) handle(id int32, mask uint32, base string) {
	dir, known := w.dirs[id]
	switch {
	case mask&unix.IN_Q_OVERFLOW != 0:
		w.failure = errOverflow
		return
	case mask&unix.IN_IGNORED != 0:
		delete(w.dirs, id)
		return
	case !known, base == "" && dir != ".":
		// A subdirectory's own changes are reported by its parent.
		return
	}
	name := filepath.Join(dir, base)
	isSubtree := w.recursive && mask&unix.IN_ISDIR != 0 && base != ""
	switch {
	case mask&(unix.IN_CREATE|unix.IN_MOVED_TO) != 0:
		w.record(name, created)
		if isSubtree {
			if err := w.watch(name, mask&unix.IN_CREATE != 0); err != nil {
				w.failure = classify(err, connect.CodeInternal)
			}
		}
	case mask&(unix.IN_MOVED_FROM|unix.IN_MOVE_SELF) != 0:
		w.record(name, renamed)
		if isSubtree {
			w.forget(name)
		}
	case mask&(unix.IN_DELETE|unix.IN_DELETE_SELF) != 0:
		w.record(name, removed)
	case mask&unix.IN_MODIFY != 0:
		w.record(name, wrote)
	case mask&unix.IN_ATTRIB != 0:
		w.record(name, changed)
	}
}

func (w *watcher) record(name string, kind filesystempb.EventType) {
	next := change{name, kind}
	switch n := len(w.pending); {
	case w.failure != nil, n > 0 && w.pending[n-1] == next:
		// Like the kernel, fold a repeat into the event that is still waiting.
	case n >= maxPending:
		w.failure = errOverflow
	default:
		w.pending = append(w.pending, next)
	}
}
