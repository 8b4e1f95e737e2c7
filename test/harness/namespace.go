package harness

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// The ordinary account that tests get when they run as root.
const (
	userName = "hutchtest"
	userID   = 61000
)

// runOutside prepares what needs the network, runs the namespaces to their end
// and removes what they leave.
func runOutside() (int, error) {
	syscall.Umask(0o022)
	programs, err := prepare()
	if err != nil {
		return 0, err
	}
	run, err := newRunFolder()
	if err != nil {
		return 0, err
	}
	defer run.Close()
	defer os.RemoveAll(run.Name())
	world.Run = filepath.Base(run.Name())
	if err := copyPrograms(programs, filepath.Join(run.Name(), "bin")); err != nil {
		return 0, err
	}

	// Without its log, go test caches no result: it cannot see what they depend on.
	args := slices.DeleteFunc(slices.Clone(os.Args[1:]), func(arg string) bool { return strings.HasPrefix(arg, "-test.testlogfile") })
	cmd := self(roleInit, args...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS | unix.CLONE_NEWPID, Pdeathsig: syscall.SIGKILL}
	if uid, gid := os.Geteuid(), os.Getegid(); uid != 0 {
		cmd.SysProcAttr.Cloneflags |= unix.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{ContainerID: uid, HostID: uid, Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{ContainerID: gid, HostID: gid, Size: 1}}
		cmd.SysProcAttr.AmbientCaps = []uintptr{unix.CAP_SYS_ADMIN, unix.CAP_NET_ADMIN, unix.CAP_NET_BIND_SERVICE, unix.CAP_SYS_PTRACE}
	}
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT)
	runtime.LockOSThread() // Pdeathsig follows the thread
	if err := cmd.Start(); err != nil {
		return 0, fmt.Errorf("cannot make namespaces for the tests; run them as root, or see hutch doctor: %w", err)
	}
	go func() {
		<-signals
		_ = cmd.Process.Kill()
	}()
	// While this is open, no other namespace gets the number in the cgroups' names.
	if ns, err := os.Open(fmt.Sprintf("/proc/%d/ns/pid", cmd.Process.Pid)); err == nil {
		defer ns.Close()
		defer removeCgroups(ns)
	}
	if err := cmd.Wait(); cmd.ProcessState.ExitCode() < 0 {
		return 0, err
	}
	return cmd.ProcessState.ExitCode(), nil
}

// newRunFolder returns a locked folder, and removes those of runs that were killed.
func newRunFolder() (*os.File, error) {
	old, _ := filepath.Glob(filepath.Join(world.Cache, "run-*"))
	for _, dir := range old {
		if info, err := os.Stat(dir); err != nil || time.Since(info.ModTime()) < time.Minute {
			continue // it may be about to be locked
		}
		if held, err := lockFolder(dir); err == nil {
			_ = os.RemoveAll(dir)
			_ = held.Close()
		}
	}
	dir, err := os.MkdirTemp(world.Cache, "run-")
	if err != nil {
		return nil, err
	}
	if err := errors.Join(os.Chmod(dir, 0o755), os.Chmod(world.Cache, 0o755)); err != nil {
		return nil, err
	}
	return lockFolder(dir)
}

func lockFolder(dir string) (*os.File, error) {
	file, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// self is this program in another role.
func self(role string, args ...string) *exec.Cmd {
	text, _ := json.Marshal(world)
	cmd := exec.Command("/proc/self/exe", args...)
	cmd.Args[0] = os.Args[0]
	cmd.Env = append(os.Environ(), roleVar+"="+role, worldVar+"="+string(text))
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	return cmd
}

// runInit is PID 1. When it returns, the kernel ends every other process.
func runInit() (int, error) {
	if err := furnish(); err != nil {
		return 0, fmt.Errorf("setting up the namespaces: %w", err)
	}
	cmd := self(roleTests, os.Args[1:]...)
	cmd.Env = slices.DeleteFunc(cmd.Env, func(entry string) bool {
		name, _, _ := strings.Cut(strings.ToUpper(entry), "=")
		return strings.HasPrefix(name, "E2B_") || strings.HasPrefix(name, "HUTCH_") && !strings.HasPrefix(name, "HUTCH_TEST_") || strings.HasSuffix(name, "_PROXY")
	})
	cmd.Env = append(cmd.Env, "TMPDIR="+runPath("tmp"), "HUTCH_DATA="+runPath("unset"), "PATH="+os.Getenv("PATH")+":/usr/sbin:/sbin")
	// A server that finds no base template must not look for a real mirror.
	cmd.Env = append(cmd.Env, "HUTCH_DEBIAN_MIRROR=http://127.0.0.1:1/debian")
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	for {
		pid, code, err := reap()
		if err != nil || pid == cmd.Process.Pid {
			return code, err
		}
	}
}

// reap waits for any child, and gives its status as a shell would.
func reap() (pid, code int, err error) {
	var status unix.WaitStatus
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		pid, err = unix.Wait4(-1, &status, 0, nil)
	}
	if status.Signaled() {
		return pid, 128 + int(status.Signal()), err
	}
	return pid, status.ExitStatus(), err
}

func furnish() error {
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return err
	}
	err := errors.Join(
		unix.Mount("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""),
		unix.Mount(world.Cache, cacheMount, "", unix.MS_BIND, ""),
		os.Mkdir(runPath("tmp"), 0o777),
		os.Chmod(runPath("tmp"), os.ModeSticky|0o777),
		loopbackUp(),
		cover("/etc/resolv.conf", "nameserver 127.0.0.1\n", false),
		cover("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n", false),
	)
	if err != nil || os.Geteuid() != 0 {
		return err
	}
	ids := userName + ":1000000:65536\n"
	return errors.Join(
		cover("/etc/passwd", fmt.Sprintf("%s:x:%d:%[2]d::/nonexistent:/bin/sh\n", userName, userID), true),
		cover("/etc/group", fmt.Sprintf("%s:x:%d:\n", userName, userID), true),
		cover("/etc/subuid", ids, true),
		cover("/etc/subgid", ids, true),
		openDevices(),
	)
}

// cover replaces or extends a host file, for this mount namespace alone.
func cover(file, text string, extend bool) error {
	old, err := os.ReadFile(file)
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	if extend {
		text = string(old) + text
	}
	own := runPath(filepath.Base(file))
	return errors.Join(err, os.WriteFile(own, []byte(text), 0o644), unix.Mount(own, file, "", unix.MS_BIND, ""))
}

func loopbackUp() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP)
	return unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, request)
}
