package layer

import (
	"bufio"
	"bytes"
	"encoding/gob"
	"errors"
	"io"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/fault"
)

// Pack writes the tree beneath the directory dir. It leaves out sockets.
func Pack(w io.Writer, dir int) error {
	out := bufio.NewWriterSize(w, ChunkSize)
	p := packer{Encoder: gob.NewEncoder(out), linked: map[uint64]bool{}, buffer: make([]byte, ChunkSize)}
	if err := Walk(dir, p.add, p.end); err != nil {
		return err
	}
	return out.Flush()
}

type packer struct {
	*gob.Encoder
	linked map[uint64]bool
	buffer []byte
}

func (p packer) end() error { return p.Encode(Record{Kind: End}) }

func (p packer) add(parent int, name string, st *unix.Stat_t) error {
	r := Record{Name: name, Mode: st.Mode & 0o7777, UID: st.Uid, GID: st.Gid, Seconds: st.Mtim.Sec, Nanoseconds: st.Mtim.Nsec}
	switch st.Mode & unix.S_IFMT {
	case unix.S_IFDIR:
		r.Kind = Dir
		return p.addOpened(parent, r)
	case unix.S_IFREG:
		if st.Nlink > 1 {
			if p.linked[st.Ino] {
				return p.Encode(Record{Kind: Link, Name: name, Inode: st.Ino})
			}
			r.Inode, p.linked[st.Ino] = st.Ino, true
		}
		r.Kind, r.Size = File, st.Size
		return p.addOpened(parent, r)
	case unix.S_IFLNK:
		n, err := unix.Readlinkat(parent, name, p.buffer)
		if err != nil {
			return err
		}
		r.Kind, r.Bytes = Symlink, p.buffer[:n]
	case unix.S_IFIFO:
		r.Kind = Fifo
	case unix.S_IFCHR: // no guest can make a real device
		r.Kind = Whiteout
	default:
		return nil
	}
	return p.Encode(r)
}

// addOpened writes a directory's or a file's record, and a file's contents.
func (p packer) addOpened(parent int, r Record) error {
	fd, err := unix.Openat(parent, r.Name, unix.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if errors.Is(err, unix.EWOULDBLOCK) {
		return fault.New(fault.Conflict, "a process in the sandbox holds a lease on the file %.64q; end it first", r.Name)
	} else if err != nil {
		return err
	}
	defer unix.Close(fd)
	if r.Xattrs, err = p.xattrs(fd); err != nil {
		return err
	}
	if err := p.Encode(r); err != nil || r.Kind == Dir {
		return err
	}
	for at := int64(0); at < r.Size; {
		if at, err = unix.Seek(fd, at, unix.SEEK_DATA); errors.Is(err, unix.ENXIO) {
			break
		} else if err != nil {
			return err
		}
		hole, err := unix.Seek(fd, at, unix.SEEK_HOLE)
		for hole = min(hole, r.Size); err == nil && at < hole; {
			var n int
			if n, err = unix.Pread(fd, p.buffer[:min(hole-at, ChunkSize)], at); n == 0 {
				return io.ErrUnexpectedEOF
			} else if err == nil {
				err = p.Encode(Record{Kind: Data, Offset: at, Bytes: p.buffer[:n]})
				at += int64(n)
			}
		}
		if err != nil {
			return err
		}
	}
	return p.end()
}

func (p packer) xattrs(fd int) (map[string][]byte, error) {
	n, err := unix.Flistxattr(fd, p.buffer)
	if errors.Is(err, unix.E2BIG) || n == 0 { // with over 64 KiB of names, nobody can list them
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	found := map[string][]byte{}
	for name := range strings.SplitSeq(string(p.buffer[:n-1]), "\x00") {
		if portable(name) {
			if n, err = unix.Fgetxattr(fd, name, p.buffer); err != nil {
				return nil, err
			}
			found[name] = bytes.Clone(p.buffer[:n])
		}
	}
	return found, nil
}

// portable is false of the attributes that only mean something on one host or mount.
func portable(name string) bool {
	switch name {
	case "user.overlay.origin", "user.overlay.impure", "user.overlay.uuid":
		return false
	case "security.capability", "system.posix_acl_access", "system.posix_acl_default":
		return true
	}
	return strings.HasPrefix(name, "user.")
}
