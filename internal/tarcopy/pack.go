// Package tarcopy copies a file or a tree through a tar stream, with the
// meaning of "cp -R". It imports only the standard library, since both the
// command line and the guest use it.
//
// A stream holds one top-level entry, named as the source is, and then whatever
// lies beneath it. The top-level name "." stands for a directory's contents.
// Directories, regular files and symbolic links are copied, with their
// permissions and modification times. Sockets, pipes and devices are left out.
package tarcopy

import (
	"archive/tar"
	"bufio"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"
)

const bufferSize = 256 << 10

// Pack writes source to w. It follows source itself if that is a link, and no
// link beneath it. A source that ends in "/." stands for the contents of that
// directory. If source cannot be read at all, nothing is written.
func Pack(w io.Writer, source string) error {
	info, err := os.Stat(source)
	if err != nil {
		return err
	}
	if !info.IsDir() && !info.Mode().IsRegular() {
		return fmt.Errorf("%s is neither a file nor a directory: %w", source, fs.ErrInvalid)
	}
	name := filepath.Base(source)
	if name == "/" || name == ".." || strings.HasSuffix(source, "/.") {
		name = "."
	}
	buffered := bufio.NewWriterSize(w, bufferSize)
	archive := tar.NewWriter(buffered)
	if err := packEntry(archive, source, name, info); err != nil {
		return err
	}
	if err := archive.Close(); err != nil {
		return err
	}
	return buffered.Flush()
}

func packEntry(archive *tar.Writer, source, name string, info fs.FileInfo) error {
	header := &tar.Header{Name: name, Mode: int64(info.Mode().Perm()), ModTime: info.ModTime()}
	switch info.Mode().Type() {
	case 0:
		header.Typeflag, header.Size = tar.TypeReg, info.Size()
		return packFile(archive, source, header)
	case fs.ModeDir:
		header.Typeflag = tar.TypeDir
		return packDirectory(archive, source, header)
	case fs.ModeSymlink:
		target, err := os.Readlink(source)
		if err != nil {
			return err
		}
		header.Typeflag, header.Linkname = tar.TypeSymlink, target
		return archive.WriteHeader(header)
	default:
		return nil
	}
}

func packFile(archive *tar.Writer, source string, header *tar.Header) error {
	// O_NONBLOCK keeps a pipe that has just replaced the file from hanging us.
	file, err := os.OpenFile(source, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	var content io.Reader = file
	if header.Size == 0 {
		// Files in /proc have content but no size.
		text, err := io.ReadAll(io.LimitReader(file, 16<<20))
		if err != nil {
			return err
		}
		content, header.Size = strings.NewReader(string(text)), int64(len(text))
	}
	if err := archive.WriteHeader(header); err != nil {
		return err
	}
	_, err = io.CopyN(archive, content, header.Size)
	if err == io.EOF { //nolint:errorlint // CopyN returns it bare
		return fmt.Errorf("%s shrank while it was being copied; copy it again once it is at rest", source)
	}
	return err
}

func packDirectory(archive *tar.Writer, source string, header *tar.Header) error {
	entries, err := os.ReadDir(source)
	if err != nil {
		return err
	}
	if err := archive.WriteHeader(header); err != nil {
		return err
	}
	for _, entry := range entries {
		info, err := entry.Info()
		if os.IsNotExist(err) {
			continue
		}
		if err != nil {
			return err
		}
		// Not filepath.Join, which would resolve ".." after a link wrongly.
		child := strings.TrimSuffix(source, "/") + "/" + entry.Name()
		if err := packEntry(archive, child, path.Join(header.Name, entry.Name()), info); err != nil {
			return err
		}
	}
	return nil
}
