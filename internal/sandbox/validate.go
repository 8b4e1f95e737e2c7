package sandbox

import (
	"cmp"
	"path"
	"strings"
	"time"

	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/size"
)

// The bounds of a request that are not settings.
const (
	minMemory    = 64 * size.MiB
	minDisk      = 16 * size.MiB
	minProcesses = 16

	maxMetadataBytes = 64 * size.KiB
	maxEnvBytes      = 512 * size.KiB
	// maxVariableBytes is what Linux lets exec pass in one string.
	maxVariableBytes = 128*size.KiB - 1
	maxMounts        = 32
	maxPathBytes     = 1024

	// MaxFork is the most children of one fork.
	MaxFork = 100
)

func invalid(format string, args ...any) error { return fault.New(fault.Invalid, format, args...) }

func (s *Settings) checkTimeout(d time.Duration) error {
	if d <= 0 || d > s.MaxTimeout {
		return invalid("timeout must be from 1 to %d seconds", int64(s.MaxTimeout.Seconds()))
	}
	return nil
}

// limits fills in what asked leaves out, from the template and then the
// defaults, and checks the result against the operator's bounds.
func (s *Settings) limits(asked Limits, t Template) (Limits, error) {
	l := Limits{
		CPUs:   cmp.Or(asked.CPUs, t.CPUs, s.CPUs),
		Memory: cmp.Or(asked.Memory, t.Memory, int64(s.Memory)),
		Disk:   cmp.Or(asked.Disk, int64(s.Disk)),
	}
	// With more, a fork loop would run out of memory before it met this limit.
	l.Processes = cmp.Or(asked.Processes, min(s.Processes, int(l.Memory/size.MiB)))
	switch {
	case l.CPUs < 1 || l.CPUs > s.MaxCPUs:
		return l, invalid("cpus is %d; it must be from 1 to %d (the server's --max-cpus)", l.CPUs, s.MaxCPUs)
	case l.Memory < minMemory || l.Memory > int64(s.MaxMemory):
		return l, invalid("memory is %s; it must be from %s to %s (the server's --max-memory), written with a unit such as 512m",
			size.Bytes(l.Memory), size.Bytes(minMemory), s.MaxMemory)
	case l.Disk < minDisk || l.Disk > int64(s.MaxDisk):
		return l, invalid("disk is %s; it must be from %s to %s (the server's --max-disk), written with a unit such as 2g",
			size.Bytes(l.Disk), size.Bytes(minDisk), s.MaxDisk)
	case l.Processes < minProcesses || l.Processes > s.Processes:
		return l, invalid("processes is %d; it must be from %d to %d (the server's --max-processes)", l.Processes, minProcesses, s.Processes)
	}
	return l, nil
}

func (s *Settings) checkCreate(req CreateRequest) error {
	return cmp.Or(
		s.checkTimeout(req.Lifetime.Timeout),
		req.Lifetime.check(),
		checkMetadata(req.Metadata),
		checkEnv(req.Env),
		checkMounts(req.Mounts),
	)
}

func (l Lifetime) check() error {
	switch {
	case l.PauseFilesOnly && !l.PauseOnTimeout:
		return invalid("autoPauseMemory: false needs autoPause: true")
	case l.PauseFilesOnly && l.WakeOnTraffic:
		return invalid("autoResume needs the sandbox's memory; leave out autoPauseMemory: false")
	case l.PauseWhenIdle < 0:
		return invalid("the idle time before a pause cannot be negative")
	}
	return nil
}

func checkMetadata(metadata map[string]string) error {
	total := 0
	for key, value := range metadata {
		total += len(key) + len(value)
	}
	if total > maxMetadataBytes {
		return invalid("metadata is %s and the limit is %s; keep large values in a file", size.Bytes(total), size.Bytes(maxMetadataBytes))
	}
	return nil
}

func checkEnv(env map[string]string) error {
	total := 0
	for name, value := range env {
		n := len(name) + 1 + len(value)
		total += n
		switch {
		case name == "" || strings.ContainsAny(name, "=\x00"):
			return invalid("envVars has the name %.64q; a name cannot be empty or hold '=' or NUL", name)
		case strings.ContainsRune(value, 0):
			return invalid("the variable %.64q holds a NUL byte, which no program can receive; encode it", name)
		case n > maxVariableBytes:
			return invalid("the variable %.64q is over Linux's limit of 128KiB; pass it as a file", name)
		}
	}
	if total > maxEnvBytes {
		return invalid("envVars is %s and the limit is %s; pass large values as files", size.Bytes(total), size.Bytes(maxEnvBytes))
	}
	return nil
}

// reservedPaths are the guest's own mounts.
var reservedPaths = []string{"/.hutch", "/dev", "/proc", "/sys"}

func checkMounts(mounts []Mount) error {
	if len(mounts) > maxMounts {
		return invalid("a sandbox can have at most %d mounts", maxMounts)
	}
	for i, m := range mounts {
		if !path.IsAbs(m.Path) || path.Clean(m.Path) != m.Path || m.Path == "/" ||
			len(m.Path) > maxPathBytes || strings.ContainsRune(m.Path, 0) {
			return invalid("mount path %.64q must be absolute and clean, such as /mnt/data", m.Path)
		}
		for _, reserved := range reservedPaths {
			if within(m.Path, reserved) {
				return invalid("mount path %q lies in %s, which the sandbox needs; choose another", m.Path, reserved)
			}
		}
		for _, other := range mounts[:i] {
			if within(m.Path, other.Path) || within(other.Path, m.Path) {
				return invalid("mount paths %q and %q overlap; give each mount a folder of its own", other.Path, m.Path)
			}
		}
	}
	return nil
}

func within(p, dir string) bool { return p == dir || strings.HasPrefix(p, dir+"/") }
