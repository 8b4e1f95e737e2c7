package layer

import (
	"bufio"
	"encoding/gob"
	"errors"
	"io"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// linksName is a folder that holds each File with several names while a tree is built.
const linksName = ".links"

var errMalformed = errors.New("the stream of files is malformed")

// Unpack makes, in the empty directory dir, the tree that Pack wrote.
func Unpack(dir int, r io.Reader) error {
	in := gob.NewDecoder(bufio.NewReaderSize(r, ChunkSize))
	return Build(dir, func(add func(Record) error) error {
		for {
			var record Record
			if err := in.Decode(&record); errors.Is(err, io.EOF) {
				return nil
			} else if err != nil {
				return err
			}
			if err := add(record); err != nil {
				return err
			}
		}
	})
}

// Build makes, in the empty directory dir, the tree whose records produce adds.
func Build(dir int, produce func(add func(Record) error) error) error {
	if err := unix.Mkdirat(dir, linksName, 0o700); err != nil {
		return err
	}
	links, err := unix.Openat(dir, linksName, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(links)
	b := builder{open: []opened{{fd: dir}}, links: links}
	if err = produce(b.add); err == nil && len(b.open) > 1 {
		err = errMalformed
	}
	for _, left := range b.open[1:] {
		unix.Close(left.fd)
	}
	return errors.Join(err,
		Walk(links, func(parent int, name string, _ *unix.Stat_t) error { return unix.Unlinkat(parent, name, 0) }, nil),
		unix.Unlinkat(dir, linksName, unix.AT_REMOVEDIR))
}

type builder struct {
	// open holds the directories, and perhaps the file, that await their End.
	open  []opened
	links int
}

type opened struct {
	Record
	fd int
}

func (b *builder) add(r Record) error {
	last := b.open[len(b.open)-1]
	switch {
	case r.Kind == Data && last.Kind == File:
		for len(r.Bytes) > 0 {
			n, err := unix.Pwrite(last.fd, r.Bytes, r.Offset)
			if err != nil {
				return err
			}
			r.Bytes, r.Offset = r.Bytes[n:], r.Offset+int64(n)
		}
		return nil
	case r.Kind == End && len(b.open) > 1:
		b.open = b.open[:len(b.open)-1]
		defer unix.Close(last.fd)
		return finish(b.open[len(b.open)-1].fd, last)
	case r.Name == "" || r.Name == "." || r.Name == ".." || strings.Contains(r.Name, "/"):
		return errMalformed
	}
	return b.create(last.fd, r)
}

func (b *builder) create(parent int, r Record) (err error) {
	fd, inode := -1, strconv.FormatUint(r.Inode, 10)
	switch r.Kind {
	case Dir:
		if err = unix.Mkdirat(parent, r.Name, 0o700); err == nil {
			fd, err = unix.Openat(parent, r.Name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
		}
	case File:
		fd, err = unix.Openat(parent, r.Name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
		if err == nil && r.Inode != 0 {
			err = unix.Linkat(parent, r.Name, b.links, inode, 0)
		}
	case Symlink:
		err = unix.Symlinkat(string(r.Bytes), parent, r.Name)
	case Fifo:
		if err = unix.Mkfifoat(parent, r.Name, 0o600); err == nil {
			err = unix.Fchmodat(parent, r.Name, r.Mode, 0)
		}
	case Whiteout:
		return unix.Mknodat(parent, r.Name, unix.S_IFCHR, 0)
	case Link:
		return unix.Linkat(b.links, inode, parent, r.Name, 0)
	default:
		return errMalformed
	}
	if fd >= 0 {
		b.open = append(b.open, opened{r, fd})
		return err
	} else if err != nil {
		return err
	}
	return errors.Join(unix.Fchownat(parent, r.Name, int(r.UID), int(r.GID), unix.AT_SYMLINK_NOFOLLOW), setTime(parent, r))
}

// finish sets the owner first, since that clears setuid bits and capabilities.
func finish(parent int, o opened) (err error) {
	if o.Kind == File {
		err = unix.Ftruncate(o.fd, o.Size)
	}
	err = errors.Join(err, unix.Fchown(o.fd, int(o.UID), int(o.GID)))
	for name, value := range o.Xattrs {
		err = errors.Join(err, unix.Fsetxattr(o.fd, name, value, 0))
	}
	return errors.Join(err, unix.Fchmod(o.fd, o.Mode), setTime(parent, o.Record))
}

func setTime(parent int, r Record) error {
	at := unix.Timespec{Sec: r.Seconds, Nsec: r.Nanoseconds}
	return unix.UtimesNanoAt(parent, r.Name, []unix.Timespec{at, at}, unix.AT_SYMLINK_NOFOLLOW)
}
