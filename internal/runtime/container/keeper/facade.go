package keeper

import (
	"errors"
	"fmt"
	"os"
	"path"
	"runtime"
	"strings"

	"github.com/hutchbox/hutch/internal/sandbox"
)

// The guest gets no sysfs, and not the host's /proc/meminfo. These stand in,
// with just what programs read to size themselves.
const (
	sysFacade     = bundleDir + "/sys"
	meminfoFacade = bundleDir + "/meminfo"
)

// writeFacade describes a machine of these limits on the CPUs pinned, or on all.
func writeFacade(limits sandbox.Limits, pinned []int) error {
	count := len(pinned)
	if count == 0 {
		count = runtime.NumCPU()
	}
	// A program may index a table by the CPU that it is on, so this is the host's.
	possible, err := os.ReadFile("/sys/devices/system/cpu/possible")
	if err != nil {
		return err
	}
	var meminfo strings.Builder
	for _, name := range []string{"MemTotal", "MemFree", "MemAvailable"} {
		fmt.Fprintf(&meminfo, "%-15s %8d kB\n", name+":", limits.Memory>>10)
	}
	for _, name := range []string{"Buffers", "Cached", "SwapCached", "Active", "Inactive", "SwapTotal", "SwapFree", "Shmem", "SReclaimable"} {
		fmt.Fprintf(&meminfo, "%-15s %8d kB\n", name+":", 0)
	}
	for name, text := range map[string]string{
		meminfoFacade:                              meminfo.String(),
		sysFacade + "/devices/system/cpu/online":   fmt.Sprintf("0-%d\n", count-1),
		sysFacade + "/devices/system/cpu/possible": string(possible),
		sysFacade + "/devices/system/cpu/present":  string(possible),
		sysFacade + "/fs/cgroup/cpu.max":           fmt.Sprintln(limits.CPUs*100_000, 100_000),
		sysFacade + "/fs/cgroup/memory.max":        fmt.Sprintln(limits.Memory),
	} {
		if err := errors.Join(os.MkdirAll(path.Dir(name), 0o755), os.WriteFile(name, []byte(text), 0o444)); err != nil {
			return err
		}
	}
	return nil
}
