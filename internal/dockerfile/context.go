package dockerfile

import (
	"archive/tar"
	"bufio"
	"bytes"
	"cmp"
	"compress/bzip2"
	"compress/gzip"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/patternmatcher"
	"github.com/moby/patternmatcher/ignorefile"

	"github.com/hutchbox/hutch/internal/guestapi"
)

// buildContext is the folder that COPY reads. No path or link leads out of it.
type buildContext struct {
	dir     string
	ignored *patternmatcher.PatternMatcher
}

func openContext(dir, dockerfile string) (*buildContext, error) {
	name := dockerfile + ".dockerignore"
	text, err := readText(name)
	if errors.Is(err, fs.ErrNotExist) {
		name = filepath.Join(dir, ".dockerignore")
		text, err = readText(name)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	c := &buildContext{dir: dir}
	patterns, err := ignorefile.ReadAll(bytes.NewReader(text))
	if err == nil {
		c.ignored, err = patternmatcher.New(patterns)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return c, nil
}

// ignores reports whether name is left out, and whether all beneath it is too.
func (c *buildContext) ignores(name string) (itself, beneath bool) {
	matches, err := c.ignored.MatchesOrParentMatches(filepath.FromSlash(name))
	itself = name != "." && (matches || err != nil)
	return itself, itself && !c.ignored.Exclusions()
}

// find returns the paths that a source names. Only a pattern may match nothing.
func (c *buildContext) find(source string) ([]string, error) {
	root, err := os.OpenRoot(c.dir)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	name := cmp.Or(path.Join("/", source)[1:], ".")
	hidden := func(name string) bool {
		info, err := root.Stat(name)
		itself, beneath := c.ignores(name)
		return beneath || itself && (err != nil || !info.IsDir())
	}
	_, err = root.Stat(name)
	switch {
	case err != nil && strings.ContainsAny(name, "*?["):
		matches, err := fs.Glob(root.FS(), name)
		return slices.DeleteFunc(matches, hidden), err
	case err != nil:
		return nil, fmt.Errorf("cannot copy %s from %s: %w", source, c.dir, cause(err))
	case hidden(name):
		return nil, fmt.Errorf("cannot copy %s, which .dockerignore leaves out", source)
	}
	return []string{name}, nil
}

// Upload is the files of one COPY: the contents of each directory, and each
// file under its base name.
type Upload struct {
	context *buildContext
	paths   []string
	inline  []instructions.SourceContent
	// unpack replaces a tar archive by what it holds, as ADD does.
	unpack bool
	// hash covers names, modes and contents, and not times.
	hash string
}

func (u *Upload) measure() (err error) {
	u.hash, err = u.pack(io.Discard)
	return err
}

// Pack writes the files as a tar archive.
func (u *Upload) Pack(w io.Writer) error {
	hash, err := u.pack(w)
	if err == nil && hash != u.hash {
		return fmt.Errorf("files under %s changed while they were being sent; build again", u.context.dir)
	}
	return err
}

type packer struct {
	*Upload
	root    *os.Root
	archive *tar.Writer
	sum     hash.Hash
}

func (u *Upload) pack(w io.Writer) (string, error) {
	root, err := os.OpenRoot(u.context.dir)
	if err != nil {
		return "", err
	}
	defer root.Close()
	buffered := bufio.NewWriterSize(w, 256<<10)
	p := packer{u, root, tar.NewWriter(buffered), sha256.New()}
	var records map[string]string
	if len(u.paths)+len(u.inline) == 1 {
		records = map[string]string{guestapi.AloneRecord: "1"}
	}
	for _, name := range u.paths {
		if err := p.source(name, records); err != nil {
			return "", fmt.Errorf("cannot copy %s: %w", name, err)
		}
	}
	for _, file := range u.inline {
		header := &tar.Header{Typeflag: tar.TypeReg, Name: file.Path, Mode: 0o644, Size: int64(len(file.Data)), ModTime: time.Now(), PAXRecords: records}
		if err := p.add(header, strings.NewReader(file.Data)); err != nil {
			return "", err
		}
	}
	return fmt.Sprintf("%x", p.sum.Sum(nil)), cmp.Or(p.archive.Close(), buffered.Flush())
}

func (p packer) add(h *tar.Header, contents io.Reader) error {
	fmt.Fprintf(p.sum, "%q %q %q %o %d %d %d %v\n", h.Typeflag, h.Name, h.Linkname, h.Mode, h.Uid, h.Gid, h.Size, h.PAXRecords)
	if err := p.archive.WriteHeader(h); err != nil || h.Size == 0 {
		return err
	}
	_, err := io.CopyN(io.MultiWriter(p.archive, p.sum), contents, h.Size)
	return err
}

// source follows top itself if it is a link, and no link beneath it.
func (p packer) source(top string, records map[string]string) error {
	info, err := p.root.Stat(top)
	if err != nil {
		return err
	}
	if !info.IsDir() {
		if p.unpack && info.Mode().IsRegular() {
			if was, err := p.unpackArchive(top); was || err != nil {
				return err
			}
		}
		return p.entry(top, path.Base(top), info, records)
	}
	return p.directory(top, ".", info)
}

func (p packer) directory(from, name string, info fs.FileInfo) error {
	if itself, _ := p.context.ignores(from); !itself || name == "." {
		if err := p.entry(from, name, info, nil); err != nil {
			return err
		}
	}
	dir, err := p.root.Open(from)
	if err != nil {
		return err
	}
	names, err := dir.Readdirnames(0)
	if err := errors.Join(err, dir.Close()); err != nil {
		return err
	}
	slices.Sort(names)
	for _, base := range names {
		child := path.Join(from, base)
		itself, beneath := p.context.ignores(child)
		if beneath {
			continue
		}
		info, err := p.root.Lstat(child)
		if err == nil && info.IsDir() {
			err = p.directory(child, path.Join(name, base), info)
		} else if err == nil && !itself {
			err = p.entry(child, path.Join(name, base), info, nil)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// entry leaves out sockets, pipes and devices.
func (p packer) entry(from, name string, info fs.FileInfo, records map[string]string) (err error) {
	header := &tar.Header{Name: name, Mode: int64(info.Mode().Perm()), ModTime: info.ModTime(), PAXRecords: records}
	switch info.Mode().Type() {
	case 0:
		file, err := p.root.Open(from)
		if err != nil {
			return err
		}
		defer file.Close()
		header.Typeflag, header.Size = tar.TypeReg, info.Size()
		return p.add(header, file)
	case fs.ModeDir:
		header.Typeflag = tar.TypeDir
	case fs.ModeSymlink:
		header.Typeflag = tar.TypeSymlink
		if header.Linkname, err = p.root.Readlink(from); err != nil {
			return err
		}
	default:
		return nil
	}
	return p.add(header, nil)
}

// unpackArchive adds what a file holds, if it is a tar archive.
func (p packer) unpackArchive(name string) (was bool, err error) {
	file, err := p.root.Open(name)
	if err != nil {
		return false, err
	}
	defer file.Close()
	buffered := bufio.NewReader(file)
	var r io.Reader = buffered
	switch magic, _ := buffered.Peek(4); {
	case bytes.HasPrefix(magic, []byte("\x1f\x8b")):
		if r, err = gzip.NewReader(r); err != nil {
			return false, nil //nolint:nilerr // it is copied as it is
		}
	case bytes.HasPrefix(magic, []byte("BZh")):
		r = bzip2.NewReader(r)
	case string(magic) == "\xfd7zX", string(magic) == "\x28\xb5\x2f\xfd":
		return false, errors.New("ADD does not unpack xz or zstd; use COPY, and then tar in a RUN")
	}
	for archive := tar.NewReader(r); ; was = true {
		h, err := archive.Next()
		if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			if !was || errors.Is(err, io.EOF) {
				return was, nil
			}
			return true, err
		}
		if h.Typeflag == tar.TypeXGlobalHeader {
			continue
		}
		if h.Typeflag == tar.TypeGNUSparse {
			h.Typeflag = tar.TypeReg
		}
		plain := &tar.Header{Typeflag: h.Typeflag, Name: h.Name, Linkname: h.Linkname, Mode: h.Mode, Uid: h.Uid, Gid: h.Gid, Size: h.Size, ModTime: h.ModTime}
		if err := p.add(plain, archive); err != nil {
			return true, err
		}
	}
}
