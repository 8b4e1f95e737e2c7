package folder

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// DefaultID is the uid and gid of the guest's default user, who owns every
// file that has no other owner on record.
const DefaultID = 1000

// Keep, in a field of Attrs, leaves that attribute as it is or at its default.
const Keep = ^uint32(0)

// Attrs are a file's owner and permissions as guests see them.
type Attrs struct{ UID, GID, Mode uint32 }

// Unchanged keeps every attribute.
var Unchanged = Attrs{UID: Keep, GID: Keep, Mode: Keep}

// Over fills the fields of a that are Keep from old.
func (a Attrs) Over(old Attrs) Attrs {
	pick := func(value, old uint32) uint32 {
		if value == Keep {
			return old
		}
		return value
	}
	return Attrs{UID: pick(a.UID, old.UID), GID: pick(a.GID, old.GID), Mode: pick(a.Mode, old.Mode) & 0o7777}
}

// AttrsOf returns the attributes in a result of Stat.
func AttrsOf(st *unix.Statx_t) Attrs {
	return Attrs{UID: st.Uid, GID: st.Gid, Mode: uint32(st.Mode) & 0o7777}
}

// ownerAttribute holds "1 UID GID MODE": a version, then decimal numbers.
const ownerAttribute = "user.hutch.owner"

func (a Attrs) record() []byte { return fmt.Appendf(nil, "1 %d %d %d", a.UID, a.GID, a.Mode) }

func parseRecord(record []byte) (Attrs, error) {
	fields := strings.Split(string(record), " ")
	if len(fields) != 4 || fields[0] != "1" {
		return Attrs{}, unix.EIO
	}
	var numbers [3]uint32
	for i, field := range fields[1:] {
		n, err := strconv.ParseUint(field, 10, 32)
		if err != nil {
			return Attrs{}, unix.EIO
		}
		numbers[i] = uint32(n)
	}
	return Attrs{UID: numbers[0], GID: numbers[1], Mode: numbers[2] & 0o7777}, nil
}

// Stat describes a handle or an open file as guests see it.
func (f *Folder) Stat(handle int) (unix.Statx_t, error) {
	st, err := hostStat(handle, "")
	if err != nil {
		return st, err
	}
	st.Uid, st.Gid = DefaultID, DefaultID
	if f.system {
		st.Uid, st.Gid = 0, 0
	}
	if !f.IsVolume() || !hasAttrs(&st) {
		return st, nil
	}
	st.Mode &= unix.S_IFMT | 0o777
	fd, err := f.proc.reopen(handle, unix.O_RDONLY)
	if err != nil {
		return st, err
	}
	defer unix.Close(fd)
	var record [48]byte
	n, err := unix.Fgetxattr(fd, ownerAttribute, record[:])
	if errors.Is(err, unix.ENODATA) {
		return st, nil
	} else if err != nil {
		return st, err
	}
	a, err := parseRecord(record[:n])
	st.Uid, st.Gid, st.Mode = a.UID, a.GID, st.Mode&unix.S_IFMT|uint16(a.Mode)
	return st, err
}

// hasAttrs is false for links, which Linux gives neither a mode nor user attributes.
func hasAttrs(st *unix.Statx_t) bool { return Is(st, unix.S_IFREG) || Is(st, unix.S_IFDIR) }

// hostMode is the mode on the host of a file that guests see with mode.
func (f *Folder) hostMode(mode uint32, isDir bool) uint32 {
	switch {
	case f.IsVolume() && isDir:
		return mode&0o777 | 0o700
	case f.IsVolume():
		return mode&0o777 | 0o600
	case isDir:
		return mode & (unix.S_ISGID | unix.S_ISVTX | 0o777)
	default:
		return mode & 0o777
	}
}

// SetAttrs changes a handle's attributes. A new owner for a link, or for
// anything in a host mount, is accepted and has no effect.
func (f *Folder) SetAttrs(handle int, a Attrs) error {
	return f.change(func(*tally) error { return f.setAttrs(handle, a) })
}

func (f *Folder) setAttrs(handle int, a Attrs) error {
	host, err := hostStat(handle, "")
	switch {
	case err != nil:
		return err
	case a.Mode == Keep && (!f.IsVolume() || !hasAttrs(&host)):
		return nil
	case !hasAttrs(&host):
		return unix.EOPNOTSUPP
	case !f.IsVolume():
		return f.chmod(handle, f.hostMode(a.Mode, Is(&host, unix.S_IFDIR)))
	}
	seen, err := f.Stat(handle)
	if err != nil {
		return err
	}
	fd, err := f.proc.reopen(handle, unix.O_RDONLY)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return f.record(fd, &host, a.Over(AttrsOf(&seen)))
}

func (f *Folder) chmod(handle int, mode uint32) error {
	return unix.Fchmodat(int(f.proc), strconv.Itoa(handle), mode, 0)
}

// record stores a on a volume's open file, with no attribute if the host's mode says it all.
func (f *Folder) record(fd int, host *unix.Statx_t, a Attrs) error {
	mode := f.hostMode(a.Mode, Is(host, unix.S_IFDIR))
	plain := a == Attrs{UID: DefaultID, GID: DefaultID, Mode: mode}
	if isDirect(host) {
		mode |= directMark
	}
	if err := unix.Fchmod(fd, mode); err != nil {
		return err
	}
	if !plain {
		return unix.Fsetxattr(fd, ownerAttribute, a.record(), 0)
	}
	if err := unix.Fremovexattr(fd, ownerAttribute); !errors.Is(err, unix.ENODATA) {
		return err
	}
	return nil
}

// adopt gives a volume's new entry its host owner and its attributes.
func (f *Folder) adopt(handle int, a Attrs) error {
	if !f.IsVolume() {
		return nil
	}
	if f.hostUID >= 0 {
		if err := unix.Fchownat(handle, "", f.hostUID, f.hostGID, unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW); err != nil {
			return err
		}
	}
	return f.setAttrs(handle, a)
}
