package gvisor

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"time"

	erofs "github.com/erofs/go-erofs"
	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/datadir"
	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/runtime/hostside"
)

// A kept build is a folder in Data.Runtimes(), named by the hash of its two
// programs. Whoever uses it holds a shared lock on the folder.
const (
	runtimeProgram = "hutch-gvisor"
	guestProgram   = "hutch-guest"
	// guestImage is hutch-guest as a file system, which the kernel mounts
	// without a file server and shares with every other through the page cache.
	guestImage = "guest.erofs"
	// An empty file named stampPrefix and a hash of the programs' metadata saves
	// reading them again.
	stampPrefix = "from-"
	// scratchPrefix marks a build that is being made or removed.
	scratchPrefix = ".gvisor-"
)

var validBuild = regexp.MustCompile(`^[0-9a-f]{16}$`)

// Build is a kept copy of the runtime.
type Build struct {
	ID        string    `json:"id"`
	Installed time.Time `json:"installed"`
	Bytes     int64     `json:"bytes"`
	// InUse is true while a process or a machine runs on it.
	InUse bool `json:"inUse"`
}

// Builds lists the kept builds.
func Builds(data datadir.Dir) ([]Build, error) {
	entries, err := os.ReadDir(data.Runtimes())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var builds []Build
	for _, entry := range entries {
		if !validBuild.MatchString(entry.Name()) {
			continue
		}
		build := Build{ID: entry.Name()}
		dir := filepath.Join(data.Runtimes(), build.ID)
		for _, name := range []string{runtimeProgram, guestImage} {
			if info, err := os.Stat(filepath.Join(dir, name)); err == nil {
				build.Bytes += info.Size()
				build.Installed = info.ModTime()
			}
		}
		lock, err := hostside.LockDir(dir, unix.LOCK_EX|unix.LOCK_NB)
		_ = lock.Close()
		build.InUse = errors.Is(err, unix.EWOULDBLOCK) || hasMachines(data.Live(), build.ID)
		builds = append(builds, build)
	}
	return builds, nil
}

// Retire removes a kept build. Sandboxes that it paused lose their memory and
// keep their files. It fails with fault.Conflict while the build is in use.
func Retire(data datadir.Dir, build string) error {
	dir := filepath.Join(data.Runtimes(), build)
	missing := fault.New(fault.NotFound, "no runtime build %q is kept in %s", build, data)
	if !validBuild.MatchString(build) {
		return missing
	}
	lock, err := hostside.LockDir(dir, unix.LOCK_EX|unix.LOCK_NB)
	if err == nil {
		defer lock.Close()
	}
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return missing
	case errors.Is(err, unix.EWOULDBLOCK), err == nil && hasMachines(data.Live(), build):
		return fault.New(fault.Conflict, "runtime build %s is in use by a running hutch or sandbox; pause or end its sandboxes first", build)
	case err != nil:
		return err
	}
	scratch := filepath.Join(data.Runtimes(), scratchPrefix+build)
	if err := errors.Join(os.RemoveAll(scratch), os.Rename(dir, scratch)); err != nil {
		return err
	}
	return os.RemoveAll(scratch)
}

// sweepScratch removes what a killed process left half made or half removed.
func sweepScratch(data datadir.Dir) error {
	entries, err := os.ReadDir(data.Runtimes())
	for _, entry := range entries {
		dir := filepath.Join(data.Runtimes(), entry.Name())
		if !strings.HasPrefix(entry.Name(), scratchPrefix) {
			continue
		}
		if lock, lockErr := hostside.LockDir(dir, unix.LOCK_EX|unix.LOCK_NB); lockErr == nil {
			err = errors.Join(err, os.RemoveAll(dir), lock.Close())
		}
	}
	return err
}

// programs are the two files that make a build.
type programs struct{ runtime, guest *os.File }

func openPrograms(dir string) (p programs, err error) {
	if dir == "" {
		self, err := os.Executable()
		if err != nil {
			return p, err
		}
		dir = filepath.Dir(self)
	}
	if p.runtime, err = os.Open(filepath.Join(dir, runtimeProgram)); err == nil {
		p.guest, err = os.Open(filepath.Join(dir, guestProgram))
	}
	if err != nil {
		p.close()
		return p, fmt.Errorf("%w; install %s and %s beside hutch, or name their folder with --runtime-programs", err, runtimeProgram, guestProgram)
	}
	return p, nil
}

func (p programs) close() {
	_ = p.runtime.Close()
	_ = p.guest.Close()
}

// stamp changes whenever either file does, and written when its contents are
// written. A new hard link or owner changes only the first.
func (p programs) stamp() (stamp, written string, err error) {
	hash := sha256.New()
	for _, file := range []*os.File{p.runtime, p.guest} {
		info, err := file.Stat()
		if err != nil {
			return "", "", err
		}
		stat := info.Sys().(*syscall.Stat_t)
		written += fmt.Sprintln(stat.Size, stat.Mtim)
		fmt.Fprintln(hash, stat.Dev, stat.Ino, stat.Size, stat.Mtim, stat.Ctim)
	}
	return stampPrefix + hex.EncodeToString(hash.Sum(nil)[:16]), written, nil
}

// install makes sure that the programs are kept, and returns their build with
// a lock that keeps it so.
func install(data datadir.Dir, p programs) (build string, lock *os.File, err error) {
	stamp, written, err := p.stamp()
	if err != nil {
		return "", nil, err
	}
	if err := os.MkdirAll(data.Runtimes(), 0o700); err != nil {
		return "", nil, err
	}
	if known, _ := fs.Glob(os.DirFS(data.Runtimes()), "[0-9a-f]*/"+stamp); len(known) > 0 {
		build = path.Dir(known[0])
		if lock, err = hostside.LockDir(filepath.Join(data.Runtimes(), build), unix.LOCK_SH); err == nil {
			return build, lock, nil
		}
	}
	// Another process's sweep can take the folder between any two steps.
	for range 3 {
		if build, lock, err = copyBuild(data, p); !errors.Is(err, fs.ErrNotExist) {
			break
		}
	}
	if err != nil {
		return "", nil, fmt.Errorf("copying the runtime into %s: %w", data.Runtimes(), err)
	}
	if _, after, _ := p.stamp(); after != written {
		return "", nil, errors.Join(errors.New("hutch's programs changed as they were read; finish installing them, then start again"), lock.Close())
	}
	// Without the stamp the next start is only slower.
	_ = os.WriteFile(filepath.Join(data.Runtimes(), build, stamp), nil, 0o600)
	return build, lock, nil
}

func copyBuild(data datadir.Dir, p programs) (build string, lock *os.File, err error) {
	scratch, err := os.MkdirTemp(data.Runtimes(), scratchPrefix)
	if err != nil {
		return "", nil, err
	}
	defer os.RemoveAll(scratch)
	making, err := hostside.LockDir(scratch, unix.LOCK_SH)
	if err != nil {
		return "", nil, err
	}
	defer making.Close()
	runtimeHash, guestHash := sha256.New(), sha256.New()
	whole := func(file *os.File) io.Reader { return io.NewSectionReader(file, 0, 1<<40) }
	// The keeper's user runs it through a descriptor, and so needs no way here.
	err = writeDurably(filepath.Join(scratch, runtimeProgram), 0o555, func(out *os.File) error {
		_, err := io.Copy(out, io.TeeReader(whole(p.runtime), runtimeHash))
		return err
	})
	if err != nil {
		return "", nil, err
	}
	err = writeDurably(filepath.Join(scratch, guestImage), 0o400, func(out *os.File) error {
		return writeGuestImage(out, io.TeeReader(whole(p.guest), guestHash), scratch)
	})
	if err = errors.Join(err, making.Sync()); err != nil {
		return "", nil, err
	}
	sum := sha256.Sum256(guestHash.Sum(runtimeHash.Sum(nil)))
	build = hex.EncodeToString(sum[:8])
	dir := filepath.Join(data.Runtimes(), build)
	if err := os.Rename(scratch, dir); err != nil && !errors.Is(err, fs.ErrExist) {
		return "", nil, err
	}
	parent, err := os.Open(data.Runtimes())
	if err != nil {
		return "", nil, err
	}
	if err := errors.Join(parent.Sync(), parent.Close()); err != nil {
		return "", nil, err
	}
	lock, err = hostside.LockDir(dir, unix.LOCK_SH)
	return build, lock, err
}

func writeDurably(path string, mode fs.FileMode, write func(*os.File) error) error {
	out, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	return errors.Join(write(out), out.Chmod(mode), out.Sync(), out.Close())
}

// writeGuestImage gives the same bytes for the same program, so that a build
// installed again restores what it saved before.
func writeGuestImage(out *os.File, program io.Reader, scratch string) error {
	image := erofs.Create(out, erofs.WithBlockSize(os.Getpagesize()), erofs.WithBuildTime(1, 0), erofs.WithTempDir(scratch))
	file, err := image.Create("/" + path.Base(guestapi.Program))
	if err != nil {
		return err
	}
	_, err = io.Copy(file, program)
	return errors.Join(err, file.Chmod(0o755), file.Close(), image.Close())
}
