// Package image turns tar streams into read-only EROFS root images, and keeps
// them by content in a directory that several processes share.
//
// Archives are never unpacked onto the host: a Tree holds their names in memory
// and their contents in one unnamed file, so no entry can reach a host path.
package image

import (
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/skeleton"
)

// Limits bound everything that is put into one Tree, replaced files included.
type Limits struct {
	Bytes   int64
	Entries int
}

// DefaultLimits are well above the largest images in common use.
var DefaultLimits = Limits{Bytes: 64 << 30, Entries: 2_000_000}

// Linux's own limits on names.
const (
	maxName     = 255
	maxPath     = 4095
	maxLinkHops = 40
)

// node is an inode. A hard link is the same node under a second name.
type node struct {
	mode     fs.FileMode
	uid, gid uint32
	modified time.Time
	// offset and size place a file's contents in the spool.
	offset, size int64
	target       string
	children     map[string]*node
}

func newDir() *node {
	return &node{mode: fs.ModeDir | 0o755, children: map[string]*node{}}
}

// Tree is a root file system being assembled, one layer over another.
// It is not safe for concurrent use, and is of no use after an error.
type Tree struct {
	root    *node
	spool   *os.File
	limits  Limits
	spooled int64
	bytes   int64
	entries int
}

// Close frees the tree's disk space.
func (t *Tree) Close() error { return t.spool.Close() }

// Put adds entries, replacing what is there. A directory keeps its children.
func (t *Tree) Put(entries ...skeleton.Entry) error {
	for _, entry := range entries {
		n := &node{mode: entry.Mode, uid: uint32(entry.Owner), gid: uint32(entry.Owner), modified: t.root.modified}
		var err error
		switch entry.Mode.Type() {
		case fs.ModeSymlink:
			n.mode, n.target = fs.ModeSymlink|0o777, entry.Text
		case 0:
			err = t.fill(n, strings.NewReader(entry.Text), int64(len(entry.Text)))
		}
		if err == nil {
			err = t.insert(entry.Path, n)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", entry.Path, err)
		}
	}
	return nil
}

// Remove takes away name and all beneath it, if it is there.
func (t *Tree) Remove(name string) {
	parent, base := split(name)
	if dir, err := t.dir(parent, false); err == nil {
		delete(dir.children, base)
	}
}

// Open returns the contents of the regular file called name.
func (t *Tree) Open(name string) (io.Reader, error) {
	n, err := t.lookup(name)
	if err != nil || !n.mode.IsRegular() {
		return nil, &fs.PathError{Op: "open", Path: name, Err: fs.ErrNotExist}
	}
	return io.NewSectionReader(t.spool, n.offset, n.size), nil
}

// Names lists a directory in order. It returns nothing for anything else.
func (t *Tree) Names(name string) []string {
	dir, err := t.dir(name, false)
	if err != nil {
		return nil
	}
	return slices.Sorted(maps.Keys(dir.children))
}

// OpenUp lets every user write to the directory called name and those beneath it.
func (t *Tree) OpenUp(name string) error {
	top, err := t.dir(name, false)
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	for dirs := []*node{top}; len(dirs) > 0; dirs = dirs[1:] {
		dirs[0].mode = fs.ModeDir | 0o777
		for _, child := range dirs[0].children {
			if child.mode.IsDir() {
				dirs = append(dirs, child)
			}
		}
	}
	return nil
}

// fill gives n the next size bytes of r.
func (t *Tree) fill(n *node, r io.Reader, size int64) error {
	if err := t.charge(0, size); err != nil {
		return err
	}
	n.offset, n.size = t.spooled, size
	t.spooled += size
	_, err := io.CopyN(io.NewOffsetWriter(t.spool, n.offset), r, size)
	return err
}

func (t *Tree) charge(entries int, bytes int64) error {
	if entries > t.limits.Entries-t.entries {
		return fault.New(fault.TooLarge, "an image may hold at most %d files", t.limits.Entries)
	}
	if bytes > t.limits.Bytes-t.bytes {
		return fault.New(fault.TooLarge, "an image may hold at most %d bytes", t.limits.Bytes)
	}
	t.entries += entries
	t.bytes += bytes
	return nil
}

func (t *Tree) insert(name string, n *node) error {
	if len(name) > maxPath || len(n.target) > maxPath {
		return fault.New(fault.Invalid, "a path may be at most %d bytes long", maxPath)
	}
	if n.mode.Type() == fs.ModeSymlink && n.target == "" {
		return fault.New(fault.Invalid, "a symbolic link needs a target")
	}
	parent, base := split(name)
	if base == "" {
		if !n.mode.IsDir() {
			return fault.New(fault.Invalid, "the root must be a directory")
		}
		n.children, t.root = t.root.children, n
		return nil
	}
	dir, err := t.dir(parent, true)
	if err != nil {
		return err
	}
	if old := dir.children[base]; n.mode.IsDir() && old != nil && old.mode.IsDir() {
		n.children = old.children
	} else if n.mode.IsDir() {
		n.children = map[string]*node{}
	}
	return t.attach(dir, base, n)
}

func (t *Tree) attach(dir *node, name string, n *node) error {
	if len(name) > maxName || strings.ContainsRune(name, 0) {
		return fault.New(fault.Invalid, "a file name may be at most %d bytes long, with no NUL", maxName)
	}
	// A link's target stays in memory, so a long one counts as several entries.
	if err := t.charge(1+len(n.target)/maxName, 0); err != nil {
		return err
	}
	// The clone lets go of the long path that name is a part of.
	dir.children[strings.Clone(name)] = n
	return nil
}

// lookup follows links in all but the last part of name.
func (t *Tree) lookup(name string) (*node, error) {
	parent, base := split(name)
	dir, err := t.dir(parent, false)
	if err != nil {
		return nil, err
	}
	if n := dir.children[base]; n != nil {
		return n, nil
	}
	return nil, fs.ErrNotExist
}

// dir resolves name as a process chrooted into the tree would, and makes the
// missing directories if create is set.
func (t *Tree) dir(name string, create bool) (*node, error) {
	stack := []*node{t.root}
	parts := strings.Split(name, "/")
	for hops := 0; len(parts) > 0; {
		part, dir := parts[0], stack[len(stack)-1]
		parts = parts[1:]
		n := dir.children[part]
		switch {
		case part == "" || part == ".":
		case part == "..":
			stack = stack[:max(1, len(stack)-1)]
		case n == nil && !create:
			return nil, fs.ErrNotExist
		case n == nil:
			n = newDir()
			if err := t.attach(dir, part, n); err != nil {
				return nil, err
			}
			stack = append(stack, n)
		case n.mode.IsDir():
			stack = append(stack, n)
		case n.mode.Type() != fs.ModeSymlink:
			return nil, fault.New(fault.Invalid, "one of its parents is not a directory")
		case hops == maxLinkHops:
			return nil, fault.New(fault.Invalid, "its symbolic links form a loop")
		default:
			hops++
			if path.IsAbs(n.target) {
				stack = stack[:1]
			}
			parts = append(strings.Split(n.target, "/"), parts...)
		}
	}
	return stack[len(stack)-1], nil
}

// split cleans name against the root. The root's own base is empty.
func split(name string) (parent, base string) {
	return path.Split(path.Clean("/" + name))
}
