package cgroup

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// Enter puts the calling thread, and so cmd if the thread starts it, in the
// group. The thread must be locked, must not be the first, and must end soon.
// Call done once cmd has started.
func (g *Group) Enter(cmd *exec.Cmd) (done func(), err error) {
	if err := g.enterThread(); err != nil {
		return nil, fmt.Errorf("entering the cgroup: %w", err)
	}
	if !g.CanFreeze() {
		return func() {}, nil
	}
	fd, err := openFile(g.freezer(), ".", unix.O_PATH|unix.O_DIRECTORY)
	cmd.SysProcAttr.UseCgroupFD, cmd.SysProcAttr.CgroupFD = true, fd
	return func() { unix.Close(fd) }, err
}

// HasCPUQuota is false if only Pin limits the group's CPUs, or nothing need.
func (g *Group) HasCPUQuota() bool { return g.Dirs[cpu] != "" }

// eachInFamily visits a process and then its descendants.
func eachInFamily(pid int, visit func(pid int)) {
	for queue := []int{pid}; len(queue) > 0; queue = queue[1:] {
		visit(queue[0])
		tasks := filepath.Join(procDir(queue[0]), "task")
		for _, task := range subgroups(tasks) {
			children, _ := read(filepath.Join(tasks, task), "children")
			queue = append(queue, numbers(children)...)
		}
	}
}

// KillFamily kills a process and its descendants.
func KillFamily(pid int) {
	var family []int
	eachInFamily(pid, func(pid int) {
		_ = unix.Kill(pid, unix.SIGSTOP) // killed now, it would lose its children
		family = append(family, pid)
	})
	for _, pid := range family {
		_ = unix.Kill(pid, unix.SIGKILL)
	}
}

// familyMemory measures a native machine that has no cgroup. The quick count has
// the pages that forks share once for each, so past the line it counts again.
func familyMemory(pid int, line int64) (total int64) {
	for _, source := range []struct {
		file string
		keys []string
	}{{"status", []string{"RssAnon:", "RssShmem:"}}, {"smaps_rollup", []string{"Pss_Anon:", "Pss_Shmem:"}}} {
		total = 0
		eachInFamily(pid, func(pid int) {
			text, _ := read(procDir(pid), source.file)
			total += table(strings.ReplaceAll(text, "\t", " ")).sum(source.keys...) << 10
		})
		if total <= line {
			break
		}
	}
	return total
}
