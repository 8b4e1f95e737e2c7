package cgroup

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// tick is the unit of the times in /proc, on every architecture that hutch runs on.
const tick = 10 * time.Millisecond

type processStat struct {
	zombie, stopped bool
	// waiting is set while it takes no signal.
	waiting bool
	threads int
	parent  int
	started uint64
	// cpu includes the children that have been waited for.
	cpu time.Duration
}

func procDir(pid int) string { return "/proc/" + strconv.Itoa(pid) }

func readProcess(pid int) (processStat, error) {
	text, err := read(procDir(pid), "stat")
	if err != nil {
		return processStat{}, err
	}
	// The name, in parentheses, may hold anything. Field 3 of proc_pid_stat(5) follows it.
	fields := strings.Fields(text[strings.LastIndexByte(text, ')')+1:])
	if len(fields) < 20 {
		return processStat{}, fmt.Errorf("process %d has a malformed stat file", pid)
	}
	field := func(number int) uint64 {
		n, _ := strconv.ParseUint(fields[number-3], 10, 64)
		return n
	}
	return processStat{
		zombie:  fields[0] == "Z",
		stopped: fields[0] == "T" || fields[0] == "t",
		waiting: fields[0] == "D",
		threads: int(field(20)),
		parent:  int(field(4)),
		started: field(22),
		cpu:     time.Duration(field(14)+field(15)+field(16)+field(17)) * tick,
	}, nil
}

// processMeter measures a machine that has no cgroup, through its kernel's
// process: its heap, and the memfds that hold the guest's memory.
type processMeter struct {
	mu  sync.Mutex
	pid int
	// memfds maps an inode to a path under /proc that led to it when last looked at.
	memfds  map[uint64]string
	scanned time.Time
}

// rescanAfter bounds how long a new memfd goes uncounted.
const rescanAfter = 30 * time.Second

func (m *processMeter) track(pid int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.pid, m.scanned = pid, time.Time{}
}

// forget makes the next sample look for memfds afresh.
func (m *processMeter) forget() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.scanned = time.Time{}
}

func (m *processMeter) memory() (int64, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	text, err := read(procDir(m.pid), "statm")
	if err != nil {
		return 0, err
	}
	pages := numbers(text) // size, resident, shared
	if len(pages) < 3 {
		return 0, fmt.Errorf("process %d has a malformed statm file", m.pid)
	}
	inMemfds, current := m.sumMemfds()
	if !current || time.Since(m.scanned) > rescanAfter {
		if err := m.scan(); err != nil {
			return 0, err
		}
		inMemfds, _ = m.sumMemfds()
	}
	return int64(pages[1]-pages[2])*int64(os.Getpagesize()) + inMemfds, nil
}

func (m *processMeter) sumMemfds() (total int64, current bool) {
	current = true
	for inode, path := range m.memfds {
		var stat unix.Stat_t
		if unix.Stat(path, &stat) != nil || stat.Ino != inode {
			current = false
			continue
		}
		total += stat.Blocks * 512
	}
	return total, current
}

func (m *processMeter) scan() error {
	dir := filepath.Join(procDir(m.pid), "fd")
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	m.memfds, m.scanned = map[uint64]string{}, time.Now()
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		var stat unix.Stat_t
		if target, _ := os.Readlink(path); strings.HasPrefix(target, "/memfd:") && unix.Stat(path, &stat) == nil {
			m.memfds[stat.Ino] = path
		}
	}
	return nil
}

func (m *processMeter) tracked() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.pid
}

// cpu adds up the process and its descendants, in which guest code runs.
func (m *processMeter) cpu() (total time.Duration, err error) {
	top := m.tracked()
	eachInFamily(top, func(pid int) {
		stat, statErr := readProcess(pid) // a descendant may just have ended
		if total += stat.cpu; pid == top {
			err = statErr
		}
	})
	return total, err
}
