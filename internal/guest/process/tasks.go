package process

import "golang.org/x/sys/unix"

// daemonTasks is the room that the daemon keeps for its threads, and for a
// command to kill what filled the sandbox.
const daemonTasks = 64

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

// limitTasks applies that limit to a command that has just started. What it
// forks before then has the daemon's.
func (t *Table) limitTasks(pid int) {
	if t.userTasks > 0 {
		_ = unix.Prlimit(pid, unix.RLIMIT_NPROC, &unix.Rlimit{Cur: t.userTasks, Max: t.userTasks}, nil) // it may have ended
	}
}
