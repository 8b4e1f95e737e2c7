package workspace

import (
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// Usage returns the disk space that the sandbox's changes take, which it may be
// adding to meanwhile. whole is false if some folder is closed or too deep.
func (w *Work) Usage() (bytes int64, whole bool) {
	u := usage{linked: map[uint64]bool{}}
	u.add(unix.AT_FDCWD, w.path(upperDir), 0)
	return u.bytes, !u.partial
}

type usage struct {
	bytes   int64
	partial bool
	linked  map[uint64]bool
}

func (u *usage) add(parent int, name string, depth int) {
	fd, err := unix.Openat(parent, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		u.partial = u.partial || !absent(err)
		return
	}
	dir := os.NewFile(uintptr(fd), name)
	defer dir.Close()
	for err == nil {
		var names []string
		names, err = dir.Readdirnames(1024)
		for _, name := range names {
			var st unix.Stat_t
			if err := unix.Fstatat(fd, name, &st, unix.AT_SYMLINK_NOFOLLOW); err != nil || u.linked[st.Ino] {
				u.partial = u.partial || err != nil && !absent(err)
				continue
			}
			u.bytes += st.Blocks * 512
			switch {
			case st.Mode&unix.S_IFMT != unix.S_IFDIR:
				if st.Nlink > 1 && len(u.linked) < maxEntries {
					u.linked[st.Ino] = true
				}
			case depth < maxDepth:
				u.add(fd, name, depth+1)
			default:
				u.partial = true
			}
		}
	}
	u.partial = u.partial || !errors.Is(err, io.EOF) && !absent(err)
}
