package gvisor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/runtime/gvisor/protocol"
	"github.com/hutchbox/hutch/internal/runtime/hostside"
	"github.com/hutchbox/hutch/internal/sandbox"
)

// machine is the server's handle on a machine that a keeper holds.
type machine struct {
	keeper *keeper
	id     string
	// started is false until the keeper is known to have the machine.
	started   atomic.Bool
	destroyed atomic.Bool

	ending sync.Once
	done   chan struct{}
	exit   sandbox.EndReason // set before done is closed

	// changing is held while record is read or changed, and while re-wiring.
	changing sync.Mutex
	record   record
}

func newMachine(k *keeper, id string, r record) *machine {
	return &machine{keeper: k, id: id, record: r, done: make(chan struct{})}
}

func (m *machine) ID() string { return m.id }

func (m *machine) Build() string { return m.keeper.build }

func (m *machine) Done() <-chan struct{} { return m.done }

func (m *machine) Exit() sandbox.EndReason {
	select {
	case <-m.done:
		return m.exit
	default:
		return ""
	}
}

// end takes note of a status, if it says that the machine has ended.
func (m *machine) end(status protocol.Status) {
	if status.Exit == "" {
		return
	}
	m.ending.Do(func() {
		if m.exit = sandbox.EndReason(status.Exit); m.exit != sandbox.EndKilled {
			m.keeper.runtime.log.Warn("a machine ended by itself", "machine", m.id, "reason", m.exit, "log", status.Log)
		}
		close(m.done)
	})
}

// ask makes one call, and turns the keeper's refusal into an error.
func (m *machine) ask(ctx context.Context, request protocol.Request, files protocol.Files) (protocol.Reply, protocol.Files, error) {
	request.ID = m.id
	reply, lent, err := m.keeper.call(ctx, request, files)
	if err != nil {
		return reply, nil, err
	}
	m.end(reply.Machine)
	switch {
	case reply.Error == "":
		return reply, lent, nil
	case reply.Code == protocol.MemoryRefused:
		m.keeper.runtime.log.Warn("a kernel refused saved memory", "machine", m.id, "error", reply.Error)
		err = fmt.Errorf("%w: %s", sandbox.ErrMemoryUnusable, whyRefused(reply.Error))
	case reply.Code == protocol.Unsavable:
		err = fault.New(fault.Conflict, "%.500s", reply.Error)
	case reply.Code == protocol.NoSpace:
		m.keeper.runtime.log.Warn("the disk is full", "machine", m.id, "error", reply.Error)
		err = hostside.ErrNoSpace
	default:
		err = fmt.Errorf("machine %s: %s: %s", m.id, request.Op, reply.Error)
	}
	if reply.Code == protocol.Gone && reply.Machine.ID == "" && !m.destroyed.Load() {
		m.end(protocol.Status{Exit: protocol.Crash})
	}
	lent.Close()
	return reply, nil, err
}

// persist repeats attempt through the death of keepers, re-wiring as needed.
func (m *machine) persist(ctx context.Context, attempt func() (protocol.Reply, error)) (reply protocol.Reply, err error) {
	if m.destroyed.Load() {
		return reply, fmt.Errorf("machine %s has been destroyed", m.id)
	}
	for range 5 {
		reply, err = attempt()
		if reply.Code == protocol.NeedsRewire {
			if err := m.rewire(ctx); err != nil && !errors.Is(err, errKeeperDied) {
				return reply, err
			}
		} else if !errors.Is(err, errKeeperDied) {
			break
		}
	}
	return reply, err
}

// do makes a call that carries no files.
func (m *machine) do(ctx context.Context, op protocol.Op) (reply protocol.Reply, lent protocol.Files, err error) {
	reply, err = m.persist(ctx, func() (reply protocol.Reply, err error) {
		reply, lent, err = m.ask(ctx, protocol.Request{Op: op}, nil)
		return reply, err
	})
	return reply, lent, err
}

func (m *machine) Wire(ctx context.Context) (*os.File, error) {
	_, lent, err := m.do(ctx, protocol.Wire)
	if err != nil {
		return nil, err
	}
	defer lent.Close()
	wire := lent[protocol.HostWire]
	if wire == nil {
		return nil, errors.New("the keeper lent no wire")
	}
	// Go polls a file that is non-blocking when it is wrapped. The keeper wrapped
	// its own while it still blocked, and so is not woken by packets.
	fd, err := unix.FcntlInt(wire.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("dup", err)
	}
	_ = unix.SetNonblock(fd, true)
	return os.NewFile(uintptr(fd), "wire"), nil
}

func (m *machine) Freeze(ctx context.Context) error {
	_, lent, err := m.do(ctx, protocol.Freeze)
	lent.Close()
	return err
}

func (m *machine) Thaw(ctx context.Context) error {
	_, lent, err := m.do(ctx, protocol.Thaw)
	lent.Close()
	return err
}

func (m *machine) Usage(ctx context.Context) (sandbox.Usage, error) {
	reply, lent, err := m.do(ctx, protocol.Usage)
	lent.Close()
	u := reply.Usage
	return sandbox.Usage{CPU: time.Duration(u.CPU), Memory: u.Memory, Cache: u.Cache, Disk: u.Disk}, err
}

func (m *machine) Share(ctx context.Context, shares []sandbox.Share) error {
	_, err := m.persist(ctx, func() (protocol.Reply, error) {
		m.changing.Lock()
		defer m.changing.Unlock()
		next := m.record
		next.Shares = recordShares(shares)
		request, files := protocol.Request{Op: protocol.Share}, protocol.Files{}
		defer files.Close()
		if err := m.keeper.runtime.openShares(next.Shares, &request, files); err != nil {
			return protocol.Reply{}, err
		}
		reply, lent, err := m.ask(ctx, request, files)
		lent.Close()
		if err != nil {
			return reply, err
		}
		m.record = next
		return reply, hostside.NoSpace(next.write(m.keeper.dir, m.id))
	})
	return err
}

func (m *machine) Destroy(ctx context.Context) error {
	if m.destroyed.Load() {
		return nil
	}
	k := m.keeper
	_, lent, err := m.do(ctx, protocol.Destroy)
	lent.Close()
	if err != nil && !m.destroyed.Load() {
		return err
	}
	return k.forget(m)
}

// forget removes the server's trace of a machine that the keeper does not have.
func (k *keeper) forget(m *machine) error {
	m.changing.Lock()
	err := os.Remove(filepath.Join(k.dir, m.id+recordSuffix))
	m.changing.Unlock()
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	m.destroyed.Store(true)
	m.end(protocol.Status{Exit: protocol.Killed})
	k.mu.Lock()
	delete(k.machines, m.id)
	k.mu.Unlock()
	k.releaseIfUnused()
	return nil
}
