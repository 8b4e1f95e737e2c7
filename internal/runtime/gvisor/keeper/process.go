package keeper

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"

	"golang.org/x/sys/unix"
)

// identity tells a process from any other that has had its number since boot.
type identity struct {
	Pid   int    `json:"pid"`
	Start string `json:"start"`
}

func identify(pid int) (identity, error) {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if err != nil {
		return identity{}, err
	}
	// The start time is the twentieth field after the name, which may hold anything.
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
	if len(fields) < 20 {
		return identity{}, fmt.Errorf("cannot read the start time of process %d", pid)
	}
	return identity{Pid: pid, Start: fields[19]}, nil
}

// process is a child of this keeper, or of an earlier one.
type process struct {
	identity
	pidfd *os.File
	// exited is closed once the process is gone, and status then says how it went.
	exited chan struct{}
	status string
}

// follow watches a child that has just been started.
func follow(cmd *exec.Cmd) (*process, error) {
	id, err := identify(cmd.Process.Pid)
	var p *process
	if err == nil {
		p, err = find(id, cmd)
	}
	if err != nil {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	}
	return p, err
}

// find watches the process with this identity, and reaps it through cmd if
// that is given. Waiting takes no thread.
func find(id identity, cmd *exec.Cmd) (*process, error) {
	fd, err := unix.PidfdOpen(id.Pid, 0)
	if err != nil {
		return nil, os.NewSyscallError("pidfd_open", err)
	}
	// The descriptor pins a process, so one look settles whether it is ours.
	if now, err := identify(id.Pid); err != nil || now != id {
		_ = unix.Close(fd)
		return nil, os.ErrProcessDone
	}
	_ = unix.SetNonblock(fd, true)
	p := &process{identity: id, pidfd: os.NewFile(uintptr(fd), "pidfd"), exited: make(chan struct{})}
	raw, err := p.pidfd.SyscallConn()
	if err != nil {
		return nil, errors.Join(err, p.pidfd.Close())
	}
	go func() {
		defer close(p.exited)
		defer p.pidfd.Close()
		_ = raw.Read(func(fd uintptr) bool {
			for {
				n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
				if !errors.Is(err, unix.EINTR) {
					return n > 0
				}
			}
		})
		if cmd != nil {
			_ = cmd.Wait()
			p.status = cmd.ProcessState.String()
		}
	}()
	return p, nil
}

// kill ends the process and, as it is the first of its PID namespace, all that
// it started. A nil process is already gone.
func (p *process) kill() {
	if p == nil {
		return
	}
	if raw, err := p.pidfd.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _ = unix.PidfdSendSignal(int(fd), unix.SIGKILL, nil, 0) })
	}
}

func (p *process) wait() {
	if p != nil {
		<-p.exited
	}
}

// The size of a log, and how much of it is reported when a machine ends.
const (
	logBytes      = 64 << 10
	reportedBytes = 4 << 10
)

// newLog returns a file in memory that cannot grow. It needs no reader, so it
// neither blocks nor breaks its writer while there is no keeper.
func newLog() (*os.File, error) {
	fd, err := unix.MemfdCreate("log", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	log := os.NewFile(uintptr(fd), "log")
	if err = log.Truncate(logBytes); err == nil {
		_, err = unix.FcntlInt(log.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_GROW|unix.F_SEAL_SHRINK|unix.F_SEAL_SEAL)
	}
	if err != nil {
		return nil, errors.Join(err, log.Close())
	}
	return log, nil
}

// readLog returns the start of a log, where a crash names its cause.
func readLog(log *os.File) string {
	if log == nil {
		return ""
	}
	text, _ := io.ReadAll(io.NewSectionReader(log, 0, logBytes))
	text = bytes.Trim(text, "\x00\n")
	return string(text[:min(len(text), reportedBytes)])
}
