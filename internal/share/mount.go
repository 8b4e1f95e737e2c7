package share

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// NewMount makes a file system of a kind and returns it as a detached mount with
// the attributes. Each option is a flag or KEY=VALUE.
func NewMount(kind string, attributes int, options ...string) (*os.File, error) {
	config, err := unix.Fsopen(kind, unix.FSOPEN_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("mounting %s: %w", kind, err)
	}
	defer unix.Close(config)
	for _, option := range options {
		if key, value, ok := strings.Cut(option, "="); ok {
			err = unix.FsconfigSetString(config, key, value)
		} else {
			err = unix.FsconfigSetFlag(config, key)
		}
		if err != nil {
			return nil, fmt.Errorf("mounting %s with %s: %w", kind, option, err)
		}
	}
	mount := -1
	if err = unix.FsconfigCreate(config); err == nil {
		mount, err = unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, attributes)
	}
	if err != nil {
		return nil, fmt.Errorf("mounting %s: %w", kind, err)
	}
	return os.NewFile(uintptr(mount), kind), nil
}

// Veil returns a read-only overlay of the detached mount dir, through which no
// socket or FIFO of the host can be reached. A name that has been looked up
// keeps its meaning, whatever the host then puts there.
func Veil(dir *os.File) (veil *os.File, err error) {
	done := make(chan struct{})
	mounter() <- func() {
		defer close(done)
		if err = enterScratchMount(); err != nil {
			return
		}
		defer func() { _, _ = unix.Unmount(".", unix.MNT_DETACH), unix.Chdir("/") }()
		// With no writable layer, an overlay needs two others.
		if err = errors.Join(unix.Mkdir("dir", 0o700), unix.Mkdir("empty", 0o700)); err == nil {
			err = unix.MoveMount(int(dir.Fd()), "", unix.AT_FDCWD, "dir", unix.MOVE_MOUNT_F_EMPTY_PATH)
		}
		if err == nil {
			err = errors.Join(unix.Mkdir("view", 0o700),
				unix.Mount("hutch", "view", "overlay", unix.MS_RDONLY|unix.MS_NOSUID|unix.MS_NODEV, "userxattr,xino=off,lowerdir=dir:empty"))
		}
		mount := -1
		if err == nil {
			mount, err = unix.OpenTree(unix.AT_FDCWD, "view", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
		}
		veil = os.NewFile(uintptr(mount), dir.Name())
	}
	<-done
	return veil, err
}
