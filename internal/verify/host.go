package verify

import (
	"fmt"
	"maps"
	"os"
	"strconv"
	"strings"
	"time"
)

// clockTick is the unit of times in /proc, on every architecture.
const clockTick = 10 * time.Millisecond

// hostProcess tells a process from a later one with its pid.
type hostProcess struct {
	pid     int
	started string
}

// hostProcesses gives the CPU time that each has used.
type hostProcesses map[hostProcess]time.Duration

// readProcess returns false for one that has ended.
func readProcess(pid int) (p hostProcess, parent int, used time.Duration, alive bool) {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	// The fields of proc_pid_stat(5) that follow the name, which is the second.
	const state, ppid, utime, stime, starttime = 0, 1, 11, 12, 19
	fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))
	if len(fields) <= starttime || fields[state] == "Z" {
		return p, 0, 0, false
	}
	number := func(field int) int { n, _ := strconv.Atoi(fields[field]); return n }
	return hostProcess{pid, fields[starttime]}, number(ppid), time.Duration(number(utime)+number(stime)) * clockTick, true
}

// hostProcesses returns this process's descendants: the keeper and its sandboxes.
func (t *trial) hostProcesses() hostProcesses {
	entries, err := os.ReadDir("/proc")
	t.must("list this machine's processes", err)
	all, children := hostProcesses{}, map[int][]hostProcess{}
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			if p, parent, used, alive := readProcess(pid); alive {
				all[p], children[parent] = used, append(children[parent], p)
			}
		}
	}
	found := hostProcesses{}
	for next := children[os.Getpid()]; len(next) > 0; next = next[1:] {
		found[next[0]] = all[next[0]]
		next = append(next, children[next[0].pid]...)
		delete(children, next[0].pid)
	}
	return found
}

func (ps hostProcesses) without(others hostProcesses) hostProcesses {
	maps.DeleteFunc(ps, func(p hostProcess, _ time.Duration) bool { _, found := others[p]; return found })
	return ps
}

func (ps hostProcesses) anyAlive() bool {
	for p := range ps {
		if now, _, _, alive := readProcess(p.pid); alive && now == p {
			return true
		}
	}
	return false
}
