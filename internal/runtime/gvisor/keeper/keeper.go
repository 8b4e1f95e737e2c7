// Package keeper is the process that holds one build's machines.
//
// It is detached from the server, so machines outlive that. It runs as root of
// a user namespace with one unprivileged user, and writes only its working
// directory, where each machine has a folder. The rest comes as descriptors.
package keeper

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"os"
	"slices"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/runtime/gvisor/kernel"
	"github.com/hutchbox/hutch/internal/runtime/gvisor/protocol"
)

// patience is how long a keeper waits for its first caller, for a caller's
// request, and for a watcher to take a report.
const patience = time.Minute

type keeper struct {
	config protocol.Config
	place  string
	// idle is signalled when there may be nothing left to stay for.
	idle chan struct{}

	kernelFilter, fileServerFilter filterCache

	mu       sync.Mutex // taken before any machine's mu
	machines map[string]*machine
	watchers map[protocol.Conn]struct{}
	callers  int
	// awaited is set once the first caller has come, or has had its time to.
	awaited bool
	leaving bool
}

// Main runs a keeper until it has no running machine and no caller.
func Main() error {
	kernel.SilenceLog()
	k := &keeper{
		idle:     make(chan struct{}, 1),
		machines: map[string]*machine{},
		watchers: map[protocol.Conn]struct{}{},
	}
	lifeline := os.NewFile(protocol.LifelineFD, "lifeline")
	if err := json.NewDecoder(lifeline).Decode(&k.config); err != nil {
		return fmt.Errorf("reading the configuration: %w", err)
	}
	listener, err := inherit()
	if err != nil {
		return err
	}
	if k.place, err = currentPlace(); err != nil {
		return err
	}
	if err := k.takeOver(); err != nil {
		return err
	}
	released := make(chan struct{})
	if k.config.Attached {
		go func() {
			_, _ = io.Copy(io.Discard, lifeline)
			close(released)
		}()
	}
	go k.accept(listener)
	time.AfterFunc(patience, func() {
		k.mu.Lock()
		k.awaited = true
		k.mu.Unlock()
		k.mayBeIdle()
	})
	for {
		select {
		case <-released:
			return k.destroyAll()
		case <-k.idle:
			if k.leaveIfIdle() {
				return nil
			}
		}
	}
}

// inherit takes over the starter's descriptors. It closes any that the starter
// leaked, and keeps the rest from every child.
func inherit() (*net.UnixListener, error) {
	entries, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name())
		flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0)
		switch {
		case fd < protocol.ListenerFD || err != nil || flags&unix.FD_CLOEXEC != 0:
		case fd <= protocol.LifelineFD:
			unix.CloseOnExec(fd)
		default:
			_ = unix.Close(fd)
		}
	}
	if err := unix.Fchdir(protocol.StateFD); err != nil {
		return nil, fmt.Errorf("entering the state directory: %w", err)
	}
	socket := os.NewFile(protocol.ListenerFD, "listener")
	defer socket.Close()
	listener, err := net.FileListener(socket)
	if err != nil {
		return nil, err
	}
	return listener.(*net.UnixListener), nil
}

// takeOver loads the machines that an earlier keeper left.
func (k *keeper) takeOver() error {
	entries, err := os.ReadDir(".")
	if err != nil {
		return err
	}
	for _, entry := range entries {
		m := newMachine(k, entry.Name())
		k.mu.Lock()
		k.machines[m.id] = m
		k.mu.Unlock()
		if !m.recover() {
			if err := m.destroy(); err != nil {
				return err
			}
		}
	}
	return nil
}

func (k *keeper) accept(listener *net.UnixListener) {
	for {
		conn, err := listener.AcceptUnix()
		if err != nil {
			time.Sleep(50 * time.Millisecond) // out of descriptors or memory, for now
			continue
		}
		k.mu.Lock()
		if k.leaving {
			k.mu.Unlock()
			return
		}
		k.callers++
		k.awaited = true
		k.mu.Unlock()
		go func() {
			k.serve(protocol.Conn{UnixConn: conn})
			_ = conn.Close()
			k.mu.Lock()
			k.callers--
			k.mu.Unlock()
			k.mayBeIdle()
		}()
	}
}

func (k *keeper) mayBeIdle() {
	select {
	case k.idle <- struct{}{}:
	default:
	}
}

// leaveIfIdle refuses further calls if nothing needs this keeper. A machine
// that has ended needs only its record.
func (k *keeper) leaveIfIdle() bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.callers > 0 || !k.awaited {
		return false
	}
	for _, m := range k.machines {
		if m.status().Exit == "" {
			return false
		}
	}
	k.leaving = true
	return true
}

func (k *keeper) destroyAll() error {
	k.mu.Lock()
	k.leaving = true
	machines := slices.Collect(maps.Values(k.machines))
	k.mu.Unlock()
	var errs []error
	for _, m := range machines {
		errs = append(errs, m.destroy())
	}
	return errors.Join(errs...)
}

// watch lists the machines, then reports on them until the caller hangs up.
func (k *keeper) watch(conn protocol.Conn) {
	k.mu.Lock()
	machines := slices.Collect(maps.Values(k.machines))
	k.watchers[conn] = struct{}{}
	k.mu.Unlock()
	defer func() {
		k.mu.Lock()
		delete(k.watchers, conn)
		k.mu.Unlock()
	}()
	for _, m := range machines {
		<-m.settled
		if m.ctx.Err() == nil {
			tell(conn, protocol.Reply{Machine: m.status()})
		}
	}
	tell(conn, protocol.Reply{Listed: true, Version: protocol.Version, Pid: os.Getpid()})
	_, _ = conn.Read(make([]byte, 1))
}

// report tells the watchers that a machine has ended.
func (k *keeper) report(status protocol.Status) {
	k.mu.Lock()
	watchers := slices.Collect(maps.Keys(k.watchers))
	k.mu.Unlock()
	for _, conn := range watchers {
		tell(conn, protocol.Reply{Machine: status})
	}
	k.mayBeIdle()
}

// tell drops a watcher that cannot be told. It will watch again, and get a new list.
func tell(conn protocol.Conn, reply protocol.Reply) {
	_ = conn.SetWriteDeadline(time.Now().Add(patience))
	if conn.Send(reply, nil) != nil {
		_ = conn.Close()
	}
}
