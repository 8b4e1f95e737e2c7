package image

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"io"
	"path"
	"strings"

	"github.com/hutchbox/hutch/internal/fault"
)

// The names by which a container image's layer hides what lies beneath it.
const (
	whiteoutPrefix = ".wh."
	opaqueMarker   = ".wh..wh..opq"
	// aufsPrefix begins the names of an old storage driver's own files.
	aufsPrefix = "/.wh..wh."
)

// AddLayer is AddTar for a layer of a container image, with its whiteouts.
func (t *Tree) AddLayer(ctx context.Context, r io.Reader) error {
	l := layer{tree: t, seed: maphash.MakeSeed(), own: map[uint64]bool{}}
	archive := tar.NewReader(contextReader{ctx, r})
	for {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return archiveError(err)
		}
		if err := l.add(header, archive); err != nil {
			return fmt.Errorf("%.200q: %w", header.Name, archiveError(err))
		}
	}
}

// layer tells its own entries from those beneath, since a whiteout hides only
// the latter, wherever it stands in the archive.
type layer struct {
	tree *Tree
	// own holds paths by their hashes, which bounds its memory.
	seed maphash.Seed
	own  map[uint64]bool
}

func (l *layer) add(header *tar.Header, contents io.Reader) error {
	if len(header.Name) > maxPath {
		return fault.New(fault.Invalid, "a path may be at most %d bytes long", maxPath)
	}
	parent, base := split(header.Name)
	hidden, isWhiteout := strings.CutPrefix(base, whiteoutPrefix)
	if base != opaqueMarker && strings.Contains(parent+base, aufsPrefix) {
		return l.tree.charge(1, 0)
	}
	if !isWhiteout {
		l.claim(parent + base)
		return l.tree.addEntry(header, contents)
	}
	dir, err := l.tree.dir(parent, true)
	if err != nil {
		return err
	}
	l.claim(path.Clean(parent))
	if base == opaqueMarker {
		l.hideAll(dir, parent)
	} else {
		l.hide(dir, parent, hidden)
	}
	return l.tree.charge(1, 0)
}

// claim marks a clean path and its parents as the layer's own.
func (l *layer) claim(name string) {
	for ; !l.own[maphash.String(l.seed, name)]; name = path.Dir(name) {
		l.own[maphash.String(l.seed, name)] = true
	}
}

// hide takes what lower layers gave it from one entry of dir, whose path is at.
func (l *layer) hide(dir *node, at, name string) {
	child, full := dir.children[name], path.Join(at, name)
	if child != nil && l.own[maphash.String(l.seed, full)] {
		l.hideAll(child, full)
	} else {
		delete(dir.children, name)
	}
}

func (l *layer) hideAll(dir *node, at string) {
	for name := range dir.children {
		l.hide(dir, at, name)
	}
}
