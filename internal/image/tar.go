package image

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"

	"github.com/hutchbox/hutch/internal/fault"
)

// AddTar lays an uncompressed archive over the tree. It keeps owners, modes,
// times and hard links. It drops device files, and extended attributes, which
// make a file unreadable to gVisor.
func (t *Tree) AddTar(ctx context.Context, r io.Reader) error {
	archive := tar.NewReader(contextReader{ctx, r})
	for {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		// Names resolve inside the tree, so none is insecure.
		if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return archiveError(err)
		}
		if err := t.addEntry(header, archive); err != nil {
			return fmt.Errorf("%.200q: %w", header.Name, archiveError(err))
		}
	}
}

func (t *Tree) addEntry(header *tar.Header, contents io.Reader) error {
	uid, gid := int64(header.Uid), int64(header.Gid)
	if min(uid, gid) < 0 || max(uid, gid) >= math.MaxUint32 {
		return fault.New(fault.Invalid, "its owner %d:%d is out of range", uid, gid)
	}
	n := &node{
		mode:     header.FileInfo().Mode() & (fs.ModePerm | fs.ModeSetuid | fs.ModeSetgid | fs.ModeSticky),
		uid:      uint32(uid),
		gid:      uint32(gid),
		modified: header.ModTime,
	}
	switch header.Typeflag {
	case tar.TypeReg, tar.TypeGNUSparse, tar.TypeCont:
		if err := t.fill(n, contents, header.Size); err != nil {
			return err
		}
	case tar.TypeDir:
		n.mode |= fs.ModeDir
	case tar.TypeFifo:
		n.mode |= fs.ModeNamedPipe
	case tar.TypeSymlink:
		n.mode, n.target = fs.ModeSymlink|0o777, header.Linkname
	case tar.TypeLink:
		var err error
		if n, err = t.lookup(header.Linkname); err != nil || n.mode.IsDir() {
			return fault.New(fault.Invalid, "it is a hard link to %.200q, which is not an earlier file", header.Linkname)
		}
	case tar.TypeChar, tar.TypeBlock, tar.TypeXGlobalHeader:
		return t.charge(1, 0)
	default:
		return fault.New(fault.Invalid, "its type %q is not supported", header.Typeflag)
	}
	return t.insert(header.Name, n)
}

func archiveError(err error) error {
	if errors.Is(err, tar.ErrHeader) || errors.Is(err, tar.ErrFieldTooLong) || errors.Is(err, io.ErrUnexpectedEOF) {
		return fault.New(fault.Invalid, "the archive is damaged or cut short: %w", err)
	}
	return diskError(err)
}

// contextReader stops reading once its context has ended.
type contextReader struct {
	ctx context.Context
	r   io.Reader
}

func (c contextReader) Read(p []byte) (int, error) {
	if err := c.ctx.Err(); err != nil {
		return 0, err
	}
	return c.r.Read(p)
}
