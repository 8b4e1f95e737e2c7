package sharefs

import (
	"errors"
	"strings"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/lisafs"

	"github.com/hutchbox/hutch/internal/share/folder"
)

// control is a file of any type in a share.
type control struct {
	inert
	server *Server
	tree   *tree
	handle int
}

// newControl takes over handle, which is name in parent, unless err is set.
func (s *Server) newControl(parent *lisafs.ControlFD, name string, t *tree, handle int, err error) (*lisafs.ControlFD, lisafs.Statx, error) {
	c, stat, err := s.adopt(parent, name, t, handle, err)
	if err != nil {
		return nil, stat, err
	}
	return c.FD(), stat, nil
}

func (s *Server) adopt(parent *lisafs.ControlFD, name string, t *tree, handle int, err error) (*control, lisafs.Statx, error) {
	if err != nil {
		return nil, lisafs.Statx{}, errno(err)
	}
	stat, err := t.stat(handle)
	if err != nil {
		unix.Close(handle)
		return nil, stat, err
	}
	c := &control{server: s, tree: t, handle: handle}
	c.Init(parent.Conn(), childNode(parent, name), linux.FileMode(stat.Mode), c)
	return c, stat, nil
}

func (t *tree) stat(handle int) (lisafs.Statx, error) {
	st, err := t.Stat(handle)
	if err != nil {
		return lisafs.Statx{}, errno(err)
	}
	// The kernel would take one for its own device of that number.
	if folder.Is(&st, unix.S_IFBLK) || folder.Is(&st, unix.S_IFCHR) {
		return lisafs.Statx{}, unix.EPERM
	}
	when := func(t unix.StatxTimestamp) lisafs.StatxTimestamp {
		return lisafs.StatxTimestamp{Sec: t.Sec, Nsec: t.Nsec}
	}
	return lisafs.Statx{
		Mask: st.Mask & (unix.STATX_BASIC_STATS | unix.STATX_BTIME), Mode: st.Mode, UID: st.Uid, GID: st.Gid,
		Ino: st.Ino, Nlink: st.Nlink, Size: st.Size, Blksize: st.Blksize, Blocks: st.Blocks,
		Atime: when(st.Atime), Btime: when(st.Btime), Ctime: when(st.Ctime), Mtime: when(st.Mtime),
		DevMajor: t.serial, DevMinor: st.Dev_major<<20 | st.Dev_minor,
	}, nil
}

// walkStat describes dir if self is set, then each step of path that exists.
func (t *tree) walkStat(dir int, self bool, path []string, record func(lisafs.Statx)) error {
	if self {
		stat, err := t.stat(dir)
		if err != nil {
			return err
		}
		record(stat)
	}
	for i, name := range path {
		child, err := t.Child(dir, name)
		if i > 0 {
			unix.Close(dir)
		}
		if errors.Is(err, unix.ENOENT) {
			return nil
		} else if err != nil {
			return err
		}
		stat, err := t.stat(child)
		if err == nil {
			record(stat)
		}
		if err != nil || stat.Mode&unix.S_IFMT != unix.S_IFDIR || i == len(path)-1 {
			unix.Close(child)
			return err
		}
		dir = child
	}
	return nil
}

func (t *tree) usable() error {
	if t.withdrawn.Load() {
		return unix.ESTALE
	}
	return nil
}

func (t *tree) writable() error {
	if t.entry.ReadOnly {
		return unix.EROFS
	}
	return t.usable()
}

func (c *control) Close() { unix.Close(c.handle) }

func (c *control) Stat() (lisafs.Statx, error) { return c.tree.stat(c.handle) }

// restoring is never true of a root, which nobody else changes.
func (c *control) restoring() bool { return c.tree.serial != 0 && c.server.restoring() }

func (c *control) Walk(name string) (*lisafs.ControlFD, lisafs.Statx, error) {
	if err := c.tree.usable(); err != nil {
		return nil, lisafs.Statx{}, err
	}
	handle, err := c.tree.Child(c.handle, name)
	if errors.Is(err, unix.ENOENT) && c.restoring() {
		return c.server.missing(c.FD(), name)
	}
	return c.server.newControl(c.FD(), name, c.tree, handle, err)
}

func (c *control) WalkStat(path lisafs.StringArray, record func(lisafs.Statx)) error {
	if c.restoring() {
		c.server.restore.over.Store(true)
	}
	if err := c.tree.usable(); err != nil {
		return err
	}
	if len(path) > 0 && path[0] == "" {
		return c.tree.walkStat(c.handle, true, path[1:], record)
	}
	return c.tree.walkStat(c.handle, false, path, record)
}

func (c *control) SetStat(req lisafs.SetStatReq) (failed uint32, failure error) {
	if err := c.tree.writable(); err != nil {
		return req.Mask, err
	}
	try := func(mask uint32, set func() error) {
		if req.Mask&mask != 0 {
			if err := set(); err != nil {
				failed, failure = failed|req.Mask&mask, errno(err)
			}
		}
	}
	try(unix.STATX_SIZE, func() error { return c.tree.Truncate(c.handle, int64(req.Size)) })
	try(unix.STATX_MODE|unix.STATX_UID|unix.STATX_GID, func() error {
		attrs := folder.Unchanged
		if req.Mask&unix.STATX_MODE != 0 {
			attrs.Mode = req.Mode & 0o7777
		}
		if req.Mask&unix.STATX_UID != 0 {
			attrs.UID = uint32(req.UID)
		}
		if req.Mask&unix.STATX_GID != 0 {
			attrs.GID = uint32(req.GID)
		}
		return c.tree.SetAttrs(c.handle, attrs)
	})
	try(unix.STATX_ATIME|unix.STATX_MTIME, func() error {
		times := []unix.Timespec{{Nsec: unix.UTIME_OMIT}, {Nsec: unix.UTIME_OMIT}}
		if req.Mask&unix.STATX_ATIME != 0 {
			times[0] = unix.Timespec{Sec: req.Atime.Sec, Nsec: req.Atime.Nsec}
		}
		if req.Mask&unix.STATX_MTIME != 0 {
			times[1] = unix.Timespec{Sec: req.Mtime.Sec, Nsec: req.Mtime.Nsec}
		}
		return unix.UtimesNanoAt(c.handle, "", times, unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW)
	})
	return failed, failure
}

func (c *control) Open(flags uint32) (*lisafs.OpenFD, int, error) {
	allowed := c.tree.writable
	if flags == unix.O_RDONLY {
		allowed = c.tree.usable
	}
	if err := allowed(); err != nil {
		return nil, -1, err
	}
	file, err := c.tree.Open(c.handle, int(flags))
	if errors.Is(err, unix.ESTALE) {
		file, err = c.openSuccessor(int(flags))
	}
	if err != nil {
		return nil, -1, errno(err)
	}
	open, donated := c.newOpenFile(file, flags)
	return open, donated, nil
}

// openSuccessor opens what has taken this file's name since the kernel looked
// it up, so that replacing a file is atomic for its readers in other sandboxes.
func (c *control) openSuccessor(flags int) (file *folder.File, err error) {
	_, path, _ := strings.Cut(strings.TrimPrefix(c.Node().FilePath(), "/"), "/")
	for range 16 {
		var handle int
		if handle, err = c.tree.Find(path); err != nil {
			break
		}
		file, err = c.tree.Open(handle, flags)
		unix.Close(handle)
		if !errors.Is(err, unix.ESTALE) {
			break
		}
	}
	return file, err
}

func attrs(mode linux.FileMode, uid lisafs.UID, gid lisafs.GID) folder.Attrs {
	return folder.Attrs{UID: uint32(uid), GID: uint32(gid), Mode: uint32(mode) & 0o7777}
}

func (c *control) OpenCreate(mode linux.FileMode, uid lisafs.UID, gid lisafs.GID, name string, flags uint32) (*lisafs.ControlFD, lisafs.Statx, *lisafs.OpenFD, int, error) {
	if c.restoring() {
		if err := c.taken(name); err != nil {
			return nil, lisafs.Statx{}, nil, -1, err
		}
		return c.server.remakeFile(c.FD(), name, mode, flags)
	}
	if err := c.tree.writable(); err != nil {
		return nil, lisafs.Statx{}, nil, -1, err
	}
	handle, file, err := c.tree.Create(c.handle, name, attrs(mode, uid, gid), int(flags))
	child, stat, err := c.server.adopt(c.FD(), name, c.tree, handle, err)
	if err != nil {
		if file != nil {
			file.Close()
		}
		return nil, stat, nil, -1, err
	}
	open, donated := child.newOpenFile(file, flags)
	return child.FD(), stat, open, donated, nil
}

// add runs create, which makes name in this directory and returns its handle.
func (c *control) add(name string, create func() (int, error)) (*lisafs.ControlFD, lisafs.Statx, error) {
	if err := c.tree.writable(); err != nil {
		return nil, lisafs.Statx{}, err
	}
	handle, err := create()
	return c.server.newControl(c.FD(), name, c.tree, handle, err)
}

func (c *control) Mkdir(mode linux.FileMode, uid lisafs.UID, gid lisafs.GID, name string) (*lisafs.ControlFD, lisafs.Statx, error) {
	if c.restoring() {
		if err := c.taken(name); err != nil {
			return nil, lisafs.Statx{}, err
		}
		return c.server.remakeDir(c.FD(), name)
	}
	return c.add(name, func() (int, error) { return c.tree.Mkdir(c.handle, name, attrs(mode, uid, gid)) })
}

// Mknod makes regular files only. On EPERM the kernel keeps a FIFO or a socket
// to itself, and refuses a device.
func (c *control) Mknod(mode linux.FileMode, uid lisafs.UID, gid lisafs.GID, name string, _, _ uint32) (*lisafs.ControlFD, lisafs.Statx, error) {
	return c.add(name, func() (int, error) {
		if mode.FileType() != linux.ModeRegular {
			return -1, unix.EPERM
		}
		handle, file, err := c.tree.Create(c.handle, name, attrs(mode, uid, gid), unix.O_RDONLY)
		if err == nil {
			file.Close()
		}
		return handle, err
	})
}

func (c *control) Symlink(name, target string, _ lisafs.UID, _ lisafs.GID) (*lisafs.ControlFD, lisafs.Statx, error) {
	return c.add(name, func() (int, error) { return c.tree.Symlink(c.handle, name, target) })
}

// sibling returns dir if it is in the same share.
func (c *control) sibling(dir lisafs.ControlFDImpl) (*control, error) {
	if other, ok := dir.(*control); ok && other.tree == c.tree {
		return other, c.tree.writable()
	}
	return nil, unix.EXDEV
}

func (c *control) Link(dir lisafs.ControlFDImpl, name string) (*lisafs.ControlFD, lisafs.Statx, error) {
	to, err := c.sibling(dir)
	if err != nil {
		return nil, lisafs.Statx{}, err
	}
	return to.add(name, func() (int, error) { return c.tree.Link(to.handle, name, c.handle) })
}

func (c *control) Unlink(name string, flags uint32) error {
	if c.restoring() {
		return c.server.unmake(c.FD(), name)
	}
	if err := c.tree.writable(); err != nil {
		return err
	}
	return errno(c.tree.Unlink(c.handle, name, int(flags)))
}

func (c *control) RenameAt(from string, dir lisafs.ControlFDImpl, to string) error {
	return c.RenameAt2(from, dir, to, 0)
}

func (c *control) RenameAt2(from string, dir lisafs.ControlFDImpl, to string, flags uint32) error {
	other, err := c.sibling(dir)
	if err != nil {
		return err
	}
	return errno(c.tree.Rename(c.handle, from, other.handle, to, uint(flags)))
}

func (c *control) Readlink(buffer func(uint32) []byte) (uint16, error) {
	target, err := folder.Readlink(c.handle)
	if err != nil {
		return 0, err
	}
	return uint16(copy(buffer(uint32(len(target))), target)), nil
}

func (c *control) StatFS() (lisafs.StatFS, error) {
	disk, err := c.tree.Statfs()
	return lisafs.StatFS{
		Type: uint64(disk.Type), BlockSize: disk.Bsize, Blocks: disk.Blocks, BlocksFree: disk.Bfree,
		BlocksAvailable: disk.Bavail, Files: disk.Files, FilesFree: disk.Ffree, NameLength: uint64(disk.Namelen),
	}, errno(err)
}
