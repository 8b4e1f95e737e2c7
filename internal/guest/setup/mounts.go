package setup

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/hutchbox/hutch/internal/guestapi"
)

// Mounts is the set of shares that are shown, by path. Its zero value is empty.
type Mounts struct {
	shown map[string]string
}

// Set shows exactly the wanted shares, making mount points with makeDirs. When
// nothing changes it makes no system call.
func (m *Mounts) Set(wanted []guestapi.Mount, makeDirs func(dir string) error) error {
	next := make(map[string]string, len(wanted))
	for _, mount := range wanted {
		next[filepath.Clean(mount.Path)] = mount.Share
	}
	if maps.Equal(m.shown, next) {
		return nil
	}
	// A mount cannot stay beneath one that changes.
	var changed []string
	for _, paths := range []map[string]string{m.shown, next} {
		for path := range paths {
			if m.shown[path] != next[path] {
				changed = append(changed, path+"/")
			}
		}
	}
	for _, path := range slices.Backward(slices.Sorted(maps.Keys(m.shown))) {
		if slices.ContainsFunc(changed, func(prefix string) bool { return strings.HasPrefix(path+"/", prefix) }) {
			// The user may have unmounted it already.
			_ = syscall.Unmount(path, syscall.MNT_DETACH)
			delete(m.shown, path)
		}
	}
	if m.shown == nil {
		m.shown = map[string]string{}
	}
	for _, path := range slices.Sorted(maps.Keys(next)) {
		if _, ok := m.shown[path]; ok {
			continue
		}
		err := makeDirs(path)
		if err == nil && strings.HasPrefix(path, rootHome+"/") && next[rootHome] == "" {
			err = letOthersThrough(rootHome)
		}
		if err == nil {
			// A container may make only a recursive bind.
			err = syscall.Mount(filepath.Join(guestapi.SharesDir, next[path]), path, "", syscall.MS_BIND|syscall.MS_REC, "")
		}
		if err != nil {
			return fmt.Errorf("cannot mount at %s: %w", path, err)
		}
		m.shown[path] = next[path]
	}
	return nil
}

// rootHome is closed in most images, which would keep the default user from a mount in it.
const rootHome = "/root"

func letOthersThrough(dir string) error {
	info, err := os.Stat(dir)
	if err != nil || info.Mode()&0o001 != 0 {
		return err
	}
	return os.Chmod(dir, info.Mode()|0o011)
}
