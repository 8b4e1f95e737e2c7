package process

import (
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// daemonTasks is the room that the daemon keeps for its threads, and for a
// command to kill what filled the sandbox.
const daemonTasks = 40

// LimitEachUser is Limit on a kernel that is shared, and lends no cgroups. There
// Linux counts each user's tasks, and nobody can pass the daemon's own limit.
func (t *Table) LimitEachUser(tasks int) error {
	t.spawning.Lock()
	defer t.spawning.Unlock()
	var own unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NPROC, &own); err != nil {
		return err
	}
	t.userTasks = unix.Rlimit{Cur: min(own.Max, uint64(tasks)), Max: min(own.Max, uint64(tasks)+daemonTasks)}
	return t.restoreTaskLimit()
}

// lendTaskLimit gives the daemon, until restoreTaskLimit, the limit that a
// command should inherit. In a sandbox that is nearly full it inherits the daemon's.
func (t *Table) lendTaskLimit() {
	limit := t.userTasks.Cur
	if limit == 0 {
		return
	}
	var count uint64
	for _, pid := range append(processes(), os.Getpid()) {
		var dir unix.Stat_t
		if unix.Stat("/proc/"+strconv.Itoa(pid)+"/task", &dir) == nil {
			count += max(uint64(dir.Nlink), 2) - 2 //nolint:unconvert // its type differs between processors
		}
	}
	if count+min(daemonTasks/2, limit/4) < limit {
		_ = unix.Setrlimit(unix.RLIMIT_NPROC, &t.userTasks) // lowering it cannot fail
	}
}

func (t *Table) restoreTaskLimit() error {
	if t.userTasks.Max == 0 {
		return nil
	}
	return unix.Setrlimit(unix.RLIMIT_NPROC, &unix.Rlimit{Cur: t.userTasks.Max, Max: t.userTasks.Max})
}
