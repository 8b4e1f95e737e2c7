package saves

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"syscall"

	"golang.org/x/sync/errgroup"

	"github.com/hutchbox/hutch/internal/fault"
)

// Format is the latest version of a save's manifest. A save with no file that is
// hashed in parts is written as version 1.
const Format = 2

// largestWhole is the size of the parts in which a larger file is hashed.
const largestWhole = 64 << 20

const manifestName = "manifest.json"

type manifest struct {
	Format int    `json:"format"`
	Files  []file `json:"files"`
}

type file struct {
	Name   string `json:"name"`
	Size   int64  `json:"size"`
	SHA256 string `json:"sha256"`
	// PartSize, if set, means that SHA256 is of the SHA-256s of parts that long.
	PartSize int64 `json:"partSize,omitempty"`
}

func (m manifest) size() (total int64) {
	for _, f := range m.Files {
		total += f.Size
	}
	return total
}

// seal syncs and hashes every file in dir, then writes the manifest.
func seal(ctx context.Context, dir string) (Sealed, error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return Sealed{}, err
	}
	m := manifest{Format: 1, Files: make([]file, len(entries))}
	work, ctx := errgroup.WithContext(ctx)
	for i, entry := range entries {
		work.Go(func() (err error) {
			m.Files[i], err = describe(ctx, dir, entry.Name(), largestWhole)
			return err
		})
		work.Go(func() error { return syncPrivately(filepath.Join(dir, entry.Name())) })
	}
	if err := work.Wait(); err != nil {
		return Sealed{}, err
	}
	if slices.ContainsFunc(m.Files, func(f file) bool { return f.PartSize > 0 }) {
		m.Format = 2
	}
	text, err := json.Marshal(m)
	if err != nil {
		return Sealed{}, err
	}
	path := filepath.Join(dir, manifestName)
	if err := os.WriteFile(path, text, 0o600); err != nil {
		return Sealed{}, err
	}
	return Sealed{Digest: digestOf(text), Size: m.size()}, errors.Join(syncPrivately(path), syncDir(dir))
}

func verify(ctx context.Context, dir, digest string, wanted func(string) bool) (Sealed, error) {
	m, err := readManifest(dir, digest)
	if err != nil {
		return Sealed{}, err
	}
	work, ctx := errgroup.WithContext(ctx)
	for _, want := range m.Files {
		if wanted(want.Name) {
			work.Go(func() error { return verifyFile(ctx, dir, want) })
		}
	}
	return Sealed{Digest: digest, Size: m.size()}, work.Wait()
}

func readManifest(dir, digest string) (manifest, error) {
	var m manifest
	text, err := os.ReadFile(filepath.Join(dir, manifestName))
	if errors.Is(err, fs.ErrNotExist) {
		return m, fault.New(fault.Damaged, "%s is missing", manifestName)
	}
	if err != nil {
		return m, err
	}
	err = json.Unmarshal(text, &m)
	if m.Format > Format {
		return m, fault.New(fault.Damaged, "it has format %d and this hutch reads up to %d; upgrade hutch", m.Format, Format)
	}
	if err != nil || digest != "" && digest != digestOf(text) {
		return m, fault.New(fault.Damaged, "%s was altered", manifestName)
	}
	return m, nil
}

// verifyFile falls back on the file's compressed copy, if it has one.
func verifyFile(ctx context.Context, dir string, want file) error {
	err := verifyOriginal(ctx, dir, want)
	if fault.KindOf(err) != fault.Damaged {
		return err
	}
	if expandErr := expand(filepath.Join(dir, want.Name), want); !errors.Is(expandErr, fs.ErrNotExist) && !errors.Is(expandErr, errIrregular) {
		return expandErr
	}
	return err
}

func verifyOriginal(ctx context.Context, dir string, want file) error {
	got, err := describe(ctx, dir, want.Name, want.PartSize)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return fault.New(fault.Damaged, "%s is missing", want.Name)
	case errors.Is(err, errIrregular):
		return fault.New(fault.Damaged, "%s is no longer a regular file", want.Name)
	case err != nil:
		return err
	case got.Size < want.Size:
		return fault.New(fault.Damaged, "%s is truncated to %d of its %d bytes", want.Name, got.Size, want.Size)
	case got != want:
		return fault.New(fault.Damaged, "%s was altered", want.Name)
	}
	return nil
}

// describe hashes a file: whole, or in parts of partSize bytes if it is larger.
func describe(ctx context.Context, dir, name string, partSize int64) (file, error) {
	f, err := openRegular(filepath.Join(dir, name))
	if err != nil {
		return file{}, err
	}
	defer f.Close()
	defer context.AfterFunc(ctx, func() { _ = f.Close() })()
	info, err := f.Stat()
	if err != nil {
		return file{}, err
	}
	described := file{Name: name, Size: info.Size()}
	var sum []byte
	if partSize > 0 && described.Size > partSize {
		described.PartSize = partSize
		sum, err = hashParts(f, described.Size, partSize)
	} else {
		sum, err = hash(f)
	}
	described.SHA256 = hex.EncodeToString(sum)
	return described, err
}

func hash(r io.Reader) ([]byte, error) {
	sum := sha256.New()
	_, err := io.CopyBuffer(sum, struct{ io.Reader }{r}, make([]byte, 128<<10))
	return sum.Sum(nil), err
}

// hashParts returns the hash of the parts' hashes, which every CPU can work on.
func hashParts(f io.ReaderAt, size, partSize int64) ([]byte, error) {
	sums := make([][]byte, (size+partSize-1)/partSize)
	var work errgroup.Group
	work.SetLimit(runtime.GOMAXPROCS(0))
	for i := range sums {
		work.Go(func() (err error) {
			sums[i], err = hash(io.NewSectionReader(f, int64(i)*partSize, partSize))
			return err
		})
	}
	err := work.Wait()
	sum := sha256.Sum256(slices.Concat(sums...))
	return sum[:], err
}

var errIrregular = errors.New("not a regular file")

// openRegular follows no link and waits on no FIFO: the runtime that wrote the
// directory is less trusted than this process.
func openRegular(path string) (*os.File, error) {
	f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NOFOLLOW|syscall.O_NONBLOCK, 0)
	if errors.Is(err, syscall.ELOOP) {
		return nil, fmt.Errorf("%s: %w", path, errIrregular)
	}
	if err != nil {
		return nil, err
	}
	if info, err := f.Stat(); err != nil || !info.Mode().IsRegular() {
		_ = f.Close()
		return nil, fmt.Errorf("%s: %w", path, errIrregular)
	}
	return f, nil
}

func syncPrivately(path string) error {
	f, err := openRegular(path)
	if err != nil {
		return err
	}
	return errors.Join(f.Chmod(0o600), f.Sync(), f.Close())
}

func syncDir(path string) error {
	d, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(d.Sync(), d.Close())
}

func digestOf(text []byte) string {
	return fmt.Sprintf("sha256:%x", sha256.Sum256(text))
}
