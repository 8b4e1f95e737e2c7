package kernel

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"
	pgallocpb "gvisor.dev/gvisor/pkg/sentry/pgalloc/pgalloc_metadata_go_proto"
)

// ErrCutShort is wrapped when the kernel wrote less than it said.
var ErrCutShort = errors.New("the save was cut short, as on a full disk")

// maxIndex bounds one index of pages, which is read into memory. It describes
// over 20 GiB in which no two pages are neighbours.
const maxIndex = 256 << 20

// Save writes a paused kernel's writable layer, and its memory unless that is
// nil, to empty files in the order of protocol.LayerFiles and MemoryFiles.
//
// On a nearly full disk gVisor can report success for a short file. So it
// writes all but the pages through pipes, which lets every error be seen here,
// and the pages are then measured against their index.
func (c Client) Save(memory, layer []*os.File) error {
	var (
		copies errgroup.Group
		pipes  []*os.File
		err    error
	)
	piped := func(part []*os.File) []*os.File {
		through := slices.Clone(part)
		for i := 0; i < len(part)-1 && err == nil; i++ {
			var from *os.File
			if from, through[i], err = os.Pipe(); err == nil {
				pipes = append(pipes, through[i])
				copies.Go(func() error { return drain(part[i], from) })
			}
		}
		return through
	}
	pipedMemory, pipedLayer := piped(memory), piped(layer)
	if err == nil {
		err = c.save(pipedMemory, pipedLayer)
	}
	for _, pipe := range pipes {
		_ = pipe.Close()
	}
	if err := errors.Join(copies.Wait(), err); err != nil {
		return err
	}
	return errors.Join(checkPages(memory), checkPages(layer))
}

// drain copies a pipe to a file, and reads it to the end even if that fails.
func drain(to, from *os.File) error {
	defer from.Close()
	_, err := io.Copy(to, struct{ io.Reader }{from})
	if err != nil {
		_, _ = io.Copy(io.Discard, from)
	}
	return err
}

// checkPages compares the last file of a part with the index that precedes it.
func checkPages(part []*os.File) error {
	if part == nil {
		return nil
	}
	pages := part[len(part)-1]
	want, err := indexedBytes(whole(part[len(part)-2]))
	if err != nil {
		return fmt.Errorf("reading the index of %s: %w", pages.Name(), err)
	}
	info, err := pages.Stat()
	if err != nil {
		return err
	}
	if uint64(info.Size()) != want {
		return fmt.Errorf("%w: %s has %d of %d bytes", ErrCutShort, pages.Name(), info.Size(), want)
	}
	return nil
}

// indexedBytes adds up the pages that a length-prefixed index describes.
func indexedBytes(index io.Reader) (total uint64, err error) {
	var length uint64
	if err := binary.Read(index, binary.LittleEndian, &length); err != nil {
		return 0, err
	}
	if length > maxIndex {
		return 0, fmt.Errorf("%d bytes is past the limit of %d", length, maxIndex)
	}
	data := make([]byte, length)
	if _, err := io.ReadFull(index, data); err != nil {
		return 0, err
	}
	var ranges pgallocpb.MemoryFileMetadataProto
	if err := proto.Unmarshal(data, &ranges); err != nil {
		return 0, err
	}
	for _, r := range ranges.GetMemAcct() {
		if r.GetKnownCommitted() {
			total += r.GetEnd() - r.GetStart()
		}
	}
	return total, nil
}
