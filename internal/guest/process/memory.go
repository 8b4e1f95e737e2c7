package process

import (
	"bytes"
	"fmt"
	"os"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// aftermath is how long a victim's memory may take to reach the host.
const aftermath = 5 * time.Second

type victim struct {
	pid, pages int
	killed     time.Time
}

// KillLargest kills the process that holds the most memory, tells its command
// why, and waits a little for the memory to come back. Limit is the sandbox's.
// In the aftermath of a kill it spares what is far smaller than that victim.
func (t *Table) KillLargest(limit int64) {
	var largest victim
	// Looking through /proc would lose the race against a fast allocator.
	t.frozen(func() {
		for _, pid := range processes() {
			if pages := residentPages(pid); pages > largest.pages {
				largest = victim{pid, pages, time.Now()}
			}
		}
		if largest.pid == 0 || largest.pages < t.lastVictim.pages/4 && time.Since(t.lastVictim.killed) < aftermath {
			largest = victim{}
			return
		}
		t.lastVictim = largest
		t.explainKill(largest.pid, limit)
		_ = syscall.Kill(largest.pid, syscall.SIGKILL)
	})
	if largest.pid == 0 {
		return
	}
	for residentPages(largest.pid) > 0 && time.Since(largest.killed) < 2*time.Second {
		time.Sleep(5 * time.Millisecond)
	}
	time.Sleep(100 * time.Millisecond)
}

// explainKill tells the command that pid belongs to, or descends from.
func (t *Table) explainKill(pid int, limit int64) {
	name, _ := procStat(pid)
	for ancestor := pid; ancestor > 1; _, ancestor = procStat(ancestor) {
		session, _ := unix.Getsid(ancestor)
		if c := t.byPID(session); c != nil {
			c.log.Notice(fmt.Sprintf("out of memory: killed %q (pid %d), the largest process in this sandbox of %d MiB", name, pid, limit>>20))
			c.mu.Lock()
			c.outOfMemory, c.signalled = true, true
			c.mu.Unlock()
			return
		}
	}
}

func residentPages(pid int) int {
	fields := bytes.Fields(readProc(pid, "statm"))
	if len(fields) < 2 {
		return 0
	}
	pages, _ := strconv.Atoi(string(fields[1]))
	return pages
}

// procStat returns a process's name and parent, or zeros if it has gone.
func procStat(pid int) (name string, parent int) {
	stat := readProc(pid, "stat")
	left, right := bytes.IndexByte(stat, '('), bytes.LastIndexByte(stat, ')')
	if left < 0 || right < left {
		return "", 0
	}
	if fields := bytes.Fields(stat[right+1:]); len(fields) > 1 {
		parent, _ = strconv.Atoi(string(fields[1]))
	}
	return string(stat[left+1 : right]), parent
}

// readProc returns the start of a process's file, in three system calls.
func readProc(pid int, name string) []byte {
	fd, err := unix.Open("/proc/"+strconv.Itoa(pid)+"/"+name, os.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	defer unix.Close(fd)
	buffer := make([]byte, 128)
	n, _ := unix.Read(fd, buffer)
	return buffer[:max(n, 0)]
}
