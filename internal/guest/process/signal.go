package process

import (
	"os"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// killWait bounds how long Kill waits for its victims to disappear.
const killWait = 5 * time.Second

// signal sends sig to the command's group, and reports whether the command is
// running or left any process to signal.
func (c *Command) signal(sig syscall.Signal) bool {
	if sig == syscall.SIGKILL {
		return c.Kill()
	}
	running := c.running()
	c.update(func() { c.signalled = true })
	return c.ownsPID() && syscall.Kill(-c.pid, sig) == nil || running
}

// Kill ends the command with its process group and the other groups of its
// session, such as a terminal's jobs, even if its leader has gone. It waits until
// they are no more, and reports whether there was anything to end.
func (c *Command) Kill() bool {
	found := c.running()
	defer c.update(func() { c.killed = true })
	if !c.ownsPID() {
		return found
	}
	found = syscall.Kill(-c.pid, syscall.SIGKILL) == nil || found
	left := 0
	sweep := func() {
		left = 0
		for _, pid := range processes() {
			if session, err := unix.Getsid(pid); err == nil && session == c.pid {
				left++
				_ = syscall.Kill(pid, syscall.SIGKILL)
			}
		}
	}
	for began, round := time.Now(), 0; time.Since(began) < killWait; round++ {
		if round < 3 {
			sweep()
		} else {
			// A fork loop refills as fast as it is killed.
			c.table.frozen(sweep)
		}
		if left == 0 {
			break
		}
		found = true
		time.Sleep(time.Millisecond << min(round, 6))
	}
	return found
}

// ownsPID reports whether the pid still names this command's group and session.
// The kernel gives it to a new process only once those are empty.
func (c *Command) ownsPID() bool {
	c.table.spawning.Lock()
	defer c.table.spawning.Unlock()
	return c.table.leaders[c.pid] == c || syscall.Kill(c.pid, 0) == syscall.ESRCH
}

// killLeaderAfter ends the command, and kills its leader alone, once it has run
// for d. The guest's clocks jump over a pause, so the time is counted off in
// steps, and a pause uses up no more than the step that it falls in.
func (c *Command) killLeaderAfter(d time.Duration) {
	if d <= 0 {
		c.table.spawning.Lock()
		if c.table.leaders[c.pid] == c {
			_ = syscall.Kill(c.pid, syscall.SIGKILL)
		}
		c.table.spawning.Unlock()
		c.update(func() { c.killed = true })
		return
	}
	step, began := min(d, max(time.Second, d/16)), time.Now()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.config != nil {
		c.deadline = time.AfterFunc(step, func() {
			c.killLeaderAfter(d - min(time.Since(began), step+100*time.Millisecond))
		})
	}
}

// processes lists every process but the daemon.
func processes() []int {
	dir, err := os.Open("/proc")
	if err != nil {
		return nil
	}
	defer dir.Close()
	names, _ := dir.Readdirnames(-1)
	var pids []int
	self := os.Getpid()
	for _, name := range names {
		if pid, err := strconv.Atoi(name); err == nil && pid != self {
			pids = append(pids, pid)
		}
	}
	return pids
}
