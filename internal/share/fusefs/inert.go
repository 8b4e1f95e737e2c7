package fusefs

import (
	"context"
	"sync"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

import gofs "github.com/hanwen/go-fuse/v2/fs"

// maxInert bounds the FIFOs and sockets in one mount.
const maxInert = 1024

// inert is a FIFO or socket that a guest made. It exists only for that guest, and
// is not listed in its directory.
type inert struct {
	gofs.Inode
	mu   sync.Mutex
	attr fuse.Attr
}

// Mknod implements fs.NodeMknoder. The host gets no device, FIFO or socket.
func (n *node) Mknod(ctx context.Context, _ string, mode, _ uint32, out *fuse.EntryOut) (*gofs.Inode, syscall.Errno) {
	kind := mode & unix.S_IFMT
	if kind != unix.S_IFIFO && kind != unix.S_IFSOCK {
		return nil, unix.EPERM
	}
	if n.tree.inert.Add(1) > maxInert {
		n.tree.inert.Add(-1)
		return nil, unix.ENOSPC
	}
	caller, _ := fuse.FromContext(ctx)
	out.Attr = fuse.Attr{Mode: mode, Nlink: 1, Owner: caller.Owner}
	out.SetTimes(new(time.Now()), new(time.Now()), new(time.Now()))
	return n.NewPersistentInode(ctx, &inert{attr: out.Attr}, gofs.StableAttr{Mode: kind}), 0
}

// inertChild returns nil unless the entry name is inert.
func (n *node) inertChild(name string) *inert {
	if child := n.GetChild(name); child != nil {
		found, _ := child.Operations().(*inert)
		return found
	}
	return nil
}

// forgetInert frees the entry name as it loses that name, and reports whether it was inert.
func (n *node) forgetInert(name string) bool {
	child := n.inertChild(name)
	if child != nil {
		child.ForgetPersistent()
		n.tree.inert.Add(-1)
	}
	return child != nil
}

func (i *inert) describe() fuse.Attr {
	i.mu.Lock()
	defer i.mu.Unlock()
	return i.attr
}

// Getattr implements fs.NodeGetattrer.
func (i *inert) Getattr(_ context.Context, _ gofs.FileHandle, out *fuse.AttrOut) syscall.Errno {
	out.Attr = i.describe()
	return 0
}

// Setattr implements fs.NodeSetattrer.
func (i *inert) Setattr(_ context.Context, _ gofs.FileHandle, in *fuse.SetAttrIn, out *fuse.AttrOut) syscall.Errno {
	i.mu.Lock()
	defer i.mu.Unlock()
	if mode, ok := in.GetMode(); ok {
		i.attr.Mode = i.attr.Mode&unix.S_IFMT | mode
	}
	if uid, ok := in.GetUID(); ok {
		i.attr.Uid = uid
	}
	if gid, ok := in.GetGID(); ok {
		i.attr.Gid = gid
	}
	out.Attr = i.attr
	return 0
}
