package keeper

import (
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

// allowedCalls take any arguments. An OCI runtime passes over a name that this
// processor, or its seccomp library, does not have.
var allowedCalls = strings.Fields(`
read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek sendfile splice tee copy_file_range
open openat openat2 creat close close_range dup dup2 dup3 pipe pipe2 fcntl flock ioctl
stat fstat lstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat getdents getdents64
getcwd chdir fchdir chroot mkdir mkdirat rmdir rename renameat renameat2 link linkat symlink symlinkat unlink unlinkat
mknod mknodat chmod fchmod fchmodat fchmodat2 chown fchown lchown fchownat umask utime utimes utimensat futimesat
truncate ftruncate fallocate fadvise64 readahead fsync fdatasync sync_file_range syncfs
getxattr lgetxattr fgetxattr setxattr lsetxattr fsetxattr listxattr llistxattr flistxattr removexattr lremovexattr fremovexattr
inotify_init inotify_init1 inotify_add_watch inotify_rm_watch
select pselect6 poll ppoll epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2
eventfd eventfd2 signalfd signalfd4 timerfd_create timerfd_settime timerfd_gettime
io_setup io_destroy io_submit io_cancel io_getevents io_pgetevents

brk mmap munmap mremap mprotect madvise msync mincore mlock mlock2 munlock mlockall munlockall
memfd_create membarrier pkey_alloc pkey_free pkey_mprotect map_shadow_stack mseal get_mempolicy

fork vfork execve execveat exit exit_group wait4 waitid prctl arch_prctl set_tid_address rseq restart_syscall
futex futex_waitv set_robust_list get_robust_list
getpid getppid gettid getpgid setpgid getpgrp getsid setsid pidfd_open pidfd_send_signal
getuid geteuid getgid getegid getresuid getresgid getgroups
setuid setgid setreuid setregid setresuid setresgid setfsuid setfsgid setgroups capget capset
getrlimit setrlimit prlimit64 getrusage times getpriority setpriority ioprio_get ioprio_set getcpu
sched_yield sched_getaffinity sched_getparam sched_setparam sched_getscheduler sched_setscheduler
sched_getattr sched_setattr sched_get_priority_max sched_get_priority_min sched_rr_get_interval
ptrace process_vm_readv process_vm_writev personality
seccomp landlock_create_ruleset landlock_add_rule landlock_restrict_self

kill tkill tgkill pause alarm sigaltstack
rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait rt_sigqueueinfo rt_tgsigqueueinfo
time gettimeofday clock_gettime clock_getres clock_nanosleep nanosleep getitimer setitimer
timer_create timer_delete timer_settime timer_gettime timer_getoverrun
uname sethostname sysinfo getrandom

bind listen accept accept4 connect shutdown getsockname getpeername getsockopt setsockopt
sendto recvfrom sendmsg recvmsg sendmmsg recvmmsg
shmget shmat shmdt shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl
mq_open mq_unlink mq_timedsend mq_timedreceive mq_notify mq_getsetattr
`)

// forbiddenCalls fail as not permitted, which says more than that they do not exist.
var forbiddenCalls = strings.Fields(`umount2 pivot_root setns add_key request_key keyctl bpf perf_event_open
userfaultfd syslog reboot swapon swapoff init_module finit_module delete_module settimeofday clock_settime`)

// filter is the guest's seccomp allowlist. Any other call fails with ENOSYS, on
// which libraries fall back to an older one, and a 32-bit program cannot run.
//
// It allows no new namespace and no mount but a recursive bind. So the guest's
// root reaches no file system driver, and cannot lift a mask or a read-only flag.
// keepCPUs stops the guest from leaving the CPUs that it was put on.
func filter(keepCPUs bool) *specs.LinuxSeccomp {
	const namespaces = unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET |
		unix.CLONE_NEWIPC | unix.CLONE_NEWUTS | unix.CLONE_NEWCGROUP
	is := func(index uint, value uint64) specs.LinuxSeccompArg {
		return specs.LinuxSeccompArg{Index: index, Op: specs.OpEqualTo, Value: value}
	}
	lacks := func(flags uint64) specs.LinuxSeccompArg {
		return specs.LinuxSeccompArg{Op: specs.OpMaskedEqual, Value: flags}
	}
	allow := func(name string, args ...specs.LinuxSeccompArg) specs.LinuxSyscall {
		return specs.LinuxSyscall{Names: []string{name}, Action: specs.ActAllow, Args: args}
	}
	answer := func(errno unix.Errno, names []string, args ...specs.LinuxSeccompArg) specs.LinuxSyscall {
		return specs.LinuxSyscall{Names: names, Action: specs.ActErrno, ErrnoRet: new(uint(errno)), Args: args}
	}
	rules := []specs.LinuxSyscall{
		{Names: allowedCalls, Action: specs.ActAllow},
		answer(unix.EPERM, forbiddenCalls),
		allow("clone", lacks(namespaces)),
		allow("unshare", lacks(namespaces|unix.CLONE_NEWTIME)),
		allow("mount", is(3, unix.MS_BIND|unix.MS_REC)),
		allow("socketpair", is(0, unix.AF_UNIX)),
		allow("socket", is(0, unix.AF_UNIX)),
		allow("socket", is(0, unix.AF_NETLINK), is(2, unix.NETLINK_ROUTE)),
		allow("socket", is(0, unix.AF_NETLINK), is(2, unix.NETLINK_SOCK_DIAG)),
		// sudo and PAM take this for a kernel without auditing.
		answer(unix.EPROTONOSUPPORT, []string{"socket"}, is(0, unix.AF_NETLINK), is(2, unix.NETLINK_AUDIT)),
		// It would flush every file system of the host.
		answer(0, []string{"sync"}),
	}
	// With protocol 0 the type chooses, and those above SOCK_RAW mean SCTP, DCCP and
	// packet sockets, whose modules the host would load. The kernel refuses a raw one.
	plainType := specs.LinuxSeccompArg{Index: 1, Op: specs.OpMaskedEqual, Value: 0xf &^ unix.SOCK_RAW}
	for _, family := range []uint64{unix.AF_INET, unix.AF_INET6} {
		for _, kind := range []uint64{0, unix.IPPROTO_TCP, unix.IPPROTO_UDP, unix.IPPROTO_ICMP, unix.IPPROTO_ICMPV6} {
			rules = append(rules, allow("socket", is(0, family), plainType, is(2, kind)))
		}
	}
	if keepCPUs {
		rules = append(rules, answer(unix.EINVAL, []string{"sched_setaffinity"}))
	} else {
		rules = append(rules, allow("sched_setaffinity"))
	}
	return &specs.LinuxSeccomp{DefaultAction: specs.ActErrno, DefaultErrnoRet: new(uint(unix.ENOSYS)), Syscalls: rules}
}
