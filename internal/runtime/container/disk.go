package container

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/runtime/hostside"
	"github.com/hutchbox/hutch/internal/share"
)

const (
	blockSize = 4096
	// A disk has room for a file in each bytesPerFile, and for leastFiles.
	bytesPerFile = 16 << 10
	leastFiles   = 16 << 10
	// maxBlanks bounds the sizes of disk for which a blank is kept.
	maxBlanks = 16
)

// spareDisk is a disk that is made ahead of its machine, since setting up a
// loop device is mostly a wait of many milliseconds.
type spareDisk struct {
	size int64
	// made yields the disk, or nil if it could not be made.
	made chan *os.File
}

// prepareDisk begins a spare disk of size bytes, in place of any other.
func (r *Runtime) prepareDisk(size int64) {
	spare := &spareDisk{size, make(chan *os.File, 1)}
	go func() {
		disk, _ := r.newDisk(size) // takeDisk tries again, and reports why
		spare.made <- disk
	}()
	go r.spare.Swap(spare).discard()
}

func (s *spareDisk) discard() {
	if s != nil {
		_ = (<-s.made).Close()
	}
}

func (r *Runtime) takeDisk(size int64) (*os.File, error) {
	if spare := r.spare.Load(); spare != nil && spare.size == size && r.spare.CompareAndSwap(spare, nil) {
		if disk := <-spare.made; disk != nil {
			return disk, nil
		}
	}
	return r.newDisk(size)
}

// newDisk returns a detached mount of an empty file system of size bytes, in a
// sparse file that has no name. So a guest's files are capped, and go with it.
func (r *Runtime) newDisk(size int64) (*os.File, error) {
	blank, err := r.openBlank(size)
	if err != nil {
		return nil, fmt.Errorf("making a disk: %w", err)
	}
	defer blank.Close()
	file, err := hostside.UnnamedFile(filepath.Dir(blank.Name()))
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if err := errors.Join(file.Truncate(size), copySparse(file, blank)); err != nil {
		return nil, err
	}
	loop, err := attachLoop(file, unix.LO_FLAGS_DIRECT_IO)
	if err != nil {
		return nil, err
	}
	defer loop.Close()
	mount, err := share.NewMount("ext4", unix.MOUNT_ATTR_NODEV, "source="+loop.Name(), "nobarrier", "noinit_itable", "noauto_da_alloc", "discard")
	if err != nil {
		return nil, err
	}
	if err := unix.Fchownat(int(mount.Fd()), "", r.host.users.UID, r.host.users.GID, unix.AT_EMPTY_PATH); err != nil {
		return nil, errors.Join(err, mount.Close())
	}
	return mount, nil
}

// openBlank returns a formatted disk to copy, since mkfs takes longer than a whole start.
func (r *Runtime) openBlank(size int64) (*os.File, error) {
	dir := filepath.Join(r.opts.Data.Cache(), "disks")
	path := filepath.Join(dir, fmt.Sprint(size, ".ext4"))
	if blank, err := os.Open(path); !errors.Is(err, fs.ErrNotExist) {
		return blank, err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	if old, _ := filepath.Glob(filepath.Join(dir, "*.ext4")); len(old) >= maxBlanks {
		_ = os.Remove(old[0])
	}
	blank, err := hostside.UnnamedFile(dir)
	if err == nil {
		err = blank.Truncate(size)
	}
	if err != nil {
		return nil, errors.Join(err, blank.Close())
	}
	defer blank.Close()
	// It need not survive a loss of power, so it has no journal and no spare superblocks.
	mkfs := exec.Command(r.host.mkfs, "-q", "-F", "-m", "0", "-b", strconv.Itoa(blockSize), "-I", "256", "-G", "4096",
		"-N", strconv.FormatInt(max(size/bytesPerFile, leastFiles), 10),
		"-O", "^has_journal,^resize_inode,^metadata_csum,uninit_bg,sparse_super2", "-E", "lazy_itable_init,nodiscard,num_backup_sb=0", "/proc/self/fd/3")
	mkfs.ExtraFiles = []*os.File{blank}
	if said, err := mkfs.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("%s: %w: %s", r.host.mkfs, err, said)
	}
	// This fails if another start was first, or on a file system that has no unnamed files.
	own := fmt.Sprintf("/proc/self/fd/%d", blank.Fd())
	_ = unix.Linkat(unix.AT_FDCWD, own, unix.AT_FDCWD, path, unix.AT_SYMLINK_FOLLOW)
	fd, err := unix.Open(own, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	return os.NewFile(uintptr(fd), path), err
}

// copySparse copies the parts of from that are not holes.
func copySparse(to, from *os.File) error {
	for at := int64(0); ; {
		start, err := from.Seek(at, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return nil
		} else if err != nil {
			return err
		}
		if at, err = from.Seek(start, unix.SEEK_HOLE); err == nil {
			_, err = io.Copy(io.NewOffsetWriter(to, start), io.NewSectionReader(from, start, at-start))
		}
		if err != nil {
			return err
		}
	}
}
