package container

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/cgroup"
	"github.com/hutchbox/hutch/internal/runtime/container/protocol"
	"github.com/hutchbox/hutch/internal/runtime/fdconn"
	"github.com/hutchbox/hutch/internal/runtime/hostside"
	"github.com/hutchbox/hutch/internal/share"
)

// The entries of a keeper's folder, which it locks for as long as it lives.
const (
	keeperSocket = "keeper.sock"
	keeperLog    = "keeper.log"
	keeperPid    = "keeper.pid"
)

// launch starts a keeper in the folder that lock holds, and returns a watch on it.
func (k *keeper) launch(lock *os.File) (_ fdconn.Conn, err error) {
	r, users := k.runtime, k.runtime.host.users
	config := protocol.Config{
		Attached: r.opts.Attached, OCIRuntime: r.host.ociRuntime, Build: r.build, Images: r.listImages(),
		IDs: protocol.IDs{Single: users.lacking != nil},
	}
	files := fdconn.Files{}
	defer files.Close()
	if config.Store, err = r.openStore(files); err != nil {
		return fdconn.Conn{}, err
	}
	conn, theirs, err := fdconn.Pair()
	if err != nil {
		return conn, err
	}
	defer func() {
		if err != nil {
			_ = conn.Close() // on which the keeper exits
		}
	}()
	pid, err := k.spawn(theirs, lock)
	if err = errors.Join(err, theirs.Close()); err != nil {
		return conn, err
	}
	if users.needsHelpers() {
		if err := users.mapWithHelpers(pid); err != nil {
			return conn, err
		}
	}
	config.Cgroup = cgroup.Delegate(context.Background(), pid, users.UID, users.GID)
	if !r.opts.Attached {
		config.Cgroup = config.Cgroup.WithFreezer(pid, users.UID, users.GID)
	}
	k.cgroups = config.Cgroup
	r.lost.Store(new(r.cgroupGaps(config.Cgroup.Unenforced, config.Cgroup.CanFreeze())))
	sent := maps.Clone(files)
	sent[protocol.GuestProgram] = r.guest
	return conn, conn.Send(config, sent)
}

// spawn runs hutch as a keeper, in new namespaces, and returns its pid.
func (k *keeper) spawn(first, lock *os.File) (int, error) {
	listener, err := fdconn.Listen(lock, keeperSocket)
	if err != nil {
		return 0, err
	}
	defer listener.Close()
	// A keeper writes here only as it fails.
	log, err := os.OpenFile(filepath.Join(k.dir, keeperLog), os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return 0, err
	}
	defer log.Close()
	// Its account may have no way to the program's folder.
	program, err := os.Open(k.runtime.opts.Keeper)
	if err != nil {
		return 0, err
	}
	defer program.Close()
	cmd := &exec.Cmd{
		Path: fmt.Sprintf("/proc/self/fd/%d", protocol.ProgramFD), Args: []string{protocol.Program, "keeper"}, Env: []string{}, Dir: "/",
		Stderr: log, ExtraFiles: []*os.File{first, listener, lock, program}, SysProcAttr: k.runtime.host.users.namespaces(),
	}
	if err := cmd.Start(); err != nil {
		problem, fix := hostside.ExplainProbe(err, "hutch", hostside.Sysctl)
		return 0, fmt.Errorf("%s; %s", problem, fix)
	}
	k.reaped = make(chan struct{})
	go func(reaped chan struct{}) {
		_ = cmd.Wait()
		close(reaped)
	}(k.reaped)
	return cmd.Process.Pid, os.WriteFile(filepath.Join(k.dir, keeperPid), strconv.AppendInt(nil, int64(cmd.Process.Pid), 10), 0o600)
}

func (u users) namespaces() *syscall.SysProcAttr {
	attr := &syscall.SysProcAttr{Setsid: true, Cloneflags: unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET}
	if u.needsHelpers() {
		// It is not yet root there when it starts, and would lose its capabilities.
		for capability := range unix.CAP_CHECKPOINT_RESTORE + 1 {
			attr.AmbientCaps = append(attr.AmbientCaps, uintptr(capability))
		}
		return attr
	}
	attr.UidMappings, attr.GidMappings = u.uids, u.gids
	if u.Borrowed {
		attr.GidMappingsEnableSetgroups = true // to shed root's groups
		attr.Credential = &syscall.Credential{}
	}
	return attr
}

// openStore makes the store and returns its path. A root server adds to files
// what its keeper could not reach.
func (r *Runtime) openStore(files fdconn.Files) (string, error) {
	if err := os.MkdirAll(r.store(), 0o700); err != nil {
		return "", err
	}
	store, err := filepath.EvalSymlinks(r.store())
	account := r.host.users.Account
	if err != nil || !account.Borrowed {
		return store, err
	}
	if err := os.Chown(store, account.UID, account.GID); err != nil {
		return "", err
	}
	mount, err := unix.OpenTree(unix.AT_FDCWD, store, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return "", fmt.Errorf("run as root, the container tier needs CAP_SYS_ADMIN (%w); grant it, or run hutch as an ordinary user", err)
	}
	files[protocol.StoreMount] = os.NewFile(uintptr(mount), store)
	// Otherwise what the keeper mounts beneath it would appear on the host.
	if err := unix.MountSetattr(mount, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Propagation: unix.MS_PRIVATE}); err != nil {
		return "", os.NewSyscallError("mount_setattr", err)
	}
	devices, err := share.NewMount("tmpfs", unix.MOUNT_ATTR_NOSUID, "mode=0755")
	if err != nil {
		return "", err
	}
	files[protocol.DevicesMount] = devices
	dir := int(devices.Fd())
	err = errors.Join(unix.Mkdirat(dir, "net", 0o700), unix.Fchownat(dir, "net", account.UID, account.GID, 0))
	for _, d := range []device{tunDevice, fuseDevice} {
		err = errors.Join(err,
			unix.Mknodat(dir, d.name, unix.S_IFCHR|0o600, int(unix.Mkdev(miscMajor, d.minor))),
			unix.Fchownat(dir, d.name, account.UID, account.GID, 0))
	}
	return store, os.NewSyscallError("mknod", err)
}

// lastWords is the start of what a keeper wrote as it failed.
func (k *keeper) lastWords() string {
	text, _ := os.ReadFile(filepath.Join(k.dir, keeperLog))
	return fmt.Sprintf("%.4000s", bytes.TrimSpace(text))
}

// reapInherited waits for a keeper that this process started before it replaced
// its program. For any other it returns at once.
func (k *keeper) reapInherited() {
	text, _ := os.ReadFile(filepath.Join(k.dir, keeperPid))
	if pid, err := strconv.Atoi(string(text)); err == nil && pid > 0 {
		if process, err := os.FindProcess(pid); err == nil {
			go process.Wait() //nolint:errcheck // it is not this process's child
		}
	}
}
