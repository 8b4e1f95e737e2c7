package volume

import (
	"cmp"
	"errors"
	"net/http"
	"path"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/share/folder"
)

// The bounds of one listing.
const (
	maxDepth   = 100
	maxEntries = 100_000
	maxText    = 16 << 20 // bytes of paths and link targets
)

// stat is an entry as the content API reports it.
type stat struct {
	Name   string    `json:"name"`
	Type   string    `json:"type"`
	Path   string    `json:"path"`
	Size   uint64    `json:"size"`
	Mode   uint32    `json:"mode"`
	UID    uint32    `json:"uid"`
	GID    uint32    `json:"gid"`
	Atime  time.Time `json:"atime"`
	Mtime  time.Time `json:"mtime"`
	Ctime  time.Time `json:"ctime"`
	Target string    `json:"target,omitempty"`
}

const directory = "directory"

func (c *call) describe(handle int, at string) (stat, error) {
	st, err := c.volume.Stat(handle)
	if err != nil {
		return stat{}, err
	}
	attrs := folder.AttrsOf(&st)
	s := stat{
		Name: path.Base(at), Type: "unknown", Path: at, Size: st.Size, Mode: attrs.Mode, UID: attrs.UID, GID: attrs.GID,
		Atime: timeOf(st.Atime), Mtime: timeOf(st.Mtime), Ctime: timeOf(st.Ctime),
	}
	switch st.Mode & unix.S_IFMT {
	case unix.S_IFREG:
		s.Type = "file"
	case unix.S_IFDIR:
		s.Type = directory
	case unix.S_IFLNK:
		s.Type = "symlink"
		s.Target, err = folder.Readlink(handle)
	}
	return s, err
}

// timeOf keeps a time that a guest chose within the years that JSON can carry.
func timeOf(t unix.StatxTimestamp) time.Time {
	const year1, year9999 = -62135596800, 253402300799
	return time.Unix(min(max(t.Sec, year1), year9999), int64(t.Nsec)).UTC()
}

func (c *call) list() error {
	depth, err := strconv.Atoi(cmp.Or(c.query.Get("depth"), "1"))
	if err != nil || depth < 1 || depth > maxDepth {
		return invalid("depth must be a number from 1 to %d", maxDepth)
	}
	dir, err := c.volume.Resolve(c.path)
	if err != nil {
		return err
	}
	defer unix.Close(dir)
	if s, err := c.describe(dir, c.path); err != nil {
		return err
	} else if s.Type != directory {
		return invalid("%.256q is not a directory", c.path)
	}
	l := listing{call: c, found: []stat{}}
	if err := l.add(dir, c.path, depth); err != nil {
		return err
	}
	slices.SortFunc(l.found, func(a, b stat) int { return cmp.Compare(a.Path, b.Path) })
	writeJSON(c.w, http.StatusOK, l.found)
	return nil
}

type listing struct {
	*call
	found []stat
	text  int
}

func (l *listing) add(dir int, at string, depth int) error {
	err := l.volume.Entries(dir, func(name string) error {
		handle, err := l.volume.Child(dir, name)
		if errors.Is(err, unix.ENOENT) {
			return nil
		} else if err != nil {
			return err
		}
		defer unix.Close(handle)
		s, err := l.describe(handle, path.Join(at, name))
		if err != nil {
			return err
		}
		l.found, l.text = append(l.found, s), l.text+len(s.Path)+len(s.Target)
		if len(l.found) > maxEntries || l.text > maxText {
			return fault.New(fault.TooLarge, "a listing may have %d entries and 16 MiB of names; list a smaller directory, or with less depth", maxEntries)
		}
		if s.Type == directory && depth > 1 {
			return l.add(handle, s.Path, depth-1)
		}
		return nil
	})
	if errors.Is(err, unix.ENOENT) && at != l.path {
		return nil // it was removed meanwhile
	}
	return err
}
