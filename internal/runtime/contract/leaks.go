package contract

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// Processes returns the host processes that have text among their arguments.
func Processes(text string) (pids []int) {
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		if args, _ := os.ReadFile(filepath.Join("/proc", entry.Name(), "cmdline")); strings.Contains(string(args), text) {
			pids = append(pids, pid)
		}
	}
	return pids
}

// Descriptors returns what a process has open, sorted.
func Descriptors(pid int) (targets []string) {
	dir := fmt.Sprintf("/proc/%d/fd", pid)
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if target, err := os.Readlink(filepath.Join(dir, entry.Name())); err == nil {
			targets = append(targets, target)
		}
	}
	slices.Sort(targets)
	return targets
}

// Traces lists each process, cgroup, layer and live file that bears one of the ids.
func (r *Rig) Traces(ids ...string) (found []string) {
	named := func(name string) bool {
		return slices.ContainsFunc(ids, func(id string) bool { return strings.Contains(name, id) })
	}
	for _, id := range ids {
		for _, pid := range Processes(id) {
			found = append(found, fmt.Sprint("process ", pid))
		}
	}
	layers, _ := filepath.Glob(r.Data.Cache() + "/*/*/layers/*")
	found = append(found, slices.DeleteFunc(layers, func(path string) bool { return !named(filepath.Base(path)) })...)
	for _, tree := range []string{"/sys/fs/cgroup", r.Data.Live()} {
		_ = filepath.WalkDir(tree, func(path string, _ fs.DirEntry, _ error) error {
			if named(filepath.Base(path)) {
				found = append(found, path)
			}
			return nil
		})
	}
	return found
}

// checkNothingLeft runs once every machine is destroyed and the runtime closed.
func (r *Rig) checkNothingLeft() {
	r.T.Helper()
	left := r.Traces(r.ids...)
	entries, _ := os.ReadDir(r.Data.Live())
	for _, entry := range entries {
		left = append(left, "live entry "+entry.Name())
	}
	mounts, err := os.ReadFile("/proc/self/mountinfo")
	r.Must(err)
	if strings.Contains(string(mounts), strings.ReplaceAll(r.Data.Live(), " ", `\040`)) {
		left = append(left, "a mount")
	}
	// This finds a keeper too, and any file that this process failed to close.
	for _, pid := range append(Processes("hutch-"), os.Getpid()) {
		for _, target := range Descriptors(pid) {
			if strings.HasPrefix(target, string(r.Data)) {
				left = append(left, fmt.Sprintf("%s, open in process %d", target, pid))
			}
		}
	}
	if len(left) > 0 {
		r.T.Errorf("left behind:\n%s", strings.Join(left, "\n"))
	}
}
