package sharefs

import (
	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/lisafs"
)

// inert is a file that refuses everything. The other kinds embed it, so what
// they do not define stays refused: host sockets above all.
type inert struct {
	lisafs.ControlFD
	// refusal is the answer to a change.
	refusal unix.Errno
}

func (f *inert) refuse() error {
	if f.refusal == 0 {
		return unix.EROFS
	}
	return f.refusal
}

func (f *inert) FD() *lisafs.ControlFD { return &f.ControlFD }
func (*inert) Close()                  {}
func (*inert) Renamed()                {}

func (f *inert) SetStat(req lisafs.SetStatReq) (uint32, error) { return req.Mask, f.refuse() }

func (f *inert) OpenCreate(linux.FileMode, lisafs.UID, lisafs.GID, string, uint32) (*lisafs.ControlFD, lisafs.Statx, *lisafs.OpenFD, int, error) {
	return nil, lisafs.Statx{}, nil, -1, f.refuse()
}

func (f *inert) Mkdir(linux.FileMode, lisafs.UID, lisafs.GID, string) (*lisafs.ControlFD, lisafs.Statx, error) {
	return nil, lisafs.Statx{}, f.refuse()
}

func (f *inert) Mknod(linux.FileMode, lisafs.UID, lisafs.GID, string, uint32, uint32) (*lisafs.ControlFD, lisafs.Statx, error) {
	return nil, lisafs.Statx{}, f.refuse()
}

func (f *inert) Symlink(string, string, lisafs.UID, lisafs.GID) (*lisafs.ControlFD, lisafs.Statx, error) {
	return nil, lisafs.Statx{}, f.refuse()
}

func (f *inert) Link(lisafs.ControlFDImpl, string) (*lisafs.ControlFD, lisafs.Statx, error) {
	return nil, lisafs.Statx{}, f.refuse()
}

func (f *inert) Unlink(string, uint32) error                                  { return f.refuse() }
func (f *inert) RenameAt(string, lisafs.ControlFDImpl, string) error          { return f.refuse() }
func (f *inert) RenameAt2(string, lisafs.ControlFDImpl, string, uint32) error { return f.refuse() }
func (f *inert) Readlink(func(uint32) []byte) (uint16, error)                 { return 0, f.refuse() }

func (*inert) StatFS() (lisafs.StatFS, error) {
	return lisafs.StatFS{BlockSize: 4096, NameLength: linux.NAME_MAX}, nil
}

func (*inert) Connect(uint32) (int, error) { return -1, unix.ECONNREFUSED }

func (*inert) ConnectWithCreds(uint32, lisafs.UID, lisafs.GID) (int, error) {
	return -1, unix.ECONNREFUSED
}

func (*inert) ConnectWithGroups(uint32, lisafs.UID, lisafs.GID, []lisafs.GID) (int, error) {
	return -1, unix.ECONNREFUSED
}

// BindAt answers EPERM, on which the kernel keeps the socket to itself.
func (*inert) BindAt(string, uint32, linux.FileMode, lisafs.UID, lisafs.GID) (*lisafs.ControlFD, lisafs.Statx, *lisafs.BoundSocketFD, int, error) {
	return nil, lisafs.Statx{}, nil, -1, unix.EPERM
}

// Guests get no extended attributes: those hold a volume's owners, and on a
// host mount could grant capabilities or access.

func (*inert) GetXattr(string, uint32, func(uint32) []byte) (uint16, error) { return 0, unix.ENODATA }
func (*inert) ListXattr(uint64) (lisafs.StringArray, error)                 { return nil, nil }
func (*inert) SetXattr(string, string, uint32) error                        { return unix.EOPNOTSUPP }
func (*inert) RemoveXattr(string) error                                     { return unix.ENODATA }

// inertOpen is an open file that has no contents.
type inertOpen struct {
	lisafs.OpenFD
	refusal unix.Errno
}

func (f *inertOpen) FD() *lisafs.OpenFD                   { return &f.OpenFD }
func (f *inertOpen) Stat() (lisafs.Statx, error)          { return f.ControlFD().Stat() }
func (f *inertOpen) Read([]byte, uint64) (uint64, error)  { return 0, f.refusal }
func (f *inertOpen) Write([]byte, uint64) (uint64, error) { return 0, f.refusal }
func (f *inertOpen) Allocate(_, _, _ uint64) error        { return f.refusal }
func (*inertOpen) Close()                                 {}
func (*inertOpen) Renamed()                               {}
func (*inertOpen) Sync() error                            { return nil }
func (*inertOpen) Flush() error                           { return nil }

func (f *inertOpen) Getdent64(uint32, bool, func(lisafs.Dirent64)) error { return f.refusal }
