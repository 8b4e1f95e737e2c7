package image

import (
	"encoding/binary"
	"errors"
	"io"
	"strings"
	"time"
)

// Entry is a file of an image. Its methods read only the form that this package writes.
type Entry struct {
	Name string
	// Mode is as in stat(2), with the type.
	Mode, UID, GID, Links uint32
	Inode                 uint64
	Modified              time.Time
	// Contents are a file's bytes, a link's target or a directory's table.
	Contents *io.SectionReader

	image io.ReaderAt
	table int64
}

// ErrNotImage means that a file is not an image that hutch wrote.
var ErrNotImage = errors.New("the file is not a root image")

// Top returns the top directory of an image.
func Top(image io.ReaderAt) (Entry, error) {
	var super superblock
	err := binary.Read(io.NewSectionReader(image, superblockOffset, blockSize), binary.LittleEndian, &super)
	if err != nil || super.Magic != superblockMagic || super.BlockBits != blockBits() {
		return Entry{}, ErrNotImage
	}
	return Entry{image: image, table: int64(super.InodeTableBlock) * blockSize}.at(uint64(super.RootNid), "")
}

func (e Entry) at(nid uint64, name string) (Entry, error) {
	var i diskInode
	err := binary.Read(io.NewSectionReader(e.image, e.table+int64(nid)*slotSize, inodeSize), binary.LittleEndian, &i)
	if err != nil || i.Format != extendedFlatPlain {
		return Entry{}, errors.Join(ErrNotImage, err)
	}
	return Entry{
		Name: name, Mode: uint32(i.Mode), UID: i.UID, GID: i.GID, Links: i.Links, Inode: nid,
		Modified: time.Unix(i.Modified, int64(i.ModifiedNanos)),
		Contents: io.NewSectionReader(e.image, int64(i.Block)*blockSize, int64(i.Size)),
		image:    e.image, table: e.table,
	}, nil
}

// Children calls visit for each entry of a directory, until that fails.
func (e Entry) Children(visit func(Entry) error) error {
	for start := int64(0); start < e.Contents.Size(); start += blockSize {
		block := make([]byte, min(blockSize, e.Contents.Size()-start))
		if _, err := e.Contents.ReadAt(block, start); err != nil || len(block) < direntSize {
			return errors.Join(ErrNotImage, err)
		}
		nameAt := func(dirent int) int { return int(binary.LittleEndian.Uint16(block[dirent+8:])) }
		names := min(nameAt(0), len(block)) / direntSize * direntSize
		for dirent := 0; dirent < names; dirent += direntSize {
			from, to := nameAt(dirent), len(block)
			if dirent+direntSize < names {
				to = nameAt(dirent + direntSize)
			}
			if from > to || to > len(block) {
				return ErrNotImage
			}
			name := strings.TrimRight(string(block[from:to]), "\x00")
			if name == "." || name == ".." {
				continue
			}
			child, err := e.at(binary.LittleEndian.Uint64(block[dirent:]), name)
			if err == nil {
				err = visit(child)
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}
