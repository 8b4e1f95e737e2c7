package keeper

import (
	"errors"
	"os"
	"path"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/hostroot"
	"github.com/hutchbox/hutch/internal/runtime/container/layer"
)

// The host's files belong to users that a guest does not have, so its root can
// read only what anyone may, and can change none of them. What the skeleton
// holds at the same paths takes their place.
var (
	// installDirs are where programs are installed. The guest's root can add,
	// replace and delete their entries, as the skeleton has each of them.
	installDirs = []string{"/usr/*", "/usr/local/*", "/usr/local/*/*", "/usr/local/*/*/*-packages", "/usr/lib/node_modules", "/usr/lib/python3*/*-packages"}
	// sudoFiles work only if root owns them.
	sudoFiles = []string{"/usr/bin/sudo", "/usr/libexec/sudo/*", "/usr/lib/sudo/*"}
)

// useHostRoot returns the host template's skeleton.
func (k *keeper) useHostRoot() (*item, error) {
	revision, err := hostroot.Revision()
	if err != nil {
		return nil, err
	}
	return useRoot("host-"+revision, func(dir *item) error {
		top := dir.path + "/" + topName
		if err := os.Mkdir(top, 0o755); err != nil {
			return err
		}
		if _, err := hostroot.Skeleton(top); err != nil {
			return err
		}
		patterns := installDirs
		if !k.config.IDs.Single {
			patterns = slices.Concat(installDirs, sudoFiles)
		}
		for _, pattern := range patterns {
			matches, _ := filepath.Glob(pattern)
			for _, name := range matches {
				if err := shadow(top, name, slices.Contains(sudoFiles, pattern)); err != nil {
					return err
				}
			}
		}
		fd := int(dir.lock.Fd())
		err := layer.Walk(fd, func(parent int, name string, st *unix.Stat_t) error {
			err := unix.Fchownat(parent, name, k.guestRoot(), k.guestRoot(), unix.AT_SYMLINK_NOFOLLOW)
			if err == nil && st.Mode&unix.S_ISUID != 0 {
				err = unix.Fchmodat(parent, name, st.Mode&0o7777, 0) // the new owner cleared it
			}
			return err
		}, nil)
		if err != nil {
			return err
		}
		return unix.Syncfs(fd)
	})
}

// shadow makes the host's directory name in top, or with files, copies its file,
// if anyone may read it and no link leads to it.
func shadow(top, name string, files bool) error {
	info, err := os.Lstat(name)
	if resolved, _ := filepath.EvalSymlinks(name); err != nil || resolved != name || info.Mode()&0o004 == 0 {
		return nil //nolint:nilerr // the host's own shows through
	}
	if info.IsDir() {
		return os.MkdirAll(top+name, 0o755)
	}
	if !files || !info.Mode().IsRegular() {
		return nil
	}
	contents, err := os.ReadFile(name)
	return errors.Join(err, os.MkdirAll(top+path.Dir(name), 0o755), os.WriteFile(top+name, contents, 0o600), os.Chmod(top+name, info.Mode()))
}
