package sharefs

import (
	"strings"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/abi/linux"
	"gvisor.dev/gvisor/pkg/lisafs"
)

// vanished stands in for a file that a saved guest had open, and that was
// deleted before the restore. A kernel gives up its whole restore if one such
// file is missing. With a stand-in the guest runs on, and the descriptor
// answers ESTALE, as it would on NFS.
//
// A restoring kernel only ever walks. A running one checks each path with
// WalkStat before it walks, so the first WalkStat marks the end of the restore.
type vanished struct {
	inert
	server *Server
	stat   lisafs.Statx
}

// missing answers a walk to a name that does not exist.
func (s *Server) missing(parent *lisafs.ControlFD, name string) (*lisafs.ControlFD, lisafs.Statx, error) {
	if s.running.Load() {
		return nil, lisafs.Statx{}, unix.ENOENT
	}
	v := &vanished{
		inert:  inert{refusal: unix.ESTALE},
		server: s,
		stat:   lisafs.Statx{Mask: unix.STATX_INO | unix.STATX_NLINK, Ino: 1<<32 + s.vanished.Add(1)},
	}
	// The walk does not say what the file was, so this is a guess. A wrong one
	// matters only if a directory is then walked, or a file opened for writing.
	kind := linux.FileMode(linux.ModeDirectory)
	if strings.LastIndexByte(name, '.') > 0 {
		kind = linux.ModeRegular
	}
	v.Init(parent.Conn(), childNode(parent, name), kind, v)
	return v.FD(), v.stat, nil
}

func (v *vanished) Stat() (lisafs.Statx, error) { return v.stat, nil }

func (v *vanished) Walk(name string) (*lisafs.ControlFD, lisafs.Statx, error) {
	return v.server.missing(v.FD(), name)
}

func (v *vanished) WalkStat(path lisafs.StringArray, record func(lisafs.Statx)) error {
	v.server.running.Store(true)
	if len(path) > 0 && path[0] == "" {
		record(v.stat)
	}
	return nil
}

func (v *vanished) Open(flags uint32) (*lisafs.OpenFD, int, error) {
	file := &inertOpen{refusal: unix.ESTALE}
	file.Init(v.FD(), flags, file)
	return file.FD(), -1, nil
}
