package toolchain

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// Mask returns a folder in dir that hides the given paths when it lies over a
// tree in an overlay. With none it is empty. Runs share it, and it never changes.
func Mask(dir string, hidden []string) (string, error) {
	mask := filepath.Join(dir, fmt.Sprintf("%.12x", sha256.Sum256([]byte(strings.Join(hidden, "\x00")))))
	if exists(mask) {
		return mask, nil
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return "", err
	}
	draft, err := os.MkdirTemp(dir, "draft-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(draft)
	for _, name := range hidden {
		err := os.MkdirAll(filepath.Join(draft, filepath.Dir(name)), 0o700)
		if err == nil {
			err = unix.Mknod(filepath.Join(draft, name), unix.S_IFCHR, 0)
		}
		// Its folder may be hidden already.
		if err != nil && !errors.Is(err, unix.ENOTDIR) {
			return "", fmt.Errorf("hiding %s: %w", name, err)
		}
	}
	// The overlay shows these folders' modes. A mask that lost a name to a power
	// cut would hide too little for good.
	err = filepath.WalkDir(draft, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() {
			return err
		}
		folder, err := os.Open(path)
		if err != nil {
			return err
		}
		if err = folder.Chmod(0o755); err == nil && len(hidden) > 0 {
			err = folder.Sync()
		}
		return errors.Join(err, folder.Close())
	})
	if err == nil {
		err = os.Rename(draft, mask)
	}
	if err != nil && !exists(mask) {
		return "", err
	}
	return mask, nil
}
