package sharefs

import (
	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/lisafs"
	"gvisor.dev/gvisor/pkg/marshal/primitive"
)

// topDir is the directory that lists the shares. It exists only here.
type topDir struct {
	inert
	server *Server
}

var topStat = lisafs.Statx{Mask: unix.STATX_BASIC_STATS, Mode: unix.S_IFDIR | 0o555, Nlink: 2, Ino: 1, Blksize: 4096}

func (*topDir) Stat() (lisafs.Statx, error) { return topStat, nil }

func (d *topDir) Walk(name string) (*lisafs.ControlFD, lisafs.Statx, error) {
	t := d.server.find(name)
	if t == nil {
		return d.server.missing(d.FD(), name)
	}
	handle, err := t.Root()
	return d.server.newControl(d.FD(), name, t, handle, err)
}

func (d *topDir) WalkStat(path lisafs.StringArray, record func(lisafs.Statx)) error {
	d.server.restore.over.Store(true)
	if len(path) > 0 && path[0] == "" {
		record(topStat)
		path = path[1:]
	}
	if len(path) == 0 {
		return nil
	}
	t := d.server.find(path[0])
	if t == nil {
		return nil
	}
	handle, err := t.Root()
	if err != nil {
		return err
	}
	defer unix.Close(handle)
	return t.walkStat(handle, true, path[1:], record)
}

func (d *topDir) Open(flags uint32) (*lisafs.OpenFD, int, error) {
	list := &topList{inertOpen: inertOpen{refusal: unix.EISDIR}, server: d.server}
	list.Init(d.FD(), flags, list)
	return list.FD(), -1, nil
}

type topList struct {
	inertOpen
	server *Server
}

// Getdent64 gives every name in its first answer: there are few.
func (l *topList) Getdent64(_ uint32, rewind bool, record func(lisafs.Dirent64)) error {
	if rewind {
		for i, name := range l.server.names() {
			record(lisafs.Dirent64{
				Ino: primitive.Uint64(i + 2), Off: primitive.Uint64(i + 1), Type: unix.DT_DIR, Name: lisafs.SizedString(name),
			})
		}
	}
	return nil
}
