package keeper

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/hostroot"
	"github.com/hutchbox/hutch/internal/image"
	"github.com/hutchbox/hutch/internal/runtime/container/layer"
	"github.com/hutchbox/hutch/internal/runtime/container/protocol"
)

// imageDir is where a root server's mount of the image goes.
const imageDir = bundleDir + "/image"

// mountRoot puts the template, under the machine's writable layer, at rootDir.
func (k *keeper) mountRoot(m *machine, c *call) (err error) {
	lower := imageDir
	switch mount := c.files[protocol.ImageMount]; {
	case mount != nil:
		err = attach(mount, imageDir)
	case c.Root.Host:
		m.root, err = k.useHostRoot()
	default:
		m.root, err = useRoot("image-"+c.Root.Image, func(dir *item) error { return unpackImage(dir, c.files[protocol.Image]) })
	}
	if err != nil {
		return fmt.Errorf("preparing the template's files: %w", err)
	}
	if m.root != nil {
		lower = m.root.path + "/" + topName
	}
	if m.disk, err = newDisk(m.id, c.files[protocol.DiskMount]); err != nil {
		return fmt.Errorf("making the writable layer: %w", err)
	}
	if saved := c.files[protocol.Saved]; saved != nil {
		if err := m.disk.restore(saved); err != nil {
			return err
		}
	}
	if err := errors.Join(os.Mkdir(rootDir, 0o755), k.overlay(m, rootDir, lower)); err != nil {
		return fault.New(fault.Invalid, "the container tier cannot mount an overlay (%v); it needs a data directory on a local file system such as ext4, XFS or Btrfs", err)
	}

	var system []string
	if c.Root.Host {
		system = hostroot.SystemDirs()
	}
	// Mounts are about to be made on these, and a link would lead them elsewhere.
	for _, name := range slices.Concat(system, []string{"/proc", "/sys", "/dev", path.Dir(guestapi.SharesDir)}) {
		if info, err := os.Lstat(rootDir + name); err != nil || !info.IsDir() {
			return fault.New(fault.Damaged, "the sandbox's %s is not a directory, so it cannot boot", name)
		}
	}
	for _, name := range system {
		// A directory with mounts beneath it cannot be an overlay's layer.
		if k.overlay(m, rootDir+name, lower+name, name) != nil {
			if err := bind(name, rootDir+name, readOnly); err != nil {
				return fmt.Errorf("showing %s: %w", name, err)
			}
		}
	}
	return nil
}

// overlay mounts the lower directories, topmost first, at target. Its writable
// part is the folder of the machine's disk that is named after target.
func (k *keeper) overlay(m *machine, target string, lower ...string) error {
	upper, work := m.disk.path+"/"+upperName+"/"+path.Base(target), m.disk.path+"/work/"+path.Base(target)
	if err := os.Mkdir(upper, 0o755); err == nil {
		if err := os.Chown(upper, k.guestRoot(), k.guestRoot()); err != nil {
			return err
		}
	}
	if err := os.MkdirAll(work, 0o700); err != nil {
		return err
	}
	// The layer need not survive a loss of power, and without volatile each unmount would sync the host's disk.
	options := fmt.Sprintf("userxattr,volatile,index=off,xino=off,lowerdir=%s,upperdir=%s,workdir=%s", strings.Join(lower, ":"), upper, work)
	return os.NewSyscallError("mount", unix.Mount("hutch", target, "overlay", unix.MS_NODEV, options))
}

// guestRoot is who owns, as the keeper sees it, what should be root's in a guest.
func (k *keeper) guestRoot() int {
	if k.config.IDs.Single {
		return 0
	}
	return int(protocol.Swap(0))
}

// topName is the folder in a root that is the guest's /.
const topName = "top"

func unpackImage(dir *item, file *os.File) error {
	top, err := image.Top(file)
	if err != nil {
		return err
	}
	top.Name = topName
	fd := int(dir.lock.Fd())
	err = layer.Build(fd, func(add func(layer.Record) error) error {
		u := unpacker{add: add, linked: map[uint64]bool{}, buffer: make([]byte, layer.ChunkSize)}
		return u.visit(top)
	})
	if err != nil {
		return err
	}
	return unix.Syncfs(fd)
}

// unpacker turns an image's entries into records.
type unpacker struct {
	add    func(layer.Record) error
	linked map[uint64]bool
	buffer []byte
}

func (u unpacker) visit(e image.Entry) (err error) {
	r := layer.Record{
		Name: e.Name, Mode: e.Mode & 0o7777, UID: protocol.Swap(e.UID), GID: protocol.Swap(e.GID),
		Seconds: e.Modified.Unix(), Nanoseconds: int64(e.Modified.Nanosecond()),
	}
	switch e.Mode & unix.S_IFMT {
	case unix.S_IFLNK:
		r.Kind = layer.Symlink
		if r.Bytes, err = io.ReadAll(e.Contents); err != nil {
			return err
		}
		return u.add(r)
	case unix.S_IFIFO:
		r.Kind = layer.Fifo
		return u.add(r)
	case unix.S_IFDIR:
		r.Kind = layer.Dir
		if err = u.add(r); err == nil {
			err = e.Children(u.visit)
		}
	default:
		if e.Links > 1 {
			if u.linked[e.Inode] {
				return u.add(layer.Record{Kind: layer.Link, Name: e.Name, Inode: e.Inode})
			}
			r.Inode, u.linked[e.Inode] = e.Inode, true
		}
		r.Kind, r.Size = layer.File, e.Contents.Size()
		err = u.add(r)
		for at := int64(0); err == nil && at < r.Size; at += layer.ChunkSize {
			chunk := u.buffer[:min(r.Size-at, layer.ChunkSize)]
			if _, err = e.Contents.ReadAt(chunk, at); err == nil {
				err = u.add(layer.Record{Kind: layer.Data, Offset: at, Bytes: chunk})
			}
		}
	}
	if err != nil {
		return err
	}
	return u.add(layer.Record{Kind: layer.End})
}
