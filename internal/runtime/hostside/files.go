package hostside

import (
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/fault"
)

// LockDir locks a folder. It fails with fs.ErrNotExist if the folder was
// renamed or removed meanwhile.
func LockDir(path string, how int) (*os.File, error) {
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Flock(int(dir.Fd()), how)
	}
	if err == nil {
		held, _ := dir.Stat()
		if now, _ := os.Stat(path); !os.SameFile(held, now) {
			err = fs.ErrNotExist
		}
	}
	if err != nil {
		_ = dir.Close()
		return nil, &fs.PathError{Op: "lock", Path: path, Err: err}
	}
	return dir, nil
}

// UnnamedFile makes a file in dir that goes when its last descriptor does.
func UnnamedFile(dir string) (*os.File, error) {
	file, err := os.OpenFile(dir, os.O_RDWR|unix.O_TMPFILE, 0o600)
	if !errors.Is(err, unix.EOPNOTSUPP) {
		return file, err
	}
	if file, err = os.CreateTemp(dir, "unnamed"); err == nil {
		_ = os.Remove(file.Name()) // at worst it goes with the keeper's folder
	}
	return file, err
}

// ErrNoSpace is a full disk, in words for the caller.
var ErrNoSpace = fault.New(fault.NoSpace, "the host's disk is full; free some space and try again")

// NoSpace replaces an error that a full disk caused with one for the caller.
func NoSpace(err error) error {
	if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
		return ErrNoSpace
	}
	return err
}
