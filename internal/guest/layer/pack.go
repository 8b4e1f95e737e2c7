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
	"strings"
	"syscall"

	"github.com/hutchbox/hutch/internal/guestapi"
)

// version differs whenever a file, or what is known of it, has changed.
type version struct {
	inode   uint64
	changed int64
	size    int64
}

// notInImage reports whether path is a mount point that every sandbox has.
func notInImage(path string) bool {
	return path == "/dev" || path == "/proc" || path == "/sys" || path == filepath.Dir(guestapi.SharesDir)
}

func (s *service) changes(call guestapi.BuildCall, _ *tar.Reader, out io.Writer) error {
	if os.Getpid() == 1 {
		// A later step must find the same whether or not this one came from the cache.
		_ = syscall.Kill(-1, syscall.SIGKILL)
	}
	p := newPacker(out)
	if err := s.scan(call.Booted, p.addChange); err != nil {
		return err
	}
	return p.Close()
}

// scan calls report for each file that has changed since the last scan, parents
// first. Writing to a file copies it and its parents into the writable layer,
// which sets their change times, so older directories need not be entered.
func (s *service) scan(booted int64, report func(path string, info fs.FileInfo) error) error {
	seen := map[string]version{}
	err := filepath.WalkDir("/", func(path string, entry fs.DirEntry, err error) error {
		var info fs.FileInfo
		if err == nil {
			info, err = entry.Info()
		}
		if err != nil {
			return err
		}
		stat := info.Sys().(*syscall.Stat_t)
		now := version{stat.Ino, stat.Ctim.Nano(), stat.Size}
		if path != "/" && (now.changed < booted || notInImage(path)) {
			if info.IsDir() {
				return fs.SkipDir
			}
			return nil
		}
		if seen[path] = now; s.seen[path] == now {
			return nil
		}
		return report(path, info)
	})
	s.seen = seen
	return err
}

// packer writes files into an archive with their owners and hard links.
type packer struct {
	*tar.Writer
	// linked holds the first name of each file that has several.
	linked map[[2]uint64]string
	buffer []byte
}

func newPacker(out io.Writer) *packer {
	return &packer{Writer: tar.NewWriter(out), linked: map[[2]uint64]string{}, buffer: make([]byte, bufferSize)}
}

func (p *packer) addChange(path string, info fs.FileInfo) error {
	name := cmp.Or(path[1:], ".")
	if err := p.add(path, name, info, nil); err != nil || !info.IsDir() {
		return err
	}
	entries, err := os.ReadDir(path)
	if err != nil {
		return err
	}
	var listing []byte
	for _, entry := range entries {
		listing = append(append(listing, entry.Name()...), 0)
	}
	err = p.WriteHeader(&tar.Header{Typeflag: tar.TypeReg, Name: name, Size: int64(len(listing)), PAXRecords: map[string]string{guestapi.ListingRecord: "1"}})
	if err == nil {
		_, err = p.Write(listing)
	}
	return err
}

// add leaves out sockets and devices.
func (p *packer) add(path, name string, info fs.FileInfo, records map[string]string) (err error) {
	stat := info.Sys().(*syscall.Stat_t)
	header := &tar.Header{
		Name: name, Mode: int64(stat.Mode & 0o7777), Uid: int(stat.Uid), Gid: int(stat.Gid),
		ModTime: info.ModTime(), PAXRecords: records, Format: tar.FormatPAX,
	}
	switch info.Mode().Type() {
	case 0:
		id := [2]uint64{stat.Dev, stat.Ino}
		if header.Linkname = p.linked[id]; header.Linkname != "" {
			header.Typeflag = tar.TypeLink
			break
		}
		if stat.Nlink > 1 {
			p.linked[id] = name
		}
		header.Typeflag, header.Size = tar.TypeReg, info.Size()
	case fs.ModeDir:
		header.Typeflag = tar.TypeDir
	case fs.ModeNamedPipe:
		header.Typeflag = tar.TypeFifo
	case fs.ModeSymlink:
		header.Typeflag = tar.TypeSymlink
		if header.Linkname, err = os.Readlink(path); err != nil {
			return err
		}
	default:
		return nil
	}
	if err := p.WriteHeader(header); err != nil || header.Size == 0 {
		return err
	}
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = io.CopyBuffer(p.Writer, io.LimitReader(file, header.Size), p.buffer)
	return err
}

// export packs the contents of each directory that matches, and each file under its base name.
func export(call guestapi.BuildCall, _ *tar.Reader, out io.Writer) error {
	matches, err := filepath.Glob(filepath.Join("/", call.Source))
	if err != nil || len(matches) == 0 {
		return errors.Join(fmt.Errorf("no file matches %s", call.Source), err)
	}
	p := newPacker(out)
	for _, match := range matches {
		top, err := filepath.EvalSymlinks(match)
		if err != nil {
			return err
		}
		err = filepath.Walk(top, func(path string, info fs.FileInfo, err error) error {
			switch {
			case err != nil:
				return err
			case notInImage(path):
				return fs.SkipDir
			case path != top || info.IsDir():
				return p.add(path, "./"+strings.TrimPrefix(path[len(top):], "/"), info, nil)
			case len(matches) == 1:
				return p.add(path, filepath.Base(match), info, map[string]string{guestapi.AloneRecord: "1"})
			}
			return p.add(path, filepath.Base(match), info, nil)
		})
		if err != nil {
			return err
		}
	}
	return p.Close()
}
