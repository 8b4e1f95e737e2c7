package sharefs

import (
	"errors"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/lisafs"

	"github.com/hutchbox/hutch/internal/share/folder"
)

// restore keeps a kernel's restore from depending on what became of its shares
// meanwhile. The kernel gives up altogether if one of these steps fails:
//
//   - It walks to each file that the guest had open. One that is gone gets a
//     stand-in, so that only calls on that descriptor fail, as on NFS.
//   - It makes each open file that was already deleted again, fills it, opens it
//     and deletes it. Those are made in memory, so that this works in a share
//     that is full or read-only, and no one else sees it.
//
// A restoring kernel never calls WalkStat, and a running one calls it before
// anything else that it does with a path. So the first marks the end.
type restore struct {
	over atomic.Bool
	// standIns numbers the stand-ins' inodes.
	standIns atomic.Uint64

	mu sync.Mutex
	// remade maps a path to the memfd made for it, or to -1 for a directory.
	remade map[string]int
	// scratch is the share that those files belong to.
	scratch *tree
}

func (s *Server) restoring() bool { return !s.restore.over.Load() }

func pathOf(parent *lisafs.ControlFD, name string) string {
	return parent.Node().FilePath() + "/" + name
}

// missing answers a walk to a name that does not exist.
func (s *Server) missing(parent *lisafs.ControlFD, name string) (*lisafs.ControlFD, lisafs.Statx, error) {
	if !s.restoring() {
		return nil, lisafs.Statx{}, unix.ENOENT
	}
	r := &s.restore
	r.mu.Lock()
	defer r.mu.Unlock()
	if memfd, ok := r.remade[pathOf(parent, name)]; ok && memfd >= 0 {
		handle, err := unix.Dup(memfd)
		return s.newControl(parent, name, r.scratch, handle, err)
	}
	return s.newStandIn(parent, name)
}

// remake notes that name in parent is now memfd, which it takes over.
func (s *Server) remake(parent *lisafs.ControlFD, name string, memfd int) (scratch *tree, err error) {
	r := &s.restore
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.scratch == nil {
		// Any folder will do: it is used only on handles.
		anywhere, err := folder.OpenHost(s.proc, int(s.proc))
		if err != nil {
			unix.Close(memfd)
			return nil, err
		}
		r.scratch, r.remade = &tree{Folder: anywhere, serial: ^uint32(0)}, map[string]int{}
	}
	if _, taken := r.remade[pathOf(parent, name)]; taken {
		unix.Close(memfd)
		return nil, unix.EEXIST
	}
	r.remade[pathOf(parent, name)] = memfd
	return r.scratch, nil
}

func (s *Server) remakeFile(parent *lisafs.ControlFD, name string, mode linux.FileMode, flags uint32) (*lisafs.ControlFD, lisafs.Statx, *lisafs.OpenFD, int, error) {
	memfd, err := unix.MemfdCreate("deleted", unix.MFD_CLOEXEC)
	var scratch *tree
	if err == nil {
		scratch, err = s.remake(parent, name, memfd)
	}
	handle := -1
	if err == nil {
		_ = unix.Fchmod(memfd, uint32(mode)&0o777|0o600)
		handle, err = unix.Dup(memfd)
	}
	child, stat, err := s.adopt(parent, name, scratch, handle, err)
	if err != nil {
		return nil, stat, nil, -1, err
	}
	open, donated, err := child.Open(flags)
	if err != nil {
		child.RemoveFromConn()
	}
	return child.FD(), stat, open, donated, err
}

func (s *Server) remakeDir(parent *lisafs.ControlFD, name string) (*lisafs.ControlFD, lisafs.Statx, error) {
	if _, err := s.remake(parent, name, -1); err != nil {
		return nil, lisafs.Statx{}, err
	}
	return s.newStandIn(parent, name)
}

// unmake deletes a file that was remade. Its open descriptors keep it.
func (s *Server) unmake(parent *lisafs.ControlFD, name string) error {
	r := &s.restore
	r.mu.Lock()
	defer r.mu.Unlock()
	memfd, ok := r.remade[pathOf(parent, name)]
	if !ok {
		return unix.ENOENT
	}
	delete(r.remade, pathOf(parent, name))
	unix.Close(memfd)
	return nil
}

// taken returns EEXIST if name is a real file, on which the kernel picks another name.
func (c *control) taken(name string) error {
	handle, err := c.tree.Child(c.handle, name)
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	unix.Close(handle)
	return unix.EEXIST
}

// standIn is an empty file or directory that exists nowhere.
type standIn struct {
	inert
	server *Server
	stat   lisafs.Statx
}

func (s *Server) newStandIn(parent *lisafs.ControlFD, name string) (*lisafs.ControlFD, lisafs.Statx, error) {
	f := &standIn{
		inert:  inert{refusal: unix.ESTALE},
		server: s,
		stat:   lisafs.Statx{Mask: unix.STATX_INO | unix.STATX_NLINK | unix.STATX_SIZE, Ino: 1<<32 + s.restore.standIns.Add(1)},
	}
	// The walk does not say what the file was, and only a directory can be walked
	// further. The kernel is told no type, so it keeps the one that it saved.
	f.Init(parent.Conn(), childNode(parent, name), unix.S_IFDIR, f)
	return f.FD(), f.stat, nil
}

func (f *standIn) Stat() (lisafs.Statx, error) { return f.stat, nil }

func (f *standIn) Walk(name string) (*lisafs.ControlFD, lisafs.Statx, error) {
	return f.server.missing(f.FD(), name)
}

func (f *standIn) WalkStat(path lisafs.StringArray, record func(lisafs.Statx)) error {
	f.server.restore.over.Store(true)
	if len(path) > 0 && path[0] == "" {
		record(f.stat)
	}
	return nil
}

func (f *standIn) Open(flags uint32) (*lisafs.OpenFD, int, error) {
	file := &inertOpen{refusal: unix.ESTALE}
	file.Init(f.FD(), flags, file)
	return file.FD(), -1, nil
}

func (f *standIn) OpenCreate(mode linux.FileMode, uid lisafs.UID, gid lisafs.GID, name string, flags uint32) (*lisafs.ControlFD, lisafs.Statx, *lisafs.OpenFD, int, error) {
	if f.server.restoring() {
		return f.server.remakeFile(f.FD(), name, mode, flags)
	}
	return f.inert.OpenCreate(mode, uid, gid, name, flags)
}

func (f *standIn) Mkdir(mode linux.FileMode, uid lisafs.UID, gid lisafs.GID, name string) (*lisafs.ControlFD, lisafs.Statx, error) {
	if f.server.restoring() {
		return f.server.remakeDir(f.FD(), name)
	}
	return f.inert.Mkdir(mode, uid, gid, name)
}

func (f *standIn) Unlink(name string, _ uint32) error { return f.server.unmake(f.FD(), name) }
