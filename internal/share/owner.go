package share

import (
	"fmt"
	"os"
	"runtime"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/fault"
)

// detachAsOwner returns a mount of dir through which uid and gid act as the
// directory's owner. They never act as root: a directory of root's is shown as
// any user would find it.
func detachAsOwner(dir int, e Entry, uid, gid int) (int, error) {
	var st unix.Stat_t
	if err := unix.Fstat(dir, &st); err != nil {
		return -1, err
	}
	if st.Uid == 0 && !e.ReadOnly {
		return -1, fault.New(fault.Invalid, "%s belongs to root, and sandboxes never write as root; give it to another user with chown, or mount it read-only", e.Source)
	}
	if st.Uid == 0 || int(st.Uid) == uid {
		return detachDir(dir, e.ReadOnly, unix.MountAttr{})
	}
	mapping, err := newMapping(
		syscall.SysProcIDMap{ContainerID: int(st.Uid), HostID: uid, Size: 1},
		syscall.SysProcIDMap{ContainerID: int(st.Gid), HostID: gid, Size: 1})
	mount := -1
	if err == nil {
		defer mapping.Close()
		mount, err = detachDir(dir, e.ReadOnly, unix.MountAttr{Attr_set: unix.MOUNT_ATTR_IDMAP, Userns_fd: uint64(mapping.Fd())})
	}
	switch {
	case err == nil:
		return mount, nil
	case e.ReadOnly:
		return detachDir(dir, true, unix.MountAttr{})
	}
	return -1, fault.New(fault.Invalid, "a root server writes to %s as its owner through an idmapped mount, which failed (%v); "+
		"that takes CAP_SYS_ADMIN and a file system such as ext4, XFS or Btrfs. Mount it read-only, or run hutch as its owner", e.Source, err)
}

// mappingKept is long enough for one sandbox's shares.
const mappingKept = 200 * time.Millisecond

// lastMapping saves a process for each share and layer, since most have one owner.
var lastMapping struct {
	sync.Mutex
	uid, gid  syscall.SysProcIDMap
	namespace *os.File
}

// newMapping returns a new descriptor of a user namespace with one uid and one gid.
func newMapping(uid, gid syscall.SysProcIDMap) (*os.File, error) {
	last := &lastMapping
	last.Lock()
	defer last.Unlock()
	if last.namespace == nil || last.uid != uid || last.gid != gid {
		namespace, err := NewMapping([]syscall.SysProcIDMap{uid}, []syscall.SysProcIDMap{gid})
		if err != nil {
			return nil, err
		}
		_ = last.namespace.Close()
		last.uid, last.gid, last.namespace = uid, gid, namespace
		time.AfterFunc(mappingKept, func() {
			last.Lock()
			defer last.Unlock()
			if last.namespace == namespace {
				_, last.namespace = namespace.Close(), nil
			}
		})
	}
	fd, err := unix.FcntlInt(last.namespace.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), last.namespace.Name()), nil
}

// NewMapping returns a user namespace for an idmapped mount. Only a process
// can make one; this one is traced, so it stops before its first instruction.
func NewMapping(uids, gids []syscall.SysProcIDMap) (*os.File, error) {
	runtime.LockOSThread() // a tracer is a thread
	defer runtime.UnlockOSThread()
	holder, err := os.StartProcess("/proc/self/exe", []string{"hutch-idmap"}, &os.ProcAttr{Sys: &syscall.SysProcAttr{
		Cloneflags:  unix.CLONE_NEWUSER,
		UidMappings: uids,
		GidMappings: gids,
		Ptrace:      true,
		Pdeathsig:   unix.SIGKILL,
	}})
	if err != nil {
		return nil, err
	}
	defer func() {
		_ = holder.Kill()
		_, _ = holder.Wait()
	}()
	return os.Open(fmt.Sprintf("/proc/%d/ns/user", holder.Pid))
}
