package keeper

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/runtime/container/layer"
	"github.com/hutchbox/hutch/internal/runtime/container/protocol"
	"github.com/hutchbox/hutch/internal/share"
	"github.com/hutchbox/hutch/internal/share/fusefs"
)

// shelf is the guest's guestapi.SharesDir, which it cannot write.
type shelf struct {
	// ours is the directory as the keeper changes it, and theirs as the guest's
	// mount namespace has it. Both are opened before any command has run.
	ours, theirs, namespace *os.File
	shown                   map[string]share.Entry
	// layers are the workspaces' writable parts, if the user must be given them back.
	layers []string
}

// open runs on the thread that has the bundle.
func (s *shelf) open(pid int) error {
	var errs [3]error
	s.ours, errs[0] = openDir(ownDir + "/" + path.Base(guestapi.SharesDir))
	s.theirs, errs[1] = openDir(fmt.Sprintf("/proc/%d/root%s", pid, guestapi.SharesDir))
	s.namespace, errs[2] = os.Open(fmt.Sprintf("/proc/%d/ns/mnt", pid))
	s.shown = map[string]share.Entry{}
	return errors.Join(errs[:]...)
}

func (s *shelf) close() {
	for _, dir := range s.layers {
		_ = giveBack(dir) // the next run tries again
	}
	// The last of these unmounts all that the guest had, which takes milliseconds.
	// Only a workspace must be free before the machine counts as gone.
	unmount := func() { _, _, _ = s.ours.Close(), s.theirs.Close(), s.namespace.Close() }
	if slices.ContainsFunc(slices.Collect(maps.Values(s.shown)), func(e share.Entry) bool { return e.Layer != "" }) {
		unmount()
	} else {
		go unmount()
	}
}

// giveBack makes the keeper's account the owner of what the guest's other users
// wrote in a workspace. Otherwise that account could not read or remove it.
func giveBack(path string) error {
	dir, err := openDir(path)
	if err != nil {
		return err
	}
	defer dir.Close()
	return layer.Walk(int(dir.Fd()), func(parent int, name string, st *unix.Stat_t) error {
		if st.Uid == 0 && st.Gid == 0 {
			return nil
		}
		return unix.Fchownat(parent, name, 0, 0, unix.AT_SYMLINK_NOFOLLOW)
	}, nil)
}

// share makes the machine's shares those of the call. The caller holds the turn.
func (k *keeper) share(m *machine, c *call) error {
	entries, err := share.Parse(c.Shares)
	if err != nil {
		return err
	}
	dirs, err := share.Complete(c.Shares, c.files.Shares())
	if err != nil {
		return err
	}
	defer func() {
		for _, dir := range dirs {
			_ = dir.Close()
		}
	}()
	s := &m.shelf
	for name, old := range s.shown {
		if !slices.ContainsFunc(entries, func(e share.Entry) bool {
			return e.Name == name && e.Source == old.Source && e.ReadOnly == old.ReadOnly
		}) {
			// Removing a mount point unmounts it in every other namespace.
			if err := unix.Unlinkat(int(s.ours.Fd()), name, unix.AT_REMOVEDIR); err != nil {
				return os.NewSyscallError("rmdir", err)
			}
			delete(s.shown, name)
		}
	}
	for i, e := range entries {
		if _, shown := s.shown[e.Name]; shown {
			continue
		}
		mount, err := k.mountFor(e, dirs[i])
		if err == nil {
			err = errors.Join(s.show(e.Name, mount), mount.Close())
		}
		if err != nil {
			return fmt.Errorf("mounting %s: %w", e.Source, err)
		}
		if s.shown[e.Name] = e; e.Layer != "" && !e.Opened && !k.config.IDs.Single {
			s.layers = append(s.layers, e.Layer)
		}
	}
	return nil
}

// mountFor returns a detached mount that shows a share to a guest. A plain bind
// would let it use the host's sockets, and leave setuid files there.
//
// A workspace is an overlay already. So, at the kernel's own speed, is what
// hutch run only reads, such as toolchains. The rest goes through package folder.
func (k *keeper) mountFor(e share.Entry, dir *os.File) (*os.File, error) {
	if e.Layer != "" || len(e.Masks) > 0 {
		return dir, nil
	}
	if k.config.Attached && e.ReadOnly && !e.Volume {
		if mount, err := share.Veil(dir); err == nil {
			return mount, nil
		}
	}
	users := fusefs.Users{FromGuest: protocol.Swap, ToGuest: protocol.Swap}
	if k.config.IDs.Single {
		users.FromGuest = func(uint32) uint32 { return 0 }
	}
	return fusefs.Mount(k.devices+"/fuse", k.proc, e, dir, users)
}

func (s *shelf) show(name string, mount *os.File) error {
	if err := unix.Mkdirat(int(s.ours.Fd()), name, 0o755); err != nil && !errors.Is(err, unix.EEXIST) {
		return os.NewSyscallError("mkdir", err)
	}
	return onOwnThread(func() error {
		if err := errors.Join(unix.Unshare(unix.CLONE_FS), unix.Setns(int(s.namespace.Fd()), unix.CLONE_NEWNS)); err != nil {
			return os.NewSyscallError("setns", err)
		}
		return os.NewSyscallError("move_mount", unix.MoveMount(int(mount.Fd()), "", int(s.theirs.Fd()), name, unix.MOVE_MOUNT_F_EMPTY_PATH))
	})
}
