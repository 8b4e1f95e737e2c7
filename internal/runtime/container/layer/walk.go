package layer

import (
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// maxDepth is deeper than any path can name. It bounds the open descriptors.
const maxDepth = 2048

// Walk calls visit for each entry beneath the directory dir, parents first, and
// leave after the entries of each directory. It skips what vanishes meanwhile,
// and what lies more than maxDepth down.
func Walk(dir int, visit func(parent int, name string, st *unix.Stat_t) error, leave func() error) error {
	return walk(dir, ".", 0, visit, leave)
}

func walk(parent int, name string, depth int, visit func(int, string, *unix.Stat_t) error, leave func() error) error {
	fd, err := unix.Openat(parent, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return ignoreGone(err)
	}
	dir := os.NewFile(uintptr(fd), name)
	defer dir.Close()
	for depth < maxDepth {
		names, err := dir.Readdirnames(1024)
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return ignoreGone(err)
		}
		for _, name := range names {
			var st unix.Stat_t
			if err := unix.Fstatat(fd, name, &st, unix.AT_SYMLINK_NOFOLLOW); errors.Is(err, unix.ENOENT) {
				continue
			} else if err != nil {
				return err
			}
			if err := visit(fd, name, &st); err != nil {
				return err
			}
			if st.Mode&unix.S_IFMT != unix.S_IFDIR {
				continue
			}
			if err := walk(fd, name, depth+1, visit, leave); err != nil {
				return err
			}
			if leave != nil {
				if err := leave(); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

func ignoreGone(err error) error {
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP) {
		return nil
	}
	return err
}

// Size returns the bytes that the tree beneath dir occupies.
func Size(dir int) (total int64, err error) {
	err = Walk(dir, func(_ int, _ string, st *unix.Stat_t) error {
		if st.Mode&unix.S_IFMT == unix.S_IFDIR {
			total += st.Blocks * 512
		} else {
			total += st.Blocks * 512 / max(int64(st.Nlink), 1)
		}
		return nil
	}, nil)
	return total, err
}
