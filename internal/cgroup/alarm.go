package cgroup

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// rungs is how many thresholds span the headroom on v1. Thresholds count page
// cache, so one alone would stay crossed, and silent, in a busy machine.
const rungs = 8

// alarm rings when a group's memory needs a look. It costs nothing meanwhile.
type alarm struct {
	// rang holds at most one ring.
	rang chan struct{}
	// armed is false while growth could go unnoticed, and the guard must poll.
	armed   atomic.Bool
	file    *os.File
	closing chan struct{}
	workers sync.WaitGroup
}

// newAlarm returns an alarm that is never armed if the kernel offers no events.
func (g *Group) newAlarm() *alarm {
	a := &alarm{rang: make(chan struct{}, 1), closing: make(chan struct{})}
	dir := g.Dirs[memory]
	if dir == "" {
		return a
	}
	var fd int
	var err error
	if g.Unified {
		fd, err = openFile(dir, "memory.events", unix.O_RDONLY|unix.O_NONBLOCK)
	} else {
		fd, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	}
	if err != nil {
		return a
	}
	a.file = os.NewFile(uintptr(fd), "memory events")
	a.armed.Store(g.Unified)
	passedLine := make(chan struct{}, 1)
	a.workers.Go(func() {
		a.listen(func() {
			if !g.Unified {
				offer(passedLine)
			}
		})
	})
	if !g.Unified {
		a.workers.Go(func() { a.armV1(dir, fd, g.Limits, passedLine) })
	}
	return a
}

func offer(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// listen rings at each edge that the poller sees, until the file is closed.
// It stays in one Read because starting another would forget a pending edge.
func (a *alarm) listen(also func()) {
	defer offer(a.rang)
	defer a.armed.Store(false)
	conn, err := a.file.SyscallConn()
	if err != nil {
		return
	}
	_ = conn.Read(func(fd uintptr) bool {
		var count [8]byte
		if n, _ := unix.Read(int(fd), count[:]); n > 0 {
			also()
		}
		offer(a.rang)
		return false
	})
}

// armV1 subscribes eventfd to the group's events. Each threshold waits out an
// RCU grace period, so all but the first wait until that one has been crossed.
func (a *alarm) armV1(dir string, eventfd int, limits Limits, passedLine <-chan struct{}) {
	subscribe := func(file string, argument any) error {
		fd, err := openFile(dir, file, unix.O_RDONLY)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		return write(dir, "cgroup.event_control", fmt.Sprintf("%d %d %v", eventfd, fd, argument))
	}
	const usage = "memory.usage_in_bytes"
	// Pressure is all that shows of growth that displaces cache at the backstop.
	if errors.Join(subscribe("memory.oom_control", ""), subscribe("memory.pressure_level", "low,local"), subscribe(usage, limits.line())) != nil {
		return
	}
	if now, err := readNumber(dir, usage); err == nil && now < limits.line() {
		a.armed.Store(true)
		select {
		case <-a.closing:
			return
		case <-passedLine:
		}
		a.armed.Store(false)
		offer(a.rang)
	}
	for rung := int64(1); rung < rungs; rung++ {
		select {
		case <-a.closing:
			return
		default:
		}
		if subscribe(usage, limits.line()+rung*limits.headroom()/rungs) != nil {
			return
		}
	}
	a.armed.Store(true)
	offer(a.rang)
}

// close waits for armV1, which uses the file's number, before the number is freed.
func (a *alarm) close() {
	close(a.closing)
	if a.file != nil {
		_ = a.file.SetReadDeadline(time.Unix(1, 0))
		a.workers.Wait()
		a.file.Close()
	}
}
