package share

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/fault"
)

// The folders in an entry's Layer.
const (
	UpperDir = "upper"
	WorkDir  = "work"
)

func (e Entry) isOverlay() bool { return e.Layer != "" || len(e.Masks) > 0 }

// parts lists the directories that make up e: for an overlay, its lower layers
// from the top down and then any writable one.
func (e Entry) parts() []Entry {
	if !e.isOverlay() {
		return []Entry{e}
	}
	var parts []Entry
	for _, mask := range e.Masks {
		parts = append(parts, Entry{Source: mask, ReadOnly: true})
	}
	if parts = append(parts, Entry{Source: e.Source, ReadOnly: true}); e.Layer != "" {
		parts = append(parts, Entry{Source: e.Layer})
	}
	return parts
}

// openLayersAsRoot opens an overlay's parts so that the keeper's user owns what
// it sees. It can write only to the layer, which is given to it.
func openLayersAsRoot(e Entry, uid, gid int) (files []*os.File, err error) {
	if e.Layer == "" {
		return openMaskedAsRoot(e, uid, gid)
	}
	if err := giveTree(e.Layer, uid, gid); err != nil {
		return nil, err
	}
	for _, part := range e.parts() {
		var attr unix.MountAttr
		info, err := os.Stat(part.Source)
		if err == nil && part.ReadOnly {
			owner := info.Sys().(*syscall.Stat_t)
			var mapping *os.File
			if mapping, err = newMapping(
				syscall.SysProcIDMap{ContainerID: int(owner.Uid), HostID: uid, Size: 1},
				syscall.SysProcIDMap{ContainerID: int(owner.Gid), HostID: gid, Size: 1},
			); err == nil {
				defer mapping.Close()
				attr = unix.MountAttr{Attr_set: unix.MOUNT_ATTR_IDMAP, Userns_fd: uint64(mapping.Fd())}
			}
		}
		fd := -1
		if err == nil {
			fd, err = detach(part, attr)
		}
		if err != nil {
			closeAll(files)
			return nil, fault.New(fault.Invalid, "run as root, hutch shows %s through an idmapped mount, which failed (%v); "+
				"that takes CAP_SYS_ADMIN and a file system such as ext4, XFS or Btrfs. Run hutch as the folder's owner, or pass --no-workspace", e.Source, err)
		}
		files = append(files, os.NewFile(uintptr(fd), part.Source))
	}
	return files, nil
}

// openMaskedAsRoot opens a read-only overlay's parts, each as it would be shown alone.
func openMaskedAsRoot(e Entry, uid, gid int) (files []*os.File, err error) {
	for _, part := range e.parts() {
		file, err := openAsRoot(part, uid, gid)
		if file == nil {
			closeAll(files)
			return nil, cmp.Or(err, error(fault.New(fault.Invalid, "run as root, hutch needs CAP_SYS_ADMIN to show %s", e.Source)))
		}
		files = append(files, file)
	}
	return files, nil
}

// giveTree changes the owner of dir and all in it, dir itself last, so that a
// tree whose top has the right owner needs no look.
func giveTree(dir string, uid, gid int) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	if info, err := root.Stat("."); err != nil || int(info.Sys().(*syscall.Stat_t).Uid) == uid {
		return err
	}
	err = fs.WalkDir(root.FS(), ".", func(name string, _ fs.DirEntry, err error) error {
		if err != nil || name == "." {
			return err
		}
		return root.Lchown(name, uid, gid)
	})
	if err != nil {
		return err
	}
	return root.Lchown(".", uid, gid)
}

// mounter runs jobs on a thread that may change its own mount namespace. The
// thread never ends, since that would signal the children that it once started.
var mounter = sync.OnceValue(func() chan<- func() {
	jobs := make(chan func())
	var serve func(placed chan struct{})
	serve = func(placed chan struct{}) {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// /proc/self is the main thread's. Holding it makes the next try land elsewhere.
			defer runtime.UnlockOSThread()
			go serve(placed)
			<-placed
			return
		}
		close(placed)
		for job := range jobs {
			job()
		}
	}
	go serve(make(chan struct{}))
	return jobs
})

// stack mounts an overlay of parts, which are detached mounts, and returns it
// detached. Layers must be attached somewhere, so it works in a private namespace.
func stack(parts []*os.File, writable bool) (mount int, err error) {
	done := make(chan struct{})
	mounter() <- func() {
		defer close(done)
		mount, err = stackHere(parts, writable)
	}
	<-done
	if err != nil && !writable {
		return -1, fault.New(fault.Invalid, "the overlay that hides its credentials could not be mounted (%v); it needs Linux 5.19. Pass --no-toolchains", err)
	} else if err != nil {
		return -1, fault.New(fault.Invalid, "the workspace's overlay could not be mounted (%v); it needs Linux 5.19, and a data directory on a "+
			"local file system such as ext4, XFS or Btrfs. Choose another with --data, or pass --no-workspace", err)
	}
	return mount, nil
}

func stackHere(parts []*os.File, writable bool) (int, error) {
	if err := enterScratchMount(); err != nil {
		return -1, err
	}
	defer func() { _, _ = unix.Unmount(".", unix.MNT_DETACH), unix.Chdir("/") }()
	names := make([]string, len(parts))
	for i, part := range parts {
		names[i] = strconv.Itoa(i)
		if err := unix.Mkdir(names[i], 0o700); err != nil {
			return -1, err
		}
		if err := unix.MoveMount(int(part.Fd()), "", unix.AT_FDCWD, names[i], unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
			return -1, os.NewSyscallError("move_mount", err)
		}
	}
	layer := names[len(names)-1]
	options := fmt.Sprintf("userxattr,index=off,xino=off,lowerdir=%s,upperdir=%s,workdir=%s",
		strings.Join(names[:len(names)-1], ":"), filepath.Join(layer, UpperDir), filepath.Join(layer, WorkDir))
	if !writable {
		options = "userxattr,xino=off,lowerdir=" + strings.Join(names, ":")
	}
	if err := errors.Join(unix.Mkdir("view", 0o700), unix.Mount("workspace", "view", "overlay", unix.MS_NOSUID|unix.MS_NODEV, options)); err != nil {
		return -1, os.NewSyscallError("mount", err)
	}
	return unix.OpenTree(unix.AT_FDCWD, "view", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
}

// enterScratchMount gives this thread a mount namespace of its own, and an empty
// file system in it as its working directory.
func enterScratchMount() error {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return os.NewSyscallError("mount", err)
	}
	mount, err := NewMount("tmpfs", 0)
	if err != nil {
		return err
	}
	defer mount.Close()
	scratch := int(mount.Fd())
	return errors.Join(unix.MoveMount(scratch, "", unix.AT_FDCWD, "/", unix.MOVE_MOUNT_F_EMPTY_PATH), unix.Fchdir(scratch))
}
