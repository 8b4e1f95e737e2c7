package keeper

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/cgroup"
	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/runtime/fdconn"
	"github.com/hutchbox/hutch/internal/runtime/gvisor/fileserver"
	"github.com/hutchbox/hutch/internal/runtime/gvisor/jail"
	"github.com/hutchbox/hutch/internal/runtime/gvisor/kernel"
	"github.com/hutchbox/hutch/internal/runtime/gvisor/protocol"
	"github.com/hutchbox/hutch/internal/share"
)

// run is the processes and descriptors behind a machine. A machine has a
// second run only if it is re-wired. An orphan's has only the processes and
// their cgroup.
type run struct {
	kernel, fileServer *process
	shares             fileserver.Client
	group              *cgroup.Group
	stopGuard          func()

	wire, layer        *os.File
	kernelLog, console *os.File
	fileServerLog      *os.File
}

func (r *run) orphan() bool { return r.wire == nil }

func (m *machine) findOrphan(found record) *run {
	r := &run{}
	r.kernel, _ = find(found.Kernel, nil)
	r.fileServer, _ = find(found.FileServer, nil)
	r.group, _ = cgroup.Load(m.id)
	context.AfterFunc(m.ctx, r.kernel.kill)
	if r.kernel != nil && r.group != nil {
		m.guard(r)
	}
	return r
}

// guard starts to watch the run's memory.
func (m *machine) guard(r *run) {
	r.group.Track(r.kernel.Pid)
	r.stopGuard = sync.OnceFunc(r.group.Guard(cgroup.Guest{
		Kill: r.kernel.kill,
		Warn: func() error {
			if !m.turn.TryLock() {
				return errors.New("the machine is busy")
			}
			frozen := m.record.Frozen
			m.turn.Unlock()
			if frozen {
				return errors.New("the machine is frozen")
			}
			return m.kernel.Signal(guestapi.MemorySignal)
		},
	}))
}

// launch starts a run from the call's descriptors, and makes it the machine's.
// The caller holds turn.
func (m *machine) launch(c *call) (err error) {
	r := &run{wire: c.files.Take(protocol.HostWire), layer: c.files.Take(protocol.Layer)}
	// boot is what only the kernel keeps. Its copies here must be closed before
	// any wait on the kernel, so that the kernel's death ends the wait.
	boot := protocol.Files{}
	defer func() {
		boot.Close()
		if err != nil {
			if reason, log := r.stop(); reason == protocol.OutOfMemory {
				err = fmt.Errorf("the machine ran out of memory as it started (%s)", err.Error())
			} else {
				err = fmt.Errorf("%w (%s)", err, log)
			}
		}
	}()
	if r.wire == nil || r.layer == nil || c.files[protocol.GuestWire] == nil {
		return errors.New("a machine needs a wire and a writable layer")
	}
	for _, log := range []**os.File{&r.kernelLog, &r.console} {
		if *log, err = newLog(); err != nil {
			return err
		}
	}
	spec := m.record.Spec
	limits := cgroup.Limits{CPUs: spec.Limits.CPUs, Memory: spec.Limits.Memory, Processes: spec.Limits.Processes}
	if r.group, err = m.keeper.config.Cgroup.Create(m.id, m.id, limits); err != nil {
		return err
	}
	var toKernel protocol.Conn
	if r.kernel, toKernel, err = m.spawn(r.group, "kernel", r.kernelLog, spec.Limits.CPUs); err != nil {
		return err
	}
	defer toKernel.Close()
	var fileServer identity
	if !spec.Unshared {
		if err := m.spawnFileServer(r); err != nil {
			return err
		}
		fileServer = r.fileServer.identity
	}
	// Until they get their first message, both exit if the keeper dies.
	err = m.update(func() { m.record.Kernel, m.record.FileServer = r.kernel.identity, fileServer })
	if err != nil {
		return err
	}
	if boot[kernel.Control], err = m.kernel.Listen(); err != nil {
		delete(boot, kernel.Control)
		return err
	}
	awaitFileServer := func() error { return nil }
	if r.fileServer != nil {
		served, err := r.shares.Start(spec.Host, m.keeper.fileServerFilter.get())
		maps.Copy(boot, served)
		if err != nil {
			return err
		}
		awaitFileServer = sync.OnceValue(func() error { return m.keeper.fileServerFilter.learn(r.shares.Conn) })
	}
	memory := kernel.Pick(c.files, protocol.MemoryFiles)
	withLayer := kernel.Pick(c.files, protocol.LayerFiles) != nil
	for _, name := range append([]string{protocol.RootImage, protocol.GuestImage}, protocol.LayerFiles...) {
		if file := c.files.Take(name); file != nil {
			boot[name] = file
		}
	}
	message := protocol.Files{protocol.Layer: r.layer, kernel.Console: r.console}
	maps.Copy(message, boot)
	setup := kernel.Setup{Spec: spec, Filter: m.keeper.kernelFilter.get(), Memory: memory != nil}
	if setup.Memory {
		setup.Fingerprint = kernel.Fingerprint()
	}
	if err := toKernel.Send(setup, message); err != nil {
		return err
	}
	boot.Close()
	if err := m.keeper.kernelFilter.learn(toKernel); err != nil {
		return err
	}
	// The kernel goes ahead while the file server gets ready, unless it has shares to wait for.
	if c.Shares != nil {
		if err := awaitFileServer(); err != nil {
			return err
		}
		if err := r.share(c); err != nil {
			return err
		}
	}
	if err := m.kernel.Start(c.files[protocol.GuestWire], memory, withLayer); err != nil {
		return err
	}
	if err := awaitFileServer(); err != nil {
		return err
	}
	if m.record.Frozen {
		if err := m.kernel.Pause(); err != nil {
			return err
		}
	}
	if err := m.update(func() { m.run, m.record.Started = r, true }); err != nil {
		return err
	}
	m.guard(r)
	go m.supervise(r)
	return nil
}

func (m *machine) spawnFileServer(r *run) (err error) {
	if r.fileServerLog, err = newLog(); err != nil {
		return err
	}
	r.fileServer, r.shares.Conn, err = m.spawn(r.group, "files", r.fileServerLog, min(m.record.Spec.Limits.CPUs, 4))
	return err
}

// spawn starts one of the machine's processes.
func (m *machine) spawn(group *cgroup.Group, role string, log *os.File, cpus int) (*process, protocol.Conn, error) {
	conn, theirs, err := fdconn.Pair()
	if err != nil {
		return nil, conn, err
	}
	defer theirs.Close()
	cmd := jail.Command(role, m.id, theirs, log)
	cmd.Env = append(cmd.Env, "GOMAXPROCS="+strconv.Itoa(cpus))
	if m.keeper.config.Attached {
		// This follows the calling thread, and no thread of the keeper ends early.
		cmd.SysProcAttr.Pdeathsig = syscall.SIGKILL
	}
	var p *process
	if err = group.Start(cmd); err == nil {
		p, err = follow(cmd)
	} else if errors.Is(err, unix.ENOSPC) {
		err = errors.New("the host allows no more namespaces; raise the user.max_*_namespaces settings")
	}
	if err != nil {
		_ = conn.Close()
		return nil, conn, fmt.Errorf("starting the machine's %s process: %w", role, err)
	}
	context.AfterFunc(m.ctx, p.kill)
	return p, conn, nil
}

// stop ends the processes, frees the rest, and says how the kernel had ended.
// It may be called again.
func (r *run) stop() (reason protocol.Exit, log string) {
	if r.stopGuard != nil {
		r.stopGuard()
	}
	r.kernel.kill()
	r.fileServer.kill()
	r.kernel.wait()
	r.fileServer.wait()
	var words []string
	reason = protocol.Crash
	if r.group != nil {
		if r.group.OutOfMemory() {
			reason = protocol.OutOfMemory
		}
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		// What cannot be removed now goes with the keeper's whole tree.
		if err := r.group.Remove(ctx); err != nil {
			words = append(words, err.Error())
		}
	}
	if r.kernel != nil {
		words = append(words, r.kernel.status)
	}
	for _, file := range []*os.File{r.kernelLog, r.fileServerLog, r.console} {
		if text := readLog(file); text != "" {
			words = append(words, text)
		}
	}
	if r.shares.UnixConn != nil {
		_ = r.shares.Close()
	}
	for _, file := range []*os.File{r.wire, r.layer, r.kernelLog, r.fileServerLog, r.console} {
		_ = file.Close()
	}
	return reason, strings.Join(words, "\n")
}

func (r *run) lendWire() (*os.File, error) {
	fd, err := unix.FcntlInt(r.wire.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("dup", err)
	}
	return os.NewFile(uintptr(fd), "wire"), nil
}

func (r *run) share(c *call) error {
	if r.fileServer == nil {
		return errors.New("the machine was started without a file server")
	}
	dirs, err := share.Complete(c.Shares, c.files.Shares())
	if err != nil {
		return err
	}
	defer func() {
		for _, dir := range dirs {
			_ = dir.Close()
		}
	}()
	return r.shares.Share(c.Shares, dirs)
}

// sample leaves out what an orphan's keeper cannot see, rather than re-wire it.
func (r *run) sample(into *protocol.Sample) error {
	if info, err := r.layer.Stat(); err == nil {
		into.Disk = info.Sys().(*syscall.Stat_t).Blocks * 512
	}
	if r.group == nil {
		return nil
	}
	usage, err := r.group.Usage()
	into.CPU, into.Memory, into.Cache = int64(usage.CPU), usage.Memory, usage.Cache
	return err
}
