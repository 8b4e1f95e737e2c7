package container

import (
	"errors"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/image"
	"github.com/hutchbox/hutch/internal/runtime/container/protocol"
	"github.com/hutchbox/hutch/internal/runtime/fdconn"
	"github.com/hutchbox/hutch/internal/runtime/hostside"
	"github.com/hutchbox/hutch/internal/share"
)

// openImage adds a machine's root to files. A root server mounts the image, where
// Linux can. Otherwise the keeper unpacks it, once.
func (r *Runtime) openImage(name string, files fdconn.Files) error {
	file, err := hostside.OpenImage(r.opts.Data, name)
	if err != nil {
		return err
	}
	files[protocol.Image] = file
	if _, err := image.Top(file); err != nil {
		return fault.New(fault.Damaged, "the root image %s is damaged; restore it, or build the template again", name)
	}
	if !r.host.users.Borrowed {
		return nil
	}
	if mount, err := r.images.mount(name, file, r.host.users); err == nil {
		files[protocol.ImageMount] = mount
	} else {
		r.log.Debug("an image cannot be mounted, so it is unpacked", "image", name, "error", err)
	}
	return nil
}

// imageMounts keeps each image in use mounted, so that its machines share one cache.
type imageMounts struct {
	mu      sync.Mutex
	mounted map[string]mountedImage
	// owners is a user namespace that gives an image's files to the guests' users.
	owners *os.File
}

type mountedImage struct {
	device string
	held   *os.File
}

func (i *imageMounts) mount(name string, file *os.File, u users) (_ *os.File, err error) {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.owners == nil {
		if i.owners, err = share.NewMapping(guestMap(u.uids), guestMap(u.gids)); err != nil {
			return nil, err
		}
		i.mounted = map[string]mountedImage{}
	}
	mountDevice := func(device string) (*os.File, error) {
		return share.NewMount("erofs", unix.MOUNT_ATTR_RDONLY|unix.MOUNT_ATTR_NODEV, "source="+device, "ro")
	}
	if i.mounted[name].held == nil {
		loop, err := attachLoop(file, unix.LO_FLAGS_READ_ONLY)
		if err != nil {
			return nil, err
		}
		defer loop.Close()
		held, err := mountDevice(loop.Name())
		if err != nil {
			return nil, err
		}
		i.mounted[name] = mountedImage{loop.Name(), held}
	}
	mount, err := mountDevice(i.mounted[name].device)
	if err != nil {
		return nil, err
	}
	attr := unix.MountAttr{Attr_set: unix.MOUNT_ATTR_IDMAP, Userns_fd: uint64(i.owners.Fd())}
	if err := unix.MountSetattr(int(mount.Fd()), "", unix.AT_EMPTY_PATH, &attr); err != nil {
		return nil, errors.Join(os.NewSyscallError("mount_setattr", err), mount.Close())
	}
	return mount, nil
}

// keepOnly lets go of the other images. Their machines keep their own mounts.
func (i *imageMounts) keepOnly(names []string) {
	i.mu.Lock()
	defer i.mu.Unlock()
	for name, image := range i.mounted {
		if !slices.Contains(names, name) {
			_ = image.held.Close()
			delete(i.mounted, name)
		}
	}
	if len(i.mounted) == 0 {
		_ = i.owners.Close()
		i.owners = nil
	}
}
