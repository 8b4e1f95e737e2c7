package workspace

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/size"
)

// maxFileSize bounds a file that comes back, since a sparse one costs its maker nothing.
const maxFileSize = 4 * size.GiB

// Kind is what is at a path.
type Kind string

// The kinds of entry.
const (
	Nothing Kind = ""
	File    Kind = "file"
	Link    Kind = "link"
	Folder  Kind = "folder"
	// Special is anything else, which is never brought back or replaced.
	Special Kind = "special"
)

// Entry is the state of one path. Equal entries have equal contents.
type Entry struct {
	Kind Kind `json:"kind,omitempty"`
	// Mode is a file's permissions.
	Mode fs.FileMode `json:"mode,omitempty"`
	// Digest and Size are those of a file's contents or a link's target.
	Digest string `json:"digest,omitempty"`
	Size   int64  `json:"size,omitempty"`
}

func kindOf(mode fs.FileMode) Kind {
	switch mode.Type() {
	case 0:
		return File
	case fs.ModeSymlink:
		return Link
	case fs.ModeDir:
		return Folder
	}
	return Special
}

func absent(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP)
}

// openExact opens p beneath root and follows no link on the way, not even one
// that stays inside: it could lead into .git, or to a hidden file.
func openExact(root *os.Root, p Path, flags uint64) (*os.File, error) {
	base, err := root.Open(".")
	if err != nil {
		return nil, err
	}
	defer base.Close()
	how := &unix.OpenHow{Flags: flags | unix.O_CLOEXEC | unix.O_NOFOLLOW, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS}
	fd, err := unix.Openat2(int(base.Fd()), string(p), how)
	for errors.Is(err, unix.EINTR) {
		fd, err = unix.Openat2(int(base.Fd()), string(p), how)
	}
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: string(p), Err: err}
	}
	return os.NewFile(uintptr(fd), string(p)), nil
}

// lstat is os.Lstat with no link on the way. It returns nil if nothing is there.
func lstat(root *os.Root, p Path) (fs.FileInfo, error) {
	f, err := openExact(root, p, unix.O_PATH)
	if absent(err) {
		return nil, nil //nolint:nilnil // absence is an answer
	} else if err != nil {
		return nil, err
	}
	defer f.Close()
	return f.Stat()
}

func openRegular(root *os.Root, p Path) (*os.File, fs.FileInfo, error) {
	f, err := openExact(root, p, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY)
	if err != nil {
		return nil, nil, err
	}
	info, err := f.Stat()
	if err == nil && !info.Mode().IsRegular() {
		err = fmt.Errorf("%s is not a regular file", p)
	} else if err == nil && info.Size() > maxFileSize {
		err = fmt.Errorf("%s is over %s", p, size.Bytes(maxFileSize))
	}
	if err != nil {
		return nil, nil, errors.Join(err, f.Close())
	}
	return f, info, nil
}

// readNames lists a directory, and says whether it is opaque.
func readNames(root *os.Root, p Path) (names []string, opaque bool, err error) {
	dir, err := openExact(root, p, unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return nil, false, err
	}
	defer dir.Close()
	value := make([]byte, 1)
	n, _ := unix.Fgetxattr(int(dir.Fd()), opaqueAttr, value)
	names, err = dir.Readdirnames(maxEntries + 1)
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return names, n == 1 && value[0] == 'y', err
}

func isWhiteout(info fs.FileInfo) bool {
	return info != nil && info.Mode()&fs.ModeCharDevice != 0 && info.Sys().(*syscall.Stat_t).Rdev == 0
}

// readEntry describes p, and copies a file's contents or a link's target to w.
// A whiteout is Nothing.
func readEntry(root *os.Root, p Path, w io.Writer) (Entry, error) {
	info, err := lstat(root, p)
	if info == nil || isWhiteout(info) {
		return Entry{}, err
	}
	e := Entry{Kind: kindOf(info.Mode())}
	var contents io.Reader
	switch e.Kind {
	case File:
		f, info, err := openRegular(root, p)
		if err != nil {
			return e, err
		}
		defer f.Close()
		e.Mode, contents = info.Mode().Perm(), io.LimitReader(f, info.Size())
	case Link:
		target, err := root.Readlink(string(p))
		if err != nil {
			return e, err
		}
		contents = strings.NewReader(target)
	default:
		return e, nil
	}
	sum := sha256.New()
	e.Size, err = io.Copy(io.MultiWriter(sum, w), contents)
	e.Digest = hex.EncodeToString(sum.Sum(nil))
	return e, err
}

// removeTree is os.RemoveAll for a tree whose folders may forbid it.
func removeTree(dir string) error {
	if os.RemoveAll(dir) == nil {
		return nil
	}
	if root, err := os.OpenRoot(dir); err == nil {
		defer root.Close()
		_ = fs.WalkDir(root.FS(), ".", func(name string, entry fs.DirEntry, _ error) error {
			if entry != nil && entry.IsDir() {
				_ = root.Chmod(name, 0o700)
			}
			return nil
		})
	}
	return os.RemoveAll(dir)
}
