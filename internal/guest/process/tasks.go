package process

import (
	"strconv"

	"golang.org/x/sys/unix"
)

// daemonTasks is the room that the daemon keeps for its threads, and for a
// command to kill what filled the sandbox.
const daemonTasks = 40

// LimitEachUser is Limit on a kernel that is shared, and lends no cgroups. There
// Linux counts each user's tasks, and no process can raise its own limit.
func (t *Table) LimitEachUser(tasks int) error {
	t.spawning.Lock()
	defer t.spawning.Unlock()
	var own unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NPROC, &own); err != nil {
		return err
	}
	own.Max = min(own.Max, uint64(tasks)+daemonTasks)
	own.Cur, t.userTasks = own.Max, min(own.Max, uint64(tasks))
	return unix.Setrlimit(unix.RLIMIT_NPROC, &own)
}

// limitTasks applies that limit to a command that has just started. It keeps the
// daemon's if the sandbox is nearly full, and so does what it forks before then.
func (t *Table) limitTasks(pid int, full bool) {
	if t.userTasks > 0 && !full {
		_ = unix.Prlimit(pid, unix.RLIMIT_NPROC, &unix.Rlimit{Cur: t.userTasks, Max: t.userTasks}, nil) // it may have ended
	}
}

// nearlyFull reports whether a new command would have little room under that limit.
func (t *Table) nearlyFull() bool {
	if t.userTasks == 0 {
		return false
	}
	var count uint64
	for _, pid := range processes() {
		var dir unix.Stat_t
		if unix.Stat("/proc/"+strconv.Itoa(pid)+"/task", &dir) == nil {
			count += max(uint64(dir.Nlink), 2) - 2 //nolint:unconvert // its type differs between processors
		}
	}
	return count > t.userTasks-min(daemonTasks/4, t.userTasks/8)
}
