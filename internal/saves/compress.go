package saves

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/klauspost/compress/zstd"

	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/size"
)

const (
	// A file may be kept as its name with compressedSuffix. The manifest still
	// describes the original.
	compressedSuffix = ".zst"
	// Smaller files gain no block, and larger ones would be slow to get back.
	leastCompressed = 16 * size.KiB
	mostCompressed  = largestWhole
	window          = size.MiB
)

// Compress puts a durable, compressed copy beside each file that gains by one.
// Call dropOriginals while nobody is between a Verify and the use of the files.
func (h *Held) Compress(ctx context.Context, digest string) (dropOriginals func() error, err error) {
	m, err := readManifest(h.Dir, digest)
	if err != nil {
		return nil, err
	}
	var copied []string
	for _, f := range m.Files {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		if f.Size < leastCompressed || f.Size > mostCompressed {
			continue
		}
		path := filepath.Join(h.Dir, f.Name)
		switch err := compress(path, f); {
		case err == nil:
			copied = append(copied, path)
		case !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, errNoGain):
			return nil, noSpace(err)
		}
	}
	if len(copied) > 0 {
		err = syncDir(h.Dir)
	}
	return func() (err error) {
		for _, path := range copied {
			err = errors.Join(err, os.Remove(path))
		}
		return err
	}, err
}

var errNoGain = errors.New("it does not compress")

func compress(path string, want file) error {
	original, err := openRegular(path)
	if err != nil {
		return err
	}
	defer original.Close()
	return replace(path+compressedSuffix, func(copied *os.File) error {
		encoder, err := zstd.NewWriter(copied, zstd.WithEncoderConcurrency(1), zstd.WithWindowSize(window))
		if err != nil {
			return err
		}
		_, err = io.CopyN(encoder, original, want.Size)
		if err := errors.Join(err, encoder.Close()); err != nil {
			return err
		}
		written, err := copied.Seek(0, io.SeekCurrent)
		if err != nil {
			return err
		}
		if written > want.Size/4*3 {
			return errNoGain
		}
		// The original goes only once the copy is known to give it back.
		if err := decompress(io.Discard, io.NewSectionReader(copied, 0, written), want); err != nil {
			return err
		}
		return copied.Sync()
	})
}

// expand makes the original again from its compressed copy. It need not be
// durable, since that stays.
func expand(path string, want file) error {
	compressed, err := openRegular(path + compressedSuffix)
	if err != nil {
		return err
	}
	defer compressed.Close()
	return noSpace(replace(path, func(original *os.File) error { return decompress(original, compressed, want) }))
}

func decompress(to io.Writer, from io.Reader, want file) error {
	decoder, err := zstd.NewReader(from, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(8*window))
	if err != nil {
		return err
	}
	defer decoder.Close()
	sum := sha256.New()
	_, err = io.CopyBuffer(io.MultiWriter(to, sum), io.LimitReader(decoder, want.Size+1), make([]byte, 128<<10))
	if _, ofDisk := errors.AsType[*fs.PathError](err); ofDisk {
		return err
	}
	if err != nil || hex.EncodeToString(sum.Sum(nil)) != want.SHA256 {
		return fault.New(fault.Damaged, "%s was altered", want.Name)
	}
	return nil
}

// replace gives path what fill writes, or leaves it as it was.
func replace(path string, fill func(*os.File) error) error {
	f, err := os.OpenFile(path+draftSuffix, os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	err = fill(f)
	if closeErr := f.Close(); err == nil {
		err = closeErr
	}
	if err == nil {
		err = os.Rename(f.Name(), path)
	}
	if err != nil {
		_ = os.Remove(f.Name())
	}
	return err
}
