package keeper

import (
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"math"
	"os"
	"path"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/hostroot"
	"github.com/hutchbox/hutch/internal/runtime/container/layer"
	"github.com/hutchbox/hutch/internal/runtime/hostside"
)

// The store holds files that belong to a guest's users, which only a keeper may
// be able to remove. Keepers share it. Each holds a lock on the items that it
// uses, and any may remove one that is neither locked nor wanted.
const (
	// rootsDir holds what is made once and shared: unpacked images, the host
	// template's skeleton and hutch-guest.
	rootsDir = storeDir + "/roots"
	// layersDir holds machines' writable layers, and roots being made or removed.
	layersDir = storeDir + "/layers"
)

// item is a locked folder in the store.
type item struct {
	path string
	lock *os.File
}

func (i *item) release() {
	if i != nil {
		_ = i.lock.Close()
	}
}

func (i *item) remove() error {
	defer i.release()
	if err := layer.Clear(int(i.lock.Fd())); err != nil && !errors.Is(err, unix.ENOTDIR) {
		return err
	}
	return os.RemoveAll(i.path)
}

// newScratch makes an item that is removed once it is not locked.
func newScratch(name string) (*item, error) {
	for {
		dir := layersDir + "/" + name
		if err := os.MkdirAll(dir, 0o755); err != nil {
			return nil, err
		}
		// Another keeper's collection can take it before it is locked.
		if lock, err := hostside.LockDir(dir, unix.LOCK_EX); !errors.Is(err, fs.ErrNotExist) {
			return &item{dir, lock}, err
		}
	}
}

// useRoot locks the root called name. If there is none, fill makes it in an empty folder.
func useRoot(name string, fill func(dir *item) error) (*item, error) {
	dir := rootsDir + "/" + name
	for {
		if lock, err := hostside.LockDir(dir, unix.LOCK_SH); !errors.Is(err, fs.ErrNotExist) {
			return &item{dir, lock}, err
		}
		// Whoever else wants it waits here.
		draft, err := newScratch(name)
		if err != nil {
			return nil, err
		}
		if _, err = os.Stat(dir); err != nil {
			if left, _ := draft.lock.Readdirnames(1); len(left) > 0 {
				err = nil // a keeper died making it
			} else if err = errors.Join(fill(draft), os.MkdirAll(rootsDir, 0o755)); err == nil {
				if err = os.Rename(draft.path, dir); err == nil {
					draft.release()
					continue
				}
			}
		}
		if err = errors.Join(err, draft.remove()); err != nil {
			return nil, err
		}
	}
}

// useGuest copies hutch-guest, so that an upgrade does not change it under a machine.
func (k *keeper) useGuest(program *os.File) (*item, error) {
	return useRoot("guest-"+k.config.Build, func(dir *item) error {
		out, err := os.OpenFile(dir.path+"/"+path.Base(guestapi.Program), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o555)
		if err != nil {
			return err
		}
		_, err = io.Copy(out, io.NewSectionReader(program, 0, math.MaxInt64))
		return errors.Join(err, out.Sync(), out.Close(), dir.lock.Sync())
	})
}

// collect removes what no keeper uses, but for the roots of these images and of this host.
func (k *keeper) collect(images []string) error {
	revision, err := hostroot.Revision()
	wanted := []string{"host-" + revision}
	for _, name := range images {
		wanted = append(wanted, "image-"+name)
	}
	for _, parent := range []string{rootsDir, layersDir} {
		entries, _ := os.ReadDir(parent)
		for _, entry := range entries {
			if parent == rootsDir && slices.Contains(wanted, entry.Name()) {
				continue
			}
			lock, lockErr := hostside.LockDir(parent+"/"+entry.Name(), unix.LOCK_EX|unix.LOCK_NB)
			if lockErr != nil {
				continue
			}
			// Under its own name, a root that was half removed would pass for whole.
			unused := &item{layersDir + "/" + rand.Text(), lock}
			if renameErr := os.Rename(lock.Name(), unused.path); renameErr != nil {
				err = errors.Join(err, renameErr, lock.Close())
				continue
			}
			err = errors.Join(err, unused.remove())
		}
	}
	return err
}
