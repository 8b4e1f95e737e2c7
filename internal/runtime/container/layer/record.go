// Package layer turns a tree of files into a stream and back, with all that an
// overlay's upper directory holds: owners, modes, times, extended attributes,
// hard links, holes and deletions. It works by directory handles and single
// names, so no link in a tree leads it elsewhere.
package layer

// Kind says what a Record is.
type Kind uint8

// The kinds. Their numbers are part of the format.
const (
	// Dir begins a directory, whose entries follow until its End.
	Dir Kind = iota + 1
	// File begins a regular file, whose Data records follow until its End.
	File
	Data
	End
	Symlink
	Fifo
	// Whiteout hides a name in the layers beneath.
	Whiteout
	// Link is another name for the File with the same Inode.
	Link
)

// Record is one step of a walk. A stream is a series of them in gob encoding.
type Record struct {
	Kind Kind
	Name string
	// Mode has the permission bits, setuid, setgid and sticky.
	Mode, UID, GID       uint32
	Seconds, Nanoseconds int64
	Xattrs               map[string][]byte
	// Size is a File's length, and Offset where Data lies in it.
	Size, Offset int64
	// Bytes are the contents of Data, or a Symlink's target.
	Bytes []byte
	// Inode is not zero for a File with several names.
	Inode uint64
}

// ChunkSize is the most that one Data record holds.
const ChunkSize = 1 << 20
