package fusefs

import (
	"cmp"
	"context"
	"errors"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/share/folder"
)

import gofs "github.com/hanwen/go-fuse/v2/fs"

// node is a file that the guest's kernel knows. It holds no descriptor, and is
// found again by its path.
type node struct {
	gofs.Inode
	tree *tree
}

func identity(st *unix.Statx_t) gofs.StableAttr {
	return gofs.StableAttr{Mode: uint32(st.Mode) & unix.S_IFMT, Ino: st.Ino, Gen: uint64(st.Btime.Sec)<<30 | uint64(st.Btime.Nsec)}
}

// with calls f with a handle of the node, and what the guest sees of it.
func (n *node) with(f func(handle int, st *unix.Statx_t) error) syscall.Errno {
	var st unix.Statx_t
	handle, err := n.tree.Find(cmp.Or(n.Path(n.Root()), "."))
	if err == nil {
		if st, err = n.tree.Stat(handle); err == nil && !n.IsRoot() && identity(&st) != n.StableAttr() {
			err = unix.ESTALE
		}
		if err != nil {
			unix.Close(handle)
		}
	}
	if err != nil { // it has lost its name, and lives on if it is open
		if handle = n.tree.copyOfOpen(n); handle < 0 {
			if errors.Is(err, unix.ENOENT) {
				return unix.ESTALE // on which the kernel looks the name up again
			}
			return errno(err)
		}
		st, err = n.tree.Stat(handle)
	}
	defer unix.Close(handle)
	if err != nil {
		return errno(err)
	}
	return errno(f(handle, &st))
}

func (t *tree) describe(st *unix.Statx_t, out *fuse.Attr) {
	*out = fuse.Attr{
		Ino: st.Ino, Size: st.Size, Blocks: st.Blocks, Blksize: st.Blksize, Mode: uint32(st.Mode), Nlink: st.Nlink,
		Atime: uint64(st.Atime.Sec), Mtime: uint64(st.Mtime.Sec), Ctime: uint64(st.Ctime.Sec),
		Atimensec: st.Atime.Nsec, Mtimensec: st.Mtime.Nsec, Ctimensec: st.Ctime.Nsec,
		Owner: fuse.Owner{Uid: t.users.FromGuest(st.Uid), Gid: t.users.FromGuest(st.Gid)},
	}
}

// Getattr implements fs.NodeGetattrer.
func (n *node) Getattr(_ context.Context, _ gofs.FileHandle, out *fuse.AttrOut) syscall.Errno {
	return n.with(func(_ int, st *unix.Statx_t) error {
		n.tree.describe(st, &out.Attr)
		return nil
	})
}

// Setattr implements fs.NodeSetattrer. The kernel has checked the caller's right.
func (n *node) Setattr(ctx context.Context, _ gofs.FileHandle, in *fuse.SetAttrIn, out *fuse.AttrOut) syscall.Errno {
	t := n.tree
	failure := n.with(func(handle int, _ *unix.Statx_t) error {
		attrs := folder.Unchanged
		if mode, ok := in.GetMode(); ok {
			attrs.Mode = mode
		}
		if uid, ok := in.GetUID(); ok {
			attrs.UID = t.users.ToGuest(uid)
		}
		if gid, ok := in.GetGID(); ok {
			attrs.GID = t.users.ToGuest(gid)
		}
		if attrs != folder.Unchanged {
			if err := t.SetAttrs(handle, attrs); err != nil {
				return err
			}
		}
		if size, ok := in.GetSize(); ok {
			if err := t.Truncate(handle, int64(size)); err != nil {
				return err
			}
		}
		times := []unix.Timespec{{Nsec: unix.UTIME_OMIT}, {Nsec: unix.UTIME_OMIT}}
		for i, get := range []func() (time.Time, bool){in.GetATime, in.GetMTime} {
			if at, ok := get(); ok {
				times[i] = unix.Timespec{Sec: at.Unix(), Nsec: int64(at.Nanosecond())}
			}
		}
		return unix.UtimesNanoAt(handle, "", times, unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW)
	})
	return cmp.Or(failure, n.Getattr(ctx, nil, out))
}

// Readlink implements fs.NodeReadlinker.
func (n *node) Readlink(context.Context) ([]byte, syscall.Errno) {
	var target string
	failure := n.with(func(handle int, _ *unix.Statx_t) (err error) {
		target, err = folder.Readlink(handle)
		return err
	})
	return []byte(target), failure
}

// Statfs implements fs.NodeStatfser.
func (n *node) Statfs(_ context.Context, out *fuse.StatfsOut) syscall.Errno {
	disk, err := n.tree.Statfs()
	*out = fuse.StatfsOut{
		Blocks: disk.Blocks, Bfree: disk.Bfree, Bavail: disk.Bavail, Files: disk.Files, Ffree: disk.Ffree,
		Bsize: uint32(disk.Bsize), Frsize: uint32(disk.Bsize), NameLen: uint32(disk.Namelen),
	}
	return errno(err)
}
