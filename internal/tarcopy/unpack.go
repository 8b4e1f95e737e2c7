package tarcopy

import (
	"archive/tar"
	"bufio"
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// Options adjusts Unpack.
type Options struct {
	// Name is the top-level name that the stream must have. Set it whenever the
	// sender is not trusted, or the sender chooses what is written in dest.
	Name string
	// Owner, if set, is given whatever is created.
	Owner *Owner
	// MaxBytes and MaxEntries, if not zero, cap the stream.
	MaxBytes, MaxEntries int64
	// Link, if set, says whether to create the link at name, which is relative
	// to the top-level entry.
	Link func(name, target string) bool
}

// Owner is a numeric user and group.
type Owner struct{ UID, GID int }

// ErrTooLarge is wrapped by Unpack when a stream passes a cap of Options.
var ErrTooLarge = errors.New("the copy is too large")

// maxDepth bounds the directories held open while unpacking.
const maxDepth = 256

// Unpack writes a stream into dest if that is a directory or ends in a slash,
// and otherwise under the name dest. Missing parents are made.
//
// The stream may be hostile. Nothing outside the top-level entry is written, no
// link is written through, and no setuid bit, device or hard link is made. A
// file is replaced only once its new content is whole.
func Unpack(r io.Reader, dest string, options Options) error {
	archive := tar.NewReader(bufio.NewReaderSize(r, bufferSize))
	top, err := archive.Next()
	if err != nil {
		return fmt.Errorf("the copy is empty or damaged: %w", err)
	}
	name := path.Clean(top.Name)
	if strings.Contains(name, "/") || name == ".." || (options.Name != "" && name != options.Name) {
		return unexpected(top.Name)
	}
	u := &unpacker{archive: archive, options: options, top: name}
	parent, base := place(dest, name)
	if err := u.makeParents(parent); err != nil {
		return err
	}
	root, err := os.OpenRoot(parent)
	if err != nil {
		return err
	}
	u.open = []directory{{root: root}}
	defer func() {
		for _, d := range u.open {
			_ = d.root.Close()
		}
	}()
	return u.unpack(top, base)
}

// Expect returns the stream r unchanged, once it has seen that its top-level
// name is name. It is Options.Name for one who passes a stream on.
func Expect(r io.Reader, name string) (io.Reader, error) {
	var seen bytes.Buffer
	top, err := tar.NewReader(io.TeeReader(io.LimitReader(r, bufferSize), &seen)).Next()
	if err != nil {
		return nil, fmt.Errorf("the copy is empty or damaged: %w", err)
	}
	if path.Clean(top.Name) != name {
		return nil, unexpected(top.Name)
	}
	return io.MultiReader(&seen, r), nil
}

// place returns the directory and the name within it for the top-level entry.
func place(dest, name string) (parent, base string) {
	info, err := os.Stat(dest)
	if (err == nil && info.IsDir()) || strings.HasSuffix(dest, "/") || strings.HasSuffix(dest, "/.") {
		return dest, name
	}
	if resolved, err := filepath.EvalSymlinks(dest); err == nil {
		dest = resolved
	}
	return filepath.Dir(dest), filepath.Base(dest)
}

func unexpected(name string) error {
	return fmt.Errorf("the copy holds %q, which was not asked for: %w", name, fs.ErrInvalid)
}

type unpacker struct {
	archive *tar.Reader
	options Options
	top     string
	// open is the top-level entry's parent, then the directories from that entry
	// down to the latest one. Entries are only ever made directly in one of them.
	open           []directory
	bytes, entries int64
}

type directory struct {
	root *os.Root
	// name is its name in the stream.
	name string
	// made is its header, if it did not exist before.
	made *tar.Header
}

func (u *unpacker) unpack(header *tar.Header, base string) error {
	for {
		if err := u.create(header, base); err != nil {
			return fmt.Errorf("%s: %w", path.Clean(header.Name), err)
		}
		var err error
		if header, err = u.archive.Next(); errors.Is(err, io.EOF) {
			return u.closeTo(1)
		} else if err != nil {
			return fmt.Errorf("the copy was cut short: %w", err)
		}
		name := path.Clean(header.Name)
		parent := slices.IndexFunc(u.open, func(d directory) bool { return d.name == path.Dir(name) })
		if base = path.Base(name); parent < 0 || base == "." || base == ".." {
			return unexpected(header.Name)
		}
		if err := u.closeTo(parent + 1); err != nil {
			return err
		}
	}
}

// create makes one entry in the innermost open directory.
func (u *unpacker) create(header *tar.Header, base string) error {
	u.entries++
	if limit := u.options.MaxEntries; limit > 0 && u.entries > limit {
		return fmt.Errorf("%w: it has over %d entries", ErrTooLarge, limit)
	}
	if limit := u.options.MaxBytes; limit > 0 && header.Size > limit-u.bytes {
		return fmt.Errorf("%w: it has over %d bytes", ErrTooLarge, limit)
	}
	u.bytes += header.Size
	dir := u.open[len(u.open)-1].root
	switch header.Typeflag {
	case tar.TypeDir:
		return u.enter(dir, header, base)
	case tar.TypeReg:
		return u.replace(dir, base, func(temp string) error { return u.writeFile(dir, temp, header) })
	case tar.TypeSymlink:
		if len(u.open) == 1 {
			return unexpected(header.Name)
		}
		name := strings.TrimPrefix(path.Clean(header.Name), u.top+"/")
		if u.options.Link != nil && !u.options.Link(name, header.Linkname) {
			return nil
		}
		return u.replace(dir, base, func(temp string) error { return dir.Symlink(header.Linkname, temp) })
	default:
		return fmt.Errorf("only files, directories and symbolic links are copied: %w", fs.ErrInvalid)
	}
}

func (u *unpacker) enter(dir *os.Root, header *tar.Header, base string) error {
	if len(u.open) > maxDepth {
		return fmt.Errorf("%w: it is over %d directories deep", ErrTooLarge, maxDepth)
	}
	entered := directory{name: path.Clean(header.Name)}
	info, err := dir.Lstat(base)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		entered.made = header
		if err = dir.Mkdir(base, header.FileInfo().Mode().Perm()|0o700); err == nil {
			err = u.chown(dir, base)
		}
	case err == nil && !info.IsDir():
		err = fmt.Errorf("a directory cannot replace the file or link of that name: %w", fs.ErrExist)
	}
	if err != nil {
		return err
	}
	if entered.root, err = dir.OpenRoot(base); err != nil {
		return err
	}
	u.open = append(u.open, entered)
	return nil
}

// closeTo finishes directories until depth are left open.
func (u *unpacker) closeTo(depth int) error {
	for len(u.open) > depth {
		d := u.open[len(u.open)-1]
		u.open = u.open[:len(u.open)-1]
		if err := errors.Join(d.finish(), d.root.Close()); err != nil {
			return fmt.Errorf("%s: %w", d.name, err)
		}
	}
	return nil
}

// finish gives a new directory its time, and takes back the owner's rights that
// were added so that it could be filled.
func (d directory) finish() error {
	if d.made == nil {
		return nil
	}
	info, err := d.root.Stat(".")
	if err != nil {
		return err
	}
	if err := d.root.Chtimes(".", time.Time{}, d.made.ModTime); err != nil {
		return err
	}
	if added := 0o700 &^ d.made.FileInfo().Mode().Perm(); added != 0 {
		return d.root.Chmod(".", info.Mode()&^added)
	}
	return nil
}

// replace has write make an entry under a temporary name, and renames it to base.
func (u *unpacker) replace(dir *os.Root, base string, write func(temp string) error) error {
	if info, err := dir.Lstat(base); err == nil && !info.Mode().IsRegular() && info.Mode().Type() != fs.ModeSymlink {
		return fmt.Errorf("a file cannot replace the directory or device of that name: %w", fs.ErrExist)
	}
	temp := ".hutch-" + rand.Text()
	err := write(temp)
	if err == nil {
		err = u.chown(dir, temp)
	}
	if err == nil {
		err = dir.Rename(temp, base)
	}
	if err != nil {
		_ = dir.Remove(temp)
	}
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok && path.Base(pathErr.Path) == temp {
		return pathErr.Err
	}
	return err
}

func (u *unpacker) writeFile(dir *os.Root, name string, header *tar.Header) error {
	file, err := dir.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, header.FileInfo().Mode().Perm())
	if err != nil {
		return err
	}
	_, err = io.Copy(file, u.archive)
	if closeErr := file.Close(); err == nil {
		err = closeErr
	}
	if err != nil {
		return err
	}
	return dir.Chtimes(name, time.Time{}, header.ModTime)
}

func (u *unpacker) chown(dir *os.Root, name string) error {
	if owner := u.options.Owner; owner != nil {
		return dir.Lchown(name, owner.UID, owner.GID)
	}
	return nil
}

func (u *unpacker) makeParents(dir string) error {
	dir = filepath.Clean(dir)
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) || dir == filepath.Dir(dir) {
		return err
	}
	if err := u.makeParents(filepath.Dir(dir)); err != nil {
		return err
	}
	if err := os.Mkdir(dir, 0o755); errors.Is(err, fs.ErrExist) {
		return nil
	} else if err != nil {
		return err
	}
	if owner := u.options.Owner; owner != nil {
		return os.Lchown(dir, owner.UID, owner.GID)
	}
	return nil
}
