package workspace

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/ids"
)

// journal is an apply in progress. Both sides of each change are in the
// contents folder, and playing it again does only what is left.
type journal struct {
	// Temp is the name of the file that is being written in a folder.
	Temp     string   `json:"temp"`
	Changes  []Change `json:"changes"`
	Branches []Branch `json:"branches,omitempty"`
	// Emptied folders are removed if nothing is left in them, and Made ones did
	// not exist before.
	Emptied []Path `json:"emptied,omitempty"`
	Made    []Path `json:"made,omitempty"`
}

// newJournal also returns the changes that something unchosen stands in the way of.
func newJournal(host *os.Root, changes []Change, set Set) (j journal, blocked []Change) {
	j = journal{Temp: ids.New(".hutch-apply-"), Branches: set.Branches, Emptied: set.Emptied}
	chosen := map[Path]Kind{}
	for _, c := range changes {
		chosen[c.Path] = c.New.Kind
	}
	for _, c := range changes {
		made, obstacle := wayTo(host, c, chosen)
		if obstacle != "" {
			c.Conflict = fmt.Sprintf("your %s is in its way", obstacle)
			blocked = append(blocked, c)
			continue
		}
		j.Changes, j.Made = append(j.Changes, c), append(j.Made, made...)
	}
	slices.Sort(j.Made)
	j.Made = slices.Compact(j.Made)
	return j, blocked
}

// wayTo returns the folders that c needs made, or a path that blocks it.
func wayTo(host *os.Root, c Change, chosen map[Path]Kind) (made []Path, obstacle Path) {
	if c.New.Kind == Nothing {
		return nil, ""
	}
	for above := range c.Path.dir().upwards {
		if info, _ := lstat(host, above); info == nil {
			made = append(made, above)
		} else if !info.IsDir() && chosen[above] != Folder {
			return nil, above
		}
	}
	if c.Old.Kind == Folder {
		_ = fs.WalkDir(host.FS(), string(c.Path), func(name string, entry fs.DirEntry, err error) error {
			if _, goes := chosen[Path(name)]; err != nil || !goes && !entry.IsDir() {
				obstacle = Path(name)
				return fs.SkipAll
			}
			return nil
		})
	}
	return made, obstacle
}

func (j journal) reversed() journal {
	back := journal{Temp: j.Temp, Emptied: j.Made}
	for _, c := range j.Changes {
		back.Changes = append(back.Changes, Change{Path: c.Path, Old: c.New, New: c.Old})
	}
	return back
}

// play makes the changes. It skips each whose path is in neither of its states.
func (j journal) play(ctx context.Context, host *os.Root, store contents) (done, skipped []Change, err error) {
	step := func(c Change) error {
		if err := ctx.Err(); err != nil {
			return err
		}
		now, err := entryAt(host, c.Path)
		// A folder cannot be swapped for a file in one step.
		halfSwapped := now.Kind == Nothing && (c.Old.Kind == Folder || c.New.Kind == Folder)
		switch {
		case err != nil:
		case now == c.New:
			done = append(done, c)
		case now == c.Old || halfSwapped:
			err = j.write(host, store, c, now)
			done = append(done, c)
		default:
			c.Conflict = changedMeanwhile
			skipped = append(skipped, c)
		}
		if err != nil {
			return fmt.Errorf("writing %q: %w", c.Path, err)
		}
		return nil
	}
	for _, c := range j.Changes {
		_ = inFolder(host, c.Path.dir().join(j.Temp), func(dir int, name string) error { return unix.Unlinkat(dir, name, 0) })
	}
	for _, c := range slices.Backward(j.Changes) {
		if c.New.Kind == Nothing {
			if err := step(c); err != nil {
				return nil, nil, err
			}
		}
	}
	for _, p := range slices.Backward(slices.Sorted(slices.Values(j.Emptied))) {
		_ = inFolder(host, p, func(dir int, name string) error { return unix.Unlinkat(dir, name, unix.AT_REMOVEDIR) })
	}
	for _, c := range j.Changes {
		if c.New.Kind != Nothing {
			if err := step(c); err != nil {
				return nil, nil, err
			}
		}
	}
	return done, skipped, nil
}

// inFolder calls f with p's folder, which no link leads to, and p's name in it.
func inFolder(host *os.Root, p Path, f func(dir int, name string) error) error {
	dir, err := openExact(host, p.dir(), unix.O_PATH|unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer dir.Close()
	return f(int(dir.Fd()), p.base())
}

// write takes a path from the state now to c.New. A file is replaced by rename,
// so that nothing is written through a hard link.
func (j journal) write(host *os.Root, store contents, c Change, now Entry) error {
	if c.New.Kind != Nothing {
		if err := makeFolder(host, c.Path.dir()); err != nil {
			return err
		}
	}
	return inFolder(host, c.Path, func(dir int, name string) (err error) {
		switch {
		case now.Kind == Folder:
			err = unix.Unlinkat(dir, name, unix.AT_REMOVEDIR)
		case now.Kind != Nothing && c.New.Digest == "":
			err = unix.Unlinkat(dir, name, 0)
		}
		if err != nil || c.New.Kind == Nothing {
			return err
		}
		if c.New.Kind == Folder {
			return makeFolder(host, c.Path)
		}
		if err = writeTemp(dir, j.Temp, store, c.New); err == nil {
			err = giveToOwner(dir, j.Temp, name)
		}
		if err == nil {
			err = unix.Renameat(dir, j.Temp, dir, name)
		}
		return err
	})
}

func makeFolder(host *os.Root, p Path) error {
	if info, err := lstat(host, p); err != nil || isDir(info) {
		return err
	}
	if err := makeFolder(host, p.dir()); err != nil {
		return err
	}
	return inFolder(host, p, func(dir int, name string) error {
		if err := unix.Mkdirat(dir, name, 0o777); err != nil {
			return err
		}
		return giveToOwner(dir, name, ".")
	})
}

func writeTemp(dir int, name string, store contents, e Entry) error {
	if e.Kind == Link {
		target, err := os.ReadFile(store.path(e))
		if err != nil {
			return err
		}
		return unix.Symlinkat(string(target), dir, name)
	}
	from, err := os.Open(store.path(e))
	if err != nil {
		return err
	}
	defer from.Close()
	fd, err := unix.Openat(dir, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return err
	}
	to := os.NewFile(uintptr(fd), name)
	_, err = io.Copy(to, from)
	return errors.Join(err, to.Chmod(e.Mode), to.Close())
}

// giveToOwner keeps root from leaving files of its own in another user's folder:
// name gets the owner of like, or else of dir.
func giveToOwner(dir int, name, like string) error {
	if os.Geteuid() != 0 {
		return nil
	}
	var st unix.Stat_t
	if unix.Fstatat(dir, like, &st, unix.AT_SYMLINK_NOFOLLOW) != nil {
		if err := unix.Fstat(dir, &st); err != nil {
			return err
		}
	}
	if err := unix.Fchownat(dir, name, int(st.Uid), int(st.Gid), unix.AT_SYMLINK_NOFOLLOW); !errors.Is(err, syscall.EINVAL) {
		return err
	}
	return nil // the owner has no name in this user namespace
}

// syncDisk makes everything on dir's file system durable, which for many files
// is far quicker than syncing each.
func syncDisk(dir string) error {
	f, err := os.Open(dir)
	if err != nil {
		return err
	}
	return errors.Join(unix.Syncfs(int(f.Fd())), f.Close())
}
