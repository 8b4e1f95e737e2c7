package fusefs

import (
	"context"
	"errors"
	"io"
	"maps"
	"slices"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/share/folder"
)

import gofs "github.com/hanwen/go-fuse/v2/fs"

// file is an open regular file or directory.
type file struct {
	tree *tree
	host *folder.File
	// entries is set for a directory.
	entries gofs.DirStream
}

// track takes over an open file, and closes it if there are too many.
func (t *tree) track(n *node, host *folder.File) (*file, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.open) >= maxOpen {
		host.Close()
		return nil, unix.ENFILE
	}
	f := &file{tree: t, host: host}
	t.open[f] = n
	return f, nil
}

// copyOfOpen returns a new descriptor of n, or -1 unless the guest has it open.
func (t *tree) copyOfOpen(n *node) int {
	t.mu.Lock()
	defer t.mu.Unlock()
	for f, opened := range t.open {
		if opened == n {
			fd, _ := unix.FcntlInt(uintptr(f.host.Fd()), unix.F_DUPFD_CLOEXEC, 0)
			return fd
		}
	}
	return -1
}

// closeFiles closes what a guest had open when its mount went.
func (t *tree) closeFiles() {
	t.mu.Lock()
	left := slices.Collect(maps.Keys(t.open))
	t.mu.Unlock()
	for _, f := range left {
		_ = f.Release(context.Background())
	}
}

func (n *node) open(flags uint32) (f *file, failure syscall.Errno) {
	failure = n.with(func(handle int, _ *unix.Statx_t) error {
		host, err := n.tree.Open(handle, int(flags)&(unix.O_ACCMODE|unix.O_TRUNC))
		if err == nil {
			f, err = n.tree.track(n, host)
		}
		return err
	})
	return f, failure
}

// Open implements fs.NodeOpener.
func (n *node) Open(_ context.Context, flags uint32) (gofs.FileHandle, uint32, syscall.Errno) {
	f, failure := n.open(flags)
	if failure != 0 {
		return nil, 0, failure
	}
	return f, 0, 0
}

// OpendirHandle implements fs.NodeOpendirHandler.
func (n *node) OpendirHandle(context.Context, uint32) (gofs.FileHandle, uint32, syscall.Errno) {
	f, failure := n.open(unix.O_RDONLY)
	if failure != 0 {
		return nil, 0, failure
	}
	// The stream closes its own descriptor.
	fd, err := unix.FcntlInt(uintptr(f.host.Fd()), unix.F_DUPFD_CLOEXEC, 0)
	if failure = errno(err); failure == 0 {
		f.entries, failure = gofs.NewLoopbackDirStreamFd(fd)
	}
	if failure != 0 {
		_ = f.Release(context.Background())
		return nil, 0, failure
	}
	return f, 0, 0
}

// Create implements fs.NodeCreater.
func (n *node) Create(ctx context.Context, name string, flags, mode uint32, out *fuse.EntryOut) (*gofs.Inode, gofs.FileHandle, uint32, syscall.Errno) {
	var host *folder.File
	child, failure := n.child(ctx, out, func(dir int, st *unix.Statx_t) (handle int, err error) {
		handle, host, err = n.tree.Create(dir, name, n.tree.newAttrs(ctx, st, mode, false), int(flags))
		if errors.Is(err, unix.EEXIST) && flags&unix.O_EXCL == 0 {
			err = unix.ESTALE // someone else was first, so the kernel should open theirs
		}
		return handle, err
	})
	if failure != 0 {
		if host != nil {
			host.Close()
		}
		return nil, nil, 0, failure
	}
	f, err := n.tree.track(child.Operations().(*node), host)
	if err != nil {
		return nil, nil, 0, errno(err)
	}
	return child, f, 0, 0
}

// Read implements fs.FileReader.
func (f *file) Read(_ context.Context, into []byte, offset int64) (fuse.ReadResult, syscall.Errno) {
	n, err := f.host.ReadAt(into, offset)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, errno(err)
	}
	return fuse.ReadResultData(into[:n]), 0
}

// Write implements fs.FileWriter.
func (f *file) Write(_ context.Context, data []byte, offset int64) (uint32, syscall.Errno) {
	n, err := f.host.WriteAt(data, offset)
	return uint32(n), errno(err)
}

// Allocate implements fs.FileAllocater.
func (f *file) Allocate(_ context.Context, offset, length uint64, mode uint32) syscall.Errno {
	if mode != 0 {
		return unix.EOPNOTSUPP
	}
	return errno(f.host.Allocate(int64(offset), int64(length)))
}

// Fsync implements fs.FileFsyncer.
func (f *file) Fsync(context.Context, uint32) syscall.Errno { return errno(unix.Fsync(f.host.Fd())) }

// Release implements fs.FileReleaser.
func (f *file) Release(context.Context) syscall.Errno {
	f.tree.mu.Lock()
	delete(f.tree.open, f)
	f.tree.mu.Unlock()
	if f.entries != nil {
		f.entries.Close()
	}
	f.host.Close()
	return 0
}

// Readdirent implements fs.FileReaddirenter.
func (f *file) Readdirent(ctx context.Context) (*fuse.DirEntry, syscall.Errno) {
	return f.entries.(gofs.FileReaddirenter).Readdirent(ctx)
}

// Seekdir implements fs.FileSeekdirer.
func (f *file) Seekdir(ctx context.Context, offset uint64) syscall.Errno {
	return f.entries.(gofs.FileSeekdirer).Seekdir(ctx, offset)
}

// Fsyncdir implements fs.FileFsyncdirer.
func (f *file) Fsyncdir(ctx context.Context, flags uint32) syscall.Errno { return f.Fsync(ctx, flags) }

// Releasedir implements fs.FileReleasedirer.
func (f *file) Releasedir(ctx context.Context, _ uint32) { _ = f.Release(ctx) }
