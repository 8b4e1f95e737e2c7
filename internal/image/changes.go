package image

import (
	"archive/tar"
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/guestapi"
)

// AddChanges lays over the tree a layer that a guest reported, which may be hostile.
func (t *Tree) AddChanges(ctx context.Context, r io.Reader) error {
	archive := tar.NewReader(contextReader{ctx, r})
	for {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return archiveError(err)
		}
		if header.PAXRecords[guestapi.ListingRecord] != "" {
			err = t.keepOnly(header, archive)
		} else {
			err = t.addEntry(header, archive)
		}
		if err != nil {
			return fmt.Errorf("%.200q: %w", header.Name, archiveError(err))
		}
	}
}

// keepOnly removes from a directory whatever its listing leaves out.
func (t *Tree) keepOnly(header *tar.Header, listing io.Reader) error {
	dir, err := t.dir(header.Name, false)
	if err != nil || len(header.Name) > maxPath {
		return fault.New(fault.Invalid, "it lists a directory that does not exist")
	}
	if err := t.charge(1, header.Size); err != nil {
		return err
	}
	kept := map[string]*node{}
	for names := bufio.NewReaderSize(listing, maxName+1); ; {
		name, err := names.ReadSlice(0)
		if errors.Is(err, io.EOF) {
			dir.children = kept
			return nil
		}
		if err != nil {
			return err
		}
		if child := dir.children[string(name[:len(name)-1])]; child != nil {
			kept[string(name[:len(name)-1])] = child
		}
	}
}

// Reopen returns a tree that holds an image which Publish wrote, for more to be
// laid over it.
func (s Store) Reopen(ctx context.Context, pin *Pin, limits Limits) (_ *Tree, err error) {
	t, err := s.NewTree(limits)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			_ = t.Close()
		}
	}()
	file, err := os.Open(s.path(pin.Name))
	if err != nil {
		return nil, err
	}
	defer file.Close()
	// The spool begins with the image, so contents keep their offsets. The
	// kernel does the copying, or shares the blocks.
	if t.spooled, err = io.Copy(t.spool, file); err != nil {
		return nil, diskError(err)
	}
	if err := t.charge(0, t.spooled); err != nil {
		return nil, err
	}
	r := imageReader{ctx: ctx, tree: t, files: map[uint64]*node{}}
	var super superblock
	err = r.decode(superblockOffset, &super)
	if err == nil && (super.Magic != superblockMagic || super.BlockBits != blockBits()) {
		err = errNotOurs
	}
	if err == nil {
		r.table = int64(super.InodeTableBlock) * blockSize
		t.root, err = r.node(uint64(super.RootNid))
	}
	if errors.Is(err, errNotOurs) || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return nil, fault.New(fault.Damaged, "images/%s in the data directory is damaged; delete it to have it made again", pin.Name)
	}
	return t, err
}

var errNotOurs = errors.New("not an image that hutch wrote")

// imageReader undoes writeEROFS.
type imageReader struct {
	ctx   context.Context
	tree  *Tree
	table int64
	// files holds the nodes by nid, so that hard links stay shared.
	files map[uint64]*node
}

func (r *imageReader) decode(offset int64, into any) error {
	return binary.Read(io.NewSectionReader(r.tree.spool, offset, blockSize), binary.LittleEndian, into)
}

func (r *imageReader) node(nid uint64) (*node, error) {
	if n := r.files[nid]; n != nil {
		if n.mode.IsDir() {
			return nil, errNotOurs
		}
		return n, nil
	}
	var disk diskInode
	if err := errors.Join(r.ctx.Err(), r.decode(r.table+int64(nid)*slotSize, &disk)); err != nil {
		return nil, err
	}
	if disk.Format != extendedFlatPlain || disk.Size > uint64(r.tree.spooled) {
		return nil, errNotOurs
	}
	header := tar.Header{Mode: int64(disk.Mode & 0o7777)}
	n := &node{mode: header.FileInfo().Mode(), uid: disk.UID, gid: disk.GID, modified: time.Unix(disk.Modified, int64(disk.ModifiedNanos))}
	r.files[nid] = n
	offset := int64(disk.Block) * blockSize
	switch disk.Mode & unix.S_IFMT {
	case unix.S_IFREG:
		n.offset, n.size = offset, int64(disk.Size)
		return n, nil
	case unix.S_IFIFO:
		n.mode |= fs.ModeNamedPipe
		return n, nil
	}
	data := make([]byte, disk.Size)
	if _, err := r.tree.spool.ReadAt(data, offset); err != nil {
		return nil, err
	}
	if disk.Mode&unix.S_IFMT == unix.S_IFLNK {
		n.mode, n.target = n.mode|fs.ModeSymlink, string(data)
		return n, nil
	}
	n.mode, n.children = n.mode|fs.ModeDir, map[string]*node{}
	for ; len(data) > 0; data = data[min(int64(len(data)), blockSize):] {
		if err := r.entries(n, data[:min(int64(len(data)), blockSize)]); err != nil {
			return nil, err
		}
	}
	return n, nil
}

// entries adds to dir those in one of its blocks.
func (r *imageReader) entries(dir *node, block []byte) error {
	nameAt := func(at int) int { return int(binary.LittleEndian.Uint16(block[at+8:])) }
	if len(block) < direntSize || nameAt(0) > len(block) || nameAt(0)%direntSize != 0 {
		return errNotOurs
	}
	for at := 0; at < nameAt(0); at += direntSize {
		start, end := nameAt(at), len(block)
		if at+direntSize < nameAt(0) {
			end = nameAt(at + direntSize)
		}
		if start > end || end > len(block) {
			return errNotOurs
		}
		name := unix.ByteSliceToString(block[start:end])
		if name == "." || name == ".." {
			continue
		}
		child, err := r.node(binary.LittleEndian.Uint64(block[at:]))
		if err == nil {
			err = r.tree.attach(dir, name, child)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
