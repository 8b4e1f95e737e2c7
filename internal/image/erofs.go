package image

import (
	"bufio"
	"context"
	"encoding/binary"
	"io"
	"io/fs"
	"maps"
	"math/bits"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// This file writes the plainest form of EROFS: the superblock, a table of
// extended inodes, then each inode's data in whole blocks of its own.
//
// go-erofs cannot do the job. It has no hard links, and it packs small files
// beside their inodes, where mapping one is a SIGBUS under gVisor.

const (
	superblockOffset = 1024
	superblockMagic  = 0xe0f5e1e2
	inodeSize        = 64
	// A nid is an inode's offset in the table, in slots.
	slotSize   = 32
	direntSize = 12
	// extendedFlatPlain is the format of a 64-byte inode with contiguous data.
	extendedFlatPlain = 1
)

// blockSize is the page size, as gVisor and Linux both demand.
var blockSize = int64(os.Getpagesize())

type superblock struct {
	Magic, Checksum, Features uint32
	BlockBits, ExtraSlots     uint8
	RootNid                   uint16
	Inodes, BuildTime         uint64
	BuildTimeNanos            uint32
	Blocks, InodeTableBlock   uint32
}

type diskInode struct {
	Format, Xattrs, Mode, _ uint16
	Size                    uint64
	Block, Number, UID, GID uint32
	Modified                int64
	ModifiedNanos, Links    uint32
	_                       [16]byte
}

// inode is a node with its place in the image.
type inode struct {
	*node
	number, links uint32
	parent        *inode
	// data is a directory's entries or a link's target.
	data []byte
}

func (i *inode) nid() uint64 { return uint64(i.number) * inodeSize / slotSize }

func (i *inode) length() int64 { return i.size + int64(len(i.data)) }

// writeEROFS writes the tree in one pass. Equal trees give equal bytes.
func (t *Tree) writeEROFS(ctx context.Context, w io.Writer) error {
	inodes := t.inodes()
	// Number 0 stays unused: some programs take it for a deleted file.
	table := make([]byte, inodeSize, (len(inodes)+1)*inodeSize)
	next := 1 + blocks(int64(cap(table)))
	for _, i := range inodes {
		table, _ = binary.Append(table, binary.LittleEndian, i.encode(uint32(next)))
		next += blocks(i.length())
	}
	head, _ := binary.Append(make([]byte, superblockOffset), binary.LittleEndian, superblock{
		Magic:           superblockMagic,
		BlockBits:       blockBits(),
		RootNid:         uint16(inodes[0].nid()),
		Inodes:          uint64(len(inodes)),
		Blocks:          uint32(next),
		InodeTableBlock: 1,
	})

	// A bufio.Writer keeps its first error for Flush.
	out := bufio.NewWriterSize(w, 1<<20)
	zeros := make([]byte, blockSize)
	pad := func(length int64) { _, _ = out.Write(zeros[:blocks(length)*blockSize-length]) }
	for _, part := range [][]byte{head, table} {
		_, _ = out.Write(part)
		pad(int64(len(part)))
	}
	for _, i := range inodes {
		_, _ = out.Write(i.data)
		if _, err := io.CopyN(out, contextReader{ctx, io.NewSectionReader(t.spool, i.offset, i.size)}, i.size); err != nil {
			return err
		}
		pad(i.length())
	}
	return out.Flush()
}

// inodes numbers the tree breadth first and fills in links and data.
func (t *Tree) inodes() []*inode {
	root := &inode{node: t.root, number: 1, links: 2}
	root.parent = root
	inodes := []*inode{root}
	known := map[*node]*inode{}
	for at := 0; at < len(inodes); at++ {
		dir := inodes[at]
		if !dir.mode.IsDir() {
			continue
		}
		entries := map[string]*inode{".": dir, "..": dir.parent}
		for _, name := range slices.Sorted(maps.Keys(dir.children)) {
			n := dir.children[name]
			child := known[n]
			if child == nil {
				child = &inode{node: n, number: uint32(len(inodes) + 1), parent: dir, data: []byte(n.target)}
				known[n] = child
				inodes = append(inodes, child)
			}
			child.links++
			if n.mode.IsDir() {
				child.links++ // its "."
				dir.links++   // its ".."
			}
			entries[name] = child
		}
		dir.data = encodeDir(entries)
	}
	return inodes
}

// encodeDir packs entries in byte order. Each block holds as many as fit:
// their fixed parts first, then their names.
func encodeDir(entries map[string]*inode) []byte {
	var data []byte
	for names := slices.Sorted(maps.Keys(entries)); len(names) > 0; {
		count, used := 0, 0
		for count < len(names) && int64(used+direntSize+len(names[count])) <= blockSize {
			used += direntSize + len(names[count])
			count++
		}
		nameOffset := count * direntSize
		for _, name := range names[:count] {
			_, direntType := fileType(entries[name].mode)
			data = binary.LittleEndian.AppendUint64(data, entries[name].nid())
			data = binary.LittleEndian.AppendUint16(data, uint16(nameOffset))
			data = append(data, direntType, 0)
			nameOffset += len(name)
		}
		for _, name := range names[:count] {
			data = append(data, name...)
		}
		if names = names[count:]; len(names) > 0 {
			data = append(data, make([]byte, blockSize-int64(used))...)
		}
	}
	return data
}

func (i *inode) encode(block uint32) diskInode {
	mode, _ := fileType(i.mode)
	mode |= uint16(i.mode.Perm())
	if i.mode&fs.ModeSetuid != 0 {
		mode |= unix.S_ISUID
	}
	if i.mode&fs.ModeSetgid != 0 {
		mode |= unix.S_ISGID
	}
	if i.mode&fs.ModeSticky != 0 {
		mode |= unix.S_ISVTX
	}
	if i.length() == 0 {
		block = 0
	}
	return diskInode{
		Format:        extendedFlatPlain,
		Mode:          mode,
		Size:          uint64(i.length()),
		Block:         block,
		Number:        i.number,
		UID:           i.uid,
		GID:           i.gid,
		Modified:      max(0, i.modified.Unix()),
		ModifiedNanos: uint32(i.modified.Nanosecond()),
		Links:         i.links,
	}
}

// fileType returns mode's type as an inode and as a directory entry hold it.
func fileType(mode fs.FileMode) (inodeType uint16, direntType uint8) {
	switch mode.Type() {
	case fs.ModeDir:
		return unix.S_IFDIR, 2
	case fs.ModeNamedPipe:
		return unix.S_IFIFO, 5
	case fs.ModeSymlink:
		return unix.S_IFLNK, 7
	default:
		return unix.S_IFREG, 1
	}
}

func blocks(length int64) int64 { return (length + blockSize - 1) / blockSize }

func blockBits() uint8 { return uint8(bits.TrailingZeros64(uint64(blockSize))) }
