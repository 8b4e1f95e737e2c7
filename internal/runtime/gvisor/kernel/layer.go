package kernel

import (
	"archive/tar"
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"os"

	"github.com/hutchbox/hutch/internal/runtime/gvisor/protocol"
)

// The writable layer may hold a file for each bytesPerFile of its size, as
// ext4 does, and at least minFiles.
const (
	bytesPerFile = 16 << 10
	minFiles     = 16 << 10
)

// layerOptions returns the value of the layer's size option, and those after it.
//
// A saved layer includes the pages of files that were deleted but still open.
// Restored without its memory, it keeps them for good, outside its own count.
// Beyond a quarter of the limit they come off its size, or else each such
// restore would let a guest take that much more of the host's disk.
func layerOptions(setup Setup, files protocol.Files) (string, error) {
	limit := setup.Spec.Limits.Disk
	size := limit
	if saved := Pick(files, protocol.LayerFiles); saved != nil && !setup.Memory {
		all, err := indexedBytes(whole(saved[2]))
		if err != nil {
			return "", fmt.Errorf("reading %s: %w", saved[2].Name(), err)
		}
		named, err := namedBytes(whole(saved[1]))
		if err != nil {
			return "", fmt.Errorf("reading %s: %w", saved[1].Name(), err)
		}
		if all > named {
			// A size of zero would mean no limit.
			size = max(limit-max(int64(min(all-named, math.MaxInt64))-limit/4, 0), 1)
		}
	}
	return fmt.Sprintf("%d,nr_inodes=%d", size, max(limit/bytesPerFile, minFiles)), nil
}

// whole reads a file without moving its offset.
func whole(file *os.File) io.Reader { return io.NewSectionReader(file, 0, math.MaxInt64) }

// namedBytes adds up the pages of the files in a saved tree. That is a tar
// archive in which a file holds its size, then its extents.
func namedBytes(tree io.Reader) (total uint64, err error) {
	archive := tar.NewReader(bufio.NewReader(tree))
	for {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return total, nil
		} else if err != nil {
			return 0, err
		}
		if header.Typeflag != tar.TypeReg {
			continue
		}
		var extent [24]byte // start, end, offset among the pages
		_, err = io.ReadFull(archive, extent[:8])
		for err == nil {
			if _, err = io.ReadFull(archive, extent[:]); err == nil {
				total += binary.LittleEndian.Uint64(extent[8:]) - binary.LittleEndian.Uint64(extent[:])
			}
		}
		if !errors.Is(err, io.EOF) {
			return 0, err
		}
	}
}
