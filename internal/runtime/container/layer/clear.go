package layer

import (
	"crypto/rand"
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// clearDepth bounds the descriptors that Clear holds.
const clearDepth = 64

// Clear empties the directory dir, however deep its tree. os.RemoveAll would hold
// a descriptor for each level, and a guest can make more levels than there are.
func Clear(dir int) error {
	for {
		if found, err := clearOnce(dir, dir, ".", 0); !found || err != nil {
			return err
		}
	}
}

// clearOnce empties one directory, and reports whether it had any entry. What
// lies too deep it moves to top, for the next pass.
func clearOnce(top, parent int, name string, depth int) (found bool, err error) {
	fd, err := unix.Openat(parent, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return false, err
	}
	dir := os.NewFile(uintptr(fd), name)
	defer dir.Close()
	for {
		names, err := dir.Readdirnames(1024)
		if errors.Is(err, io.EOF) {
			return found, nil
		} else if err != nil {
			return found, err
		}
		found = true
		for _, name := range names {
			switch err = unix.Unlinkat(fd, name, 0); {
			case !errors.Is(err, unix.EISDIR):
			case depth == clearDepth:
				err = unix.Renameat(fd, name, top, rand.Text())
			default:
				if _, err = clearOnce(top, fd, name, depth+1); err == nil {
					err = unix.Unlinkat(fd, name, unix.AT_REMOVEDIR)
				}
			}
			if err != nil && !errors.Is(err, unix.ENOENT) {
				return found, err
			}
		}
	}
}
