package harness

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// Process is a process on the host side.
type Process struct {
	Pid, Parent int
	// Command is its arguments, joined by spaces.
	Command string
}

// Processes returns every process that stems from the server: itself, keepers
// and sandboxes, those that earlier servers left included.
func (s *Server) Processes() []Process {
	children := map[int][]Process{}
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
		if fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:]); len(fields) > 1 {
			parent, _ := strconv.Atoi(string(fields[1]))
			children[parent] = append(children[parent], Process{Pid: pid, Parent: parent})
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	var found []Process
	for pid := range s.supervisors {
		found = append(found, children[pid]...)
	}
	for at := 0; at < len(found); at++ {
		pid := found[at].Pid
		command, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
		found[at].Command = strings.TrimSpace(strings.ReplaceAll(string(command), "\x00", " "))
		s.seen[pid] = true
		found = append(found, children[pid]...)
	}
	return found
}

// Footprint is what a server occupies on the host, by kind.
type Footprint map[string][]string

// guestProcesses is the kind of those that a gVisor kernel has started. They end
// with it, and their number follows what its guest has done, so they are no leak.
const guestProcesses = "guest processes"

// Footprint lists the server's processes, mounts, cgroups and files.
func (s *Server) Footprint() Footprint {
	footprint := Footprint{"files": s.files()}
	// The keeper and the sandboxes have mount namespaces of their own.
	ownMounts, _ := os.Readlink("/proc/self/ns/mnt")
	namespaces := map[string]bool{ownMounts: true}
	footprint["mounts"] = mountsBeneath(s.Data)
	inKernel := map[int]bool{}
	for _, process := range s.Processes() {
		kind := "processes"
		if inKernel[process.Parent] {
			kind = guestProcesses
		}
		inKernel[process.Pid] = inKernel[process.Parent] || strings.HasPrefix(process.Command, "hutch-gvisor kernel")
		footprint[kind] = append(footprint[kind], fmt.Sprintf("%d %.120s", process.Pid, process.Command))
		ns, err := os.Readlink(fmt.Sprintf("/proc/%d/ns/mnt", process.Pid))
		if err != nil || namespaces[ns] {
			continue
		}
		namespaces[ns] = true
		mounts, _ := os.ReadFile(fmt.Sprintf("/proc/%d/mounts", process.Pid))
		for mount := range strings.Lines(string(mounts)) {
			footprint["mounts"] = append(footprint["mounts"], ns+" "+strings.Fields(mount)[1])
		}
	}
	footprint["cgroups"] = s.cgroups()
	return footprint
}

// files leaves out the database, whose journal comes and goes, and what the
// container tier makes once for all sandboxes.
func (s *Server) files() []string {
	var files []string
	_ = filepath.WalkDir(s.Data, func(path string, entry fs.DirEntry, _ error) error {
		if strings.HasPrefix(path, s.Data+"/cache/container/") && filepath.Base(path) == "roots" || path == s.Data+"/cache/disks" {
			return fs.SkipDir
		}
		if entry != nil && !strings.HasPrefix(entry.Name(), "hutch.db") {
			files = append(files, strings.TrimPrefix(path, s.Data))
		}
		return nil
	})
	return files
}

// WatchLeaks notes what an idle server occupies once it has made a sandbox from
// base. Call the function that it returns after killing every sandbox: it fails
// t unless the server comes back to no more than that. It needs a private server.
func (s *Server) WatchLeaks(t T) (check func()) {
	t.Helper()
	s.Create(t, nil).Kill(t)
	before := s.Settle(t)
	return func() {
		t.Helper()
		Eventually(t, func() error {
			now := s.Footprint()
			delete(now, guestProcesses)
			return now.excessOver(before)
		})
	}
}

// Settle waits until the footprint has stopped changing, as when the pool is
// full, and returns it.
func (s *Server) Settle(t T) Footprint {
	t.Helper()
	last, since := s.Footprint(), time.Now()
	Eventually(t, func() error {
		now := s.Footprint()
		if errors.Join(now.excessOver(last), last.excessOver(now)) != nil {
			last, since = now, time.Now()
		}
		if time.Since(since) < time.Second {
			return errors.New("the server's footprint keeps changing")
		}
		return nil
	})
	return last
}

// excessOver compares by number, since the pool's machines are replaced.
func (f Footprint) excessOver(before Footprint) error {
	var errs []error
	for kind, items := range f {
		if len(items) <= len(before[kind]) {
			continue
		}
		fresh := slices.DeleteFunc(slices.Clone(items), func(item string) bool { return slices.Contains(before[kind], item) })
		errs = append(errs, fmt.Errorf("%d %s, up from %d; among the new ones:\n\t%s",
			len(items), kind, len(before[kind]), strings.Join(fresh[:min(len(fresh), 20)], "\n\t")))
	}
	return errors.Join(errs...)
}

func mountsBeneath(dir string) []string {
	mounts, _ := mountinfo.GetMounts(mountinfo.PrefixFilter(dir))
	var paths []string
	for _, mount := range mounts {
		paths = append(paths, mount.Mountpoint)
	}
	return paths
}

func unmountBeneath(dir string) {
	for _, path := range slices.Backward(mountsBeneath(dir)) {
		_ = unix.Unmount(path, unix.MNT_DETACH)
	}
}

// keeperCgroups returns, parents first, the cgroups of those keepers in the PID
// namespace ns that match. hutch names a keeper's cgroup for both.
func keeperCgroups(ns *os.File, match func(keeper int) bool) []string {
	var stat unix.Stat_t
	if unix.Fstat(int(ns.Fd()), &stat) != nil {
		return nil
	}
	prefix := fmt.Sprintf("/hutch-keeper-%d-", stat.Ino)
	var found []string
	_ = filepath.WalkDir("/sys/fs/cgroup", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() || !strings.Contains(path, "/hutch-keeper-") {
			return nil
		}
		var keeper int
		_, rest, _ := strings.Cut(path, prefix)
		if _, err := fmt.Sscanf(rest, "%d-", &keeper); err != nil || !match(keeper) {
			return fs.SkipDir
		}
		found = append(found, path)
		return nil
	})
	return found
}

func (s *Server) cgroups() []string {
	ns, err := os.Open("/proc/self/ns/pid")
	if err != nil {
		return nil
	}
	defer ns.Close()
	s.mu.Lock()
	defer s.mu.Unlock()
	return keeperCgroups(ns, func(keeper int) bool { return s.seen[keeper] })
}

// removeCgroups removes what the killed keepers of a PID namespace left.
func removeCgroups(ns *os.File) {
	for _, path := range slices.Backward(keeperCgroups(ns, func(int) bool { return true })) {
		_ = unix.Rmdir(path)
	}
}
