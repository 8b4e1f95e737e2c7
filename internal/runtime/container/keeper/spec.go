package keeper

import (
	"fmt"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/hostroot"
	"github.com/hutchbox/hutch/internal/runtime/container/protocol"
	"github.com/hutchbox/hutch/internal/sandbox"
	"github.com/hutchbox/hutch/internal/skeleton"
)

// rootCapabilities count only within the guest's own user namespace.
// CAP_SYS_ADMIN is for binding shares, which is all that the filter leaves of it.
var rootCapabilities = []string{
	"CAP_AUDIT_WRITE", "CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_FSETID", "CAP_IPC_OWNER", "CAP_KILL",
	"CAP_NET_BIND_SERVICE", "CAP_NET_RAW", "CAP_SETFCAP", "CAP_SETGID", "CAP_SETPCAP", "CAP_SETUID",
	"CAP_SYS_ADMIN", "CAP_SYS_CHROOT", "CAP_SYS_PTRACE", "CAP_SYS_RESOURCE",
}

// maskedPaths tell of the host. Most are also closed to every user that a guest has.
var maskedPaths = []string{
	"/proc/acpi", "/proc/asound", "/proc/bus", "/proc/cmdline", "/proc/config.gz", "/proc/diskstats", "/proc/driver", "/proc/fs",
	"/proc/interrupts", "/proc/irq", "/proc/kallsyms", "/proc/kcore", "/proc/key-users", "/proc/keys", "/proc/latency_stats",
	"/proc/modules", "/proc/partitions", "/proc/sched_debug", "/proc/scsi", "/proc/sysrq-trigger", "/proc/timer_list",
}

func (k *keeper) ociSpec(m *machine, root sandbox.Root) *specs.Spec {
	const user = skeleton.UID
	process := &specs.Process{
		Args:         []string{guestapi.Program, guestapi.SharedKernel, m.id},
		Env:          []string{"PATH=" + skeleton.Path, "HOME=/root", "GOMAXPROCS=1"},
		Cwd:          "/",
		Capabilities: &specs.LinuxCapabilities{Bounding: rootCapabilities, Permitted: rootCapabilities, Effective: rootCapabilities},
		// A desktop login may have the right to real-time priority, which no CPU quota binds.
		Rlimits: []specs.POSIXRlimit{{Type: "RLIMIT_CORE"}, {Type: "RLIMIT_RTPRIO"}, {Type: "RLIMIT_NICE"}},
		// When the host runs out of memory it should take a sandbox, not hutch.
		OOMScoreAdj: new(500),
	}
	// This is protocol.Swap.
	users := []specs.LinuxIDMapping{
		{ContainerID: user, HostID: 0, Size: 1},
		{ContainerID: 0, HostID: user, Size: 1},
		{ContainerID: 1, HostID: 1, Size: user - 1},
		{ContainerID: user + 1, HostID: user + 1, Size: protocol.IDCount - user - 1},
	}
	terminals := []string{"nosuid", "noexec", "newinstance", "ptmxmode=0666", "mode=0620", "max=512"}
	if k.config.IDs.Single {
		// The daemon is the default user too, and keeps its capabilities from its commands.
		users, process.User = users[:1], specs.User{UID: user, GID: user}
		process.Capabilities.Inheritable, process.Capabilities.Ambient = rootCapabilities, rootCapabilities
	} else {
		terminals = append(terminals, "gid=5")
	}
	masked := maskedPaths
	if root.Host {
		masked = slices.Concat(masked, hostroot.Private())
	}
	return &specs.Spec{
		Version:  "1.0.2",
		Hostname: "hutch",
		Root:     &specs.Root{Path: rootDir},
		Process:  process,
		Mounts: []specs.Mount{
			{Destination: "/proc", Type: "proc", Source: "proc", Options: []string{"nosuid", "nodev", "noexec"}},
			{Destination: "/dev", Type: "tmpfs", Source: "tmpfs", Options: []string{"nosuid", "mode=0755", "size=1m"}},
			{Destination: "/dev/pts", Type: "devpts", Source: "devpts", Options: terminals},
			{Destination: "/dev/shm", Type: "tmpfs", Source: "shm", Options: []string{"nosuid", "nodev", "mode=1777", fmt.Sprintf("size=%d", m.limits.Memory/2)}},
			{Destination: "/proc/meminfo", Type: "bind", Source: meminfoFacade, Options: []string{"bind", "ro", "nosuid", "nodev"}},
		},
		Linux: &specs.Linux{
			Namespaces: []specs.LinuxNamespace{
				{Type: specs.UserNamespace}, {Type: specs.MountNamespace}, {Type: specs.PIDNamespace},
				{Type: specs.IPCNamespace}, {Type: specs.UTSNamespace}, {Type: specs.CgroupNamespace},
			},
			UIDMappings:   users,
			GIDMappings:   users,
			MaskedPaths:   masked,
			ReadonlyPaths: []string{"/proc/sys"},
			Seccomp:       filter(!m.group.HasCPUQuota()),
		},
	}
}
