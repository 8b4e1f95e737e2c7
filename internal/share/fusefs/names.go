package fusefs

import (
	"context"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/share/folder"
)

import gofs "github.com/hanwen/go-fuse/v2/fs"

// child returns the node of the entry whose handle find returns, given the directory n.
func (n *node) child(ctx context.Context, out *fuse.EntryOut, find func(dir int, st *unix.Statx_t) (int, error)) (child *gofs.Inode, failure syscall.Errno) {
	failure = n.with(func(dir int, parent *unix.Statx_t) error {
		handle, err := find(dir, parent)
		if err != nil {
			return err
		}
		defer unix.Close(handle)
		st, err := n.tree.Stat(handle)
		if err == nil {
			n.tree.describe(&st, &out.Attr)
			child = n.NewInode(ctx, &node{tree: n.tree}, identity(&st))
		}
		return err
	})
	return child, failure
}

// newAttrs are those of an entry that the caller makes in parent.
func (t *tree) newAttrs(ctx context.Context, parent *unix.Statx_t, mode uint32, isDir bool) folder.Attrs {
	caller, _ := fuse.FromContext(ctx)
	a := folder.Attrs{UID: t.users.ToGuest(caller.Uid), GID: t.users.ToGuest(caller.Gid), Mode: mode & 0o7777}
	if parent.Mode&unix.S_ISGID != 0 {
		if a.GID = parent.Gid; isDir {
			a.Mode |= unix.S_ISGID
		}
	}
	return a
}

// Lookup implements fs.NodeLookuper.
func (n *node) Lookup(ctx context.Context, name string, out *fuse.EntryOut) (*gofs.Inode, syscall.Errno) {
	if child := n.inertChild(name); child != nil {
		out.Attr = child.describe()
		return &child.Inode, 0
	}
	return n.child(ctx, out, func(dir int, _ *unix.Statx_t) (int, error) { return n.tree.Child(dir, name) })
}

// Mkdir implements fs.NodeMkdirer.
func (n *node) Mkdir(ctx context.Context, name string, mode uint32, out *fuse.EntryOut) (*gofs.Inode, syscall.Errno) {
	return n.child(ctx, out, func(dir int, st *unix.Statx_t) (int, error) {
		return n.tree.Mkdir(dir, name, n.tree.newAttrs(ctx, st, mode, true))
	})
}

// Symlink implements fs.NodeSymlinker.
func (n *node) Symlink(ctx context.Context, target, name string, out *fuse.EntryOut) (*gofs.Inode, syscall.Errno) {
	return n.child(ctx, out, func(dir int, _ *unix.Statx_t) (int, error) { return n.tree.Symlink(dir, name, target) })
}

// Link implements fs.NodeLinker.
func (n *node) Link(ctx context.Context, target gofs.InodeEmbedder, name string, out *fuse.EntryOut) (*gofs.Inode, syscall.Errno) {
	source, ok := target.(*node)
	if !ok {
		return nil, unix.EPERM
	}
	return n.child(ctx, out, func(dir int, _ *unix.Statx_t) (made int, err error) {
		if failure := source.with(func(handle int, _ *unix.Statx_t) (err error) {
			made, err = n.tree.Link(dir, name, handle)
			return err
		}); failure != 0 {
			return -1, failure
		}
		return made, nil
	})
}

// Unlink implements fs.NodeUnlinker.
func (n *node) Unlink(_ context.Context, name string) syscall.Errno {
	if n.forgetInert(name) {
		return 0
	}
	return n.with(func(dir int, _ *unix.Statx_t) error { return n.tree.Unlink(dir, name, 0) })
}

// Rmdir implements fs.NodeRmdirer.
func (n *node) Rmdir(_ context.Context, name string) syscall.Errno {
	return n.with(func(dir int, _ *unix.Statx_t) error { return n.tree.Unlink(dir, name, unix.AT_REMOVEDIR) })
}

// Rename implements fs.NodeRenamer.
func (n *node) Rename(_ context.Context, name string, newParent gofs.InodeEmbedder, newName string, flags uint32) syscall.Errno {
	if n.inertChild(name) != nil || newParent.(*node).inertChild(newName) != nil {
		return unix.EXDEV // on which mv makes it anew
	}
	return n.with(func(from int, _ *unix.Statx_t) error {
		return newParent.(*node).with(func(to int, _ *unix.Statx_t) error { return n.tree.Rename(from, name, to, newName, uint(flags)) })
	})
}
