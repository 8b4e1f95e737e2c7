// Package cgroup limits the CPU, memory and host processes of each machine, on
// cgroup v1 and v2, and guards a machine's memory so that a hog costs only the
// process that hogs.
//
// The server gives each keeper a [Tree] beneath hutch's own cgroup, or in a
// scope that systemd delegates. The keeper makes a [Group] there for each
// machine and starts the machine's programs inside it. Where the host offers no
// cgroup, the same calls enforce what they can without one.
package cgroup

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// The controllers that hutch uses. On v2, cpuacct stands for cpu.stat, which
// every cgroup has.
const (
	cpu     = "cpu"
	cpuacct = "cpuacct"
	memory  = "memory"
	pids    = "pids"
)

var controllers = []string{cpu, cpuacct, memory, pids}

// place is one cgroup in each hierarchy that hutch can use.
type place struct {
	// Unified is true on cgroup v2, where every directory is the same.
	Unified bool `json:"unified,omitempty"`
	// Dirs has a directory for each usable controller.
	Dirs map[string]string `json:"dirs,omitempty"`
	// Freezer is a v2 cgroup beside those of v1. See WithFreezer.
	Freezer string `json:"freezer,omitempty"`
}

func (p place) child(name string) place {
	child := place{Unified: p.Unified, Dirs: map[string]string{}}
	for controller, dir := range p.Dirs {
		child.Dirs[controller] = filepath.Join(dir, name)
	}
	if p.Freezer != "" {
		child.Freezer = filepath.Join(p.Freezer, name)
	}
	return child
}

// distinct returns each directory once: controllers may share a hierarchy.
func (p place) distinct() []string {
	var dirs []string
	for _, controller := range controllers {
		if dir, ok := p.Dirs[controller]; ok && !slices.Contains(dirs, dir) {
			dirs = append(dirs, dir)
		}
	}
	return dirs
}

// all is distinct with the freezer.
func (p place) all() []string {
	if p.Freezer != "" {
		return append(p.distinct(), p.Freezer)
	}
	return p.distinct()
}

// Tree is where one keeper makes its machines' groups. It travels as JSON, to
// keepers of earlier builds too, so its fields only grow. The zero value has no
// cgroups.
type Tree struct {
	place
	// Unenforced says, one sentence each, which limits do not hold on this
	// host and how to mend that.
	Unenforced []string `json:"unenforced,omitempty"`
}

// Delegate makes a tree for the process keeper, which runs as the host's uid
// and gid and has started no machine yet. What it cannot arrange, it reports in
// the tree's Unenforced.
func Delegate(ctx context.Context, keeper, uid, gid int) Tree {
	Sweep()
	own, err := locate(os.Getpid())
	if err != nil {
		return newTree(place{}, err)
	}
	name, err := treeName(keeper)
	if err != nil {
		return newTree(place{}, err)
	}
	if own.Unified {
		return newTree(delegateV2(ctx, own, name, keeper, uid, gid))
	}
	return newTree(delegateV1(own, name, uid, gid))
}

// Check returns what Delegate would leave unenforced, and changes nothing.
func Check() []string {
	own, err := locate(os.Getpid())
	switch {
	case err != nil:
		return unenforced(place{}, err)
	case own.Unified:
		return unenforced(predictV2(own))
	default:
		return unenforced(usableV1(own))
	}
}

func newTree(p place, why error) Tree {
	return Tree{place: p, Unenforced: unenforced(p, why)}
}

// unenforced describes each limit that p lacks. why gives the cause and the fix.
func unenforced(p place, why error) []string {
	var sentences []string
	for _, limit := range []struct{ controller, loss string }{
		{memory, "Memory has no hard limit, only a guard that samples it"},
		{cpu, "CPU time has no quota, so each sandbox is pinned to its number of CPUs instead"},
		{pids, "Processes are limited only inside the sandbox, where root can lift the limit"},
	} {
		if p.Dirs[limit.controller] == "" {
			sentences = append(sentences, fmt.Sprintf("%s, because %v.", limit.loss, why))
		}
	}
	return sentences
}

// usableV1 returns the part of own in which this process may make cgroups, and
// why the rest is missing.
func usableV1(own place) (place, error) {
	usable := place{Dirs: map[string]string{}}
	why := errors.New("the kernel has no such cgroup controller mounted; boot with cgroup v2 (systemd.unified_cgroup_hierarchy=1)")
	for controller, dir := range own.Dirs {
		switch err := unix.Access(dir, unix.W_OK); {
		case err == nil:
			usable.Dirs[controller] = dir
		case errors.Is(err, unix.EROFS):
			why = errReadOnly
		default:
			why = errors.New("this user may not make cgroups on cgroup v1; run hutch as root, or boot with cgroup v2 (systemd.unified_cgroup_hierarchy=1)")
		}
	}
	return usable, why
}

var errReadOnly = errors.New("/sys/fs/cgroup is read-only, as in most containers; give the container a writable cgroup of its own")

// delegateV1 moves no process: v1 lets a cgroup have both processes and children.
func delegateV1(own place, name string, uid, gid int) (place, error) {
	usable, why := usableV1(own)
	tree := usable.child(name)
	for controller, dir := range tree.Dirs {
		err := mkdir(dir)
		if err == nil {
			err = errors.Join(handOver(dir, uid, gid), handOver(filepath.Join(dir, "tasks"), uid, gid))
		}
		if err != nil {
			delete(tree.Dirs, controller)
			why = setupFailed(err)
		}
	}
	return tree, why
}

func setupFailed(err error) error {
	return fmt.Errorf("hutch could not set up its cgroup (%w); mend that and restart hutch", err)
}

func handOver(path string, uid, gid int) error {
	if uid == os.Geteuid() {
		return nil
	}
	return os.Chown(path, uid, gid)
}

const treePrefix = "hutch-keeper-"

// treeName identifies a process for good, by its PID namespace, PID and start
// time, so that any hutch can tell whether a tree's keeper still runs.
func treeName(pid int) (string, error) {
	prefix, err := namespacePrefix()
	if err != nil {
		return "", err
	}
	stat, err := readProcess(pid)
	if err != nil {
		return "", fmt.Errorf("the keeper has gone: %w", err)
	}
	return fmt.Sprintf("%s%d-%d", prefix, pid, stat.started), nil
}

func namespacePrefix() (string, error) {
	var ns unix.Stat_t
	if err := unix.Stat("/proc/self/ns/pid", &ns); err != nil {
		return "", fmt.Errorf("/proc cannot be read (%w); mount it", err)
	}
	return fmt.Sprintf("%s%d-", treePrefix, ns.Ino), nil
}

// abandoned reports whether name is a tree whose keeper has certainly ended.
func abandoned(name string) bool {
	prefix, err := namespacePrefix()
	if err != nil {
		return false
	}
	rest, ok := strings.CutPrefix(name, prefix)
	var pid int
	var started uint64
	if _, err := fmt.Sscanf(rest, "%d-%d", &pid, &started); !ok || err != nil {
		return false
	}
	stat, err := readProcess(pid)
	if err != nil {
		return errors.Is(unix.Kill(pid, 0), unix.ESRCH)
	}
	return stat.zombie || stat.started != started
}

// Sweep removes the trees of keepers that have ended. It kills nothing, and
// the kernel refuses to remove a cgroup with a process in it, so it is safe
// beside other servers and beside machines that outlived their keeper.
// systemd removes its own scopes.
func Sweep() {
	own, err := locate(os.Getpid())
	if err != nil {
		return
	}
	for _, dir := range own.all() {
		dir = withoutLeaf(dir)
		for _, name := range subgroups(dir) {
			sweepTree(filepath.Join(dir, name))
		}
	}
}

func sweepTree(dir string) {
	if !abandoned(filepath.Base(dir)) {
		return
	}
	for _, name := range subgroups(dir) {
		_ = unix.Rmdir(filepath.Join(dir, name))
	}
	_ = unix.Rmdir(dir)
}

// Remove removes a tree that has no group, and reports whether it could. On
// cgroup v2 it cannot while the keeper lives.
func (t Tree) Remove() bool {
	return !slices.ContainsFunc(t.all(), func(dir string) bool { return unix.Rmdir(dir) != nil })
}
