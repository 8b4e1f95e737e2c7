package gvisor

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/runtime/fdconn"
	"github.com/hutchbox/hutch/internal/runtime/gvisor/protocol"
	"github.com/hutchbox/hutch/internal/runtime/hostside"
	"github.com/hutchbox/hutch/internal/sandbox"
)

// connectTimeout bounds the wait for a keeper to list its machines.
const connectTimeout = 2 * time.Minute

// keeper is the server's hold on one build's keeper, and on its successors.
type keeper struct {
	runtime *Runtime
	build   string
	dir     string

	// connecting is held while the keeper is being reached or let go, and
	// guards lifeline and reaped. It is taken before mu.
	connecting sync.Mutex
	lifeline   *os.File
	// reaped is closed when the last keeper that this process started is gone.
	reaped chan struct{}

	mu       sync.Mutex
	watch    *watch
	machines map[string]*machine
}

// watch is the connection on which one keeper process reports.
type watch struct {
	conn protocol.Conn
	// listed is what the keeper had when the watch began.
	listed map[string]protocol.Status
	// lost is closed when the connection has ended.
	lost chan struct{}
}

// connect returns the watch on a live keeper, starting one if need be.
func (k *keeper) connect() (*watch, error) {
	k.connecting.Lock()
	defer k.connecting.Unlock()
	k.mu.Lock()
	w := k.watch
	k.mu.Unlock()
	if w != nil {
		return w, nil
	}
	ctx, cancel := context.WithTimeout(k.runtime.ctx, connectTimeout)
	defer cancel()
	for w == nil {
		if k.runtime.ctx.Err() != nil {
			return nil, errClosed
		}
		launched, err := k.launch()
		if err != nil {
			return nil, err
		}
		// A keeper found there may have been on its way out.
		if w, err = k.beginWatch(ctx, launched); err != nil && (launched || ctx.Err() != nil) {
			return nil, fmt.Errorf("the keeper did not answer: %w: %s", err, k.lastWords())
		} else if err != nil {
			time.Sleep(5 * time.Millisecond)
		}
	}
	k.mu.Lock()
	k.watch = w
	machines := slices.Collect(maps.Values(k.machines))
	k.mu.Unlock()
	if !k.runtime.spawn(func() { k.follow(w) }) {
		_ = w.conn.Close()
		return nil, errClosed
	}
	k.reconcile(w, machines)
	return w, nil
}

func (k *keeper) beginWatch(ctx context.Context, launched bool) (_ *watch, err error) {
	conn, err := fdconn.Dial(k.dir, keeperSocket)
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	w := &watch{conn: conn, listed: map[string]protocol.Status{}, lost: make(chan struct{})}
	err = conn.Send(protocol.Request{Op: protocol.Watch}, nil)
	for err == nil {
		var reply protocol.Reply
		if reply, err = receiveReport(conn); reply.Listed {
			if !launched {
				go reap(reply.Pid)
			}
			return w, nil
		}
		if w.listed[reply.Machine.ID].Exit == "" {
			w.listed[reply.Machine.ID] = reply.Machine
		}
	}
	_ = conn.Close()
	return nil, err
}

func receiveReport(conn protocol.Conn) (reply protocol.Reply, err error) {
	files, err := conn.Receive(&reply)
	files.Close()
	return reply, err
}

// reap waits for a keeper that this process started before it replaced its
// program. For any other it returns at once.
func reap(pid int) {
	for pid > 0 {
		if _, err := unix.Wait4(pid, nil, 0, nil); !errors.Is(err, unix.EINTR) {
			return
		}
	}
}

// reconcile brings machines up to date with a keeper's list.
func (k *keeper) reconcile(w *watch, machines []*machine) {
	var orphans []*machine
	for _, m := range machines {
		status, listed := w.listed[m.id]
		switch {
		case !m.started.Load():
		case !listed:
			m.end(protocol.Status{Exit: protocol.Crash})
		case status.Exit != "":
			m.end(status)
		case status.Orphan:
			orphans = append(orphans, m)
		}
	}
	k.runtime.spawn(func() {
		for _, m := range orphans {
			// The next call on the machine tries again.
			if err := m.rewire(k.runtime.ctx); err != nil && k.runtime.ctx.Err() == nil {
				k.runtime.log.Error("cannot re-wire a machine whose keeper died", "machine", m.id, "error", err)
			}
		}
	})
}

// follow hears a keeper's reports, and replaces the keeper if it dies.
func (k *keeper) follow(w *watch) {
	for {
		reply, err := receiveReport(w.conn)
		if err != nil {
			break
		}
		k.mu.Lock()
		m := k.machines[reply.Machine.ID]
		k.mu.Unlock()
		if m != nil {
			m.end(reply.Machine)
		}
	}
	_ = w.conn.Close()
	k.mu.Lock()
	unexpected := k.watch == w
	if unexpected {
		k.watch = nil
	}
	k.mu.Unlock()
	close(w.lost)
	if !unexpected {
		return
	}
	k.runtime.log.Warn("a keeper died", "build", k.build, "log", k.lastWords())
	for wait := 100 * time.Millisecond; k.hasMachines(); wait = min(2*wait, 10*time.Second) {
		_, err := k.connect()
		if err == nil || errors.Is(err, errClosed) {
			return
		}
		k.runtime.log.Error("cannot replace a keeper", "build", k.build, "error", err)
		select {
		case <-time.After(wait):
		case <-k.runtime.ctx.Done():
		}
	}
}

func (k *keeper) hasMachines() bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	return len(k.machines) > 0
}

// errKeeperDied is wrapped when a call may or may not have been carried out.
var errKeeperDied = errors.New("the keeper died")

// call makes one request. The error is not the keeper's: that is in the reply.
func (k *keeper) call(ctx context.Context, request protocol.Request, files protocol.Files) (protocol.Reply, protocol.Files, error) {
	var reply protocol.Reply
	if err := ctx.Err(); err != nil {
		return reply, nil, err
	}
	w, err := k.connect()
	if err != nil {
		return reply, nil, err
	}
	conn, err := fdconn.Dial(k.dir, keeperSocket)
	for errors.Is(err, unix.EAGAIN) && ctx.Err() == nil { // its queue is full
		time.Sleep(5 * time.Millisecond)
		conn, err = fdconn.Dial(k.dir, keeperSocket)
	}
	if err == nil {
		defer conn.Close()
		defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
		if err = conn.Send(request, files); err == nil {
			if files, err = conn.Receive(&reply); err == nil {
				return reply, files, nil
			}
		}
	}
	select {
	case <-ctx.Done():
		err = ctx.Err()
	case <-w.lost:
		err = errKeeperDied
	case <-time.After(2 * time.Second):
	}
	return protocol.Reply{}, nil, fmt.Errorf("asking the keeper to %s: %w", request.Op, err)
}

// adopt returns the machines that both the server and the keeper have a record
// of, and removes the rest.
func (k *keeper) adopt(ctx context.Context) ([]sandbox.Machine, error) {
	records, err := readRecords(k.dir)
	if err != nil {
		return nil, err
	}
	w, err := k.connect()
	if errors.Is(err, errNoBuild) {
		k.runtime.log.Warn("dropping machines whose runtime build is missing", "build", k.build, "machines", len(records))
		k.removeOnceGone()
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	for id := range w.listed {
		if _, known := records[id]; !known && hostside.ValidID.MatchString(id) {
			records[id] = record{}
		}
	}
	var whole, broken []*machine
	k.mu.Lock()
	for id, rec := range records {
		m := newMachine(k, id, rec)
		k.machines[id] = m
		if _, listed := w.listed[id]; listed && rec.Format != 0 {
			m.started.Store(true)
			whole = append(whole, m)
		} else {
			broken = append(broken, m)
		}
	}
	k.mu.Unlock()
	// Watch afresh, as a machine may have ended before it was known here.
	if err := k.rewatch(); err != nil {
		return nil, err
	}
	for _, m := range broken {
		if err := m.Destroy(ctx); err != nil {
			return nil, err
		}
	}
	k.releaseIfUnused()
	adopted := make([]sandbox.Machine, len(whole))
	for i, m := range whole {
		adopted[i] = m
	}
	return adopted, nil
}

// rewatch replaces the watch without ever leaving the keeper unwatched.
func (k *keeper) rewatch() error {
	k.mu.Lock()
	old := k.watch
	k.watch = nil
	k.mu.Unlock()
	if old != nil {
		defer old.conn.Close()
	}
	_, err := k.connect()
	return err
}

// releaseIfUnused lets an earlier build's keeper exit once it has no machine.
func (k *keeper) releaseIfUnused() {
	if k.build != k.runtime.build {
		k.release(true)
	}
}

func (k *keeper) close() { k.release(false) }

func (k *keeper) release(onlyIfUnused bool) {
	k.connecting.Lock()
	defer k.connecting.Unlock()
	k.mu.Lock()
	w, machines := k.watch, slices.Collect(maps.Values(k.machines))
	if onlyIfUnused && len(machines) > 0 {
		k.mu.Unlock()
		return
	}
	k.watch = nil
	k.mu.Unlock()
	_ = k.lifeline.Close()
	if w != nil {
		_ = w.conn.Close()
	}
	attached := k.runtime.opts.Attached
	if attached || !hasMachines(k.runtime.opts.Live, k.build) {
		k.removeOnceGone()
	}
	if attached {
		for _, m := range machines {
			m.end(protocol.Status{Exit: protocol.Killed})
		}
	}
}
