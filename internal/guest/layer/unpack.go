package layer

import (
	"archive/tar"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/hutchbox/hutch/internal/guest/account"
	"github.com/hutchbox/hutch/internal/guestapi"
)

func eachEntry(in *tar.Reader, f func(header *tar.Header, name string) error) error {
	for {
		header, err := in.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return fmt.Errorf("the upload is not a whole tar archive: %w", err)
		}
		if header.Typeflag == tar.TypeXGlobalHeader {
			continue
		}
		if err := f(header, rooted(header.Name)); err != nil {
			return err
		}
	}
}

func rooted(name string) string { return filepath.Join("/", name) }

func (s *service) apply(call guestapi.BuildCall, in *tar.Reader, _ io.Writer) error {
	err := eachEntry(in, func(header *tar.Header, path string) error {
		if header.PAXRecords[guestapi.ListingRecord] != "" {
			return keepOnly(path, in)
		}
		if old, err := os.Lstat(path); err == nil && old.IsDir() != (header.Typeflag == tar.TypeDir) {
			if err := os.RemoveAll(path); err != nil {
				return err
			}
		}
		return create(path, header, in, rooted(header.Linkname))
	})
	return cmp.Or(err, s.scan(call.Booted, func(string, fs.FileInfo) error { return nil }))
}

func keepOnly(dir string, listing io.Reader) error {
	text, err := io.ReadAll(listing)
	if err != nil {
		return err
	}
	kept := map[string]bool{}
	for name := range strings.SplitSeq(string(text), "\x00") {
		kept[name] = true
	}
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if !kept[entry.Name()] {
			err = errors.Join(err, os.RemoveAll(filepath.Join(dir, entry.Name())))
		}
	}
	return err
}

// create makes one entry, in place of any file at path. linked is the file that
// a hard link names.
func create(path string, header *tar.Header, contents io.Reader, linked string) (err error) {
	if header.Typeflag != tar.TypeDir {
		if err := syscall.Unlink(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return &fs.PathError{Op: "replace", Path: path, Err: err}
		}
	}
	switch header.Typeflag {
	case tar.TypeDir:
		err = os.MkdirAll(path, 0o755)
	case tar.TypeReg, tar.TypeGNUSparse:
		err = write(path, contents, header.Size)
	case tar.TypeFifo:
		err = syscall.Mkfifo(path, 0o600)
	case tar.TypeLink:
		return os.Link(linked, path)
	case tar.TypeSymlink:
		return cmp.Or(os.Symlink(header.Linkname, path), os.Lchown(path, header.Uid, header.Gid))
	default:
		return nil // an image holds no devices
	}
	// A change of owner clears the setuid bit, so it comes first.
	return cmp.Or(err, os.Lchown(path, header.Uid, header.Gid), syscall.Chmod(path, uint32(header.Mode&0o7777)), os.Chtimes(path, header.ModTime, header.ModTime))
}

func write(path string, contents io.Reader, size int64) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.CopyBuffer(struct{ io.Writer }{file}, contents, make([]byte, min(size+1, bufferSize)))
	return errors.Join(err, file.Close())
}

// copy merges a directory's contents into the destination. A lone file goes
// into it if it is a directory or ends in a slash, and otherwise takes its name.
func (s *service) copy(call guestapi.BuildCall, in *tar.Reader, _ io.Writer) error {
	_, dest, err := s.resolve(call)
	if err != nil {
		return err
	}
	var owner account.User
	if call.Owner != "" {
		if owner, err = s.defaults.Lookup(call.Owner); err != nil {
			return err
		}
		if owner.Name == strconv.Itoa(int(owner.UID)) && !strings.Contains(call.Owner, ":") {
			owner.GID = owner.UID // a bare number with no account stands for both
		}
	}
	source := rooted(call.Source)
	place := func(name string) (string, bool) {
		rest, within := strings.CutPrefix(name+"/", strings.TrimSuffix(source, "/")+"/")
		return filepath.Join(dest, rest), within
	}
	found, made := false, ""
	err = eachEntry(in, func(header *tar.Header, name string) error {
		path, within := place(name)
		if !within {
			return nil
		}
		found = true
		if header.Typeflag == tar.TypeDir && isDir(path) {
			return nil
		}
		if header.Typeflag != tar.TypeDir && (name == source || header.PAXRecords[guestapi.AloneRecord] != "") {
			if path = dest; isDir(dest) || strings.HasSuffix(call.Path, "/") || strings.HasSuffix(call.Path, "/.") {
				path = filepath.Join(dest, filepath.Base(name))
			}
		}
		if dir := filepath.Dir(path); dir != made {
			if err := owner.MakeDirs(dir); err != nil {
				return err
			}
			made = dir
		}
		if call.Owner != "" {
			header.Uid, header.Gid = int(owner.UID), int(owner.GID)
		}
		if call.Mode != nil {
			header.Mode = int64(*call.Mode)
		}
		linked, _ := place(rooted(header.Linkname))
		return create(path, header, in, linked)
	})
	if err == nil && !found {
		return fmt.Errorf("the upload holds nothing under %s", call.Source)
	}
	return err
}

func isDir(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}
