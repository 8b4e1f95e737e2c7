package cgroup

import (
	"fmt"
	"math"
	"path/filepath"
)

// Ceilings are the tightest limits that the kernel has on a process, in its
// cgroups and those above. Each is +Inf if there is none.
type Ceilings struct{ CPUs, Memory, Tasks float64 }

// CeilingsOf reads them from the kernel, and not from any record of hutch's.
func CeilingsOf(pid int) (Ceilings, error) {
	p, err := locate(pid)
	if err != nil {
		return Ceilings{}, err
	}
	if dir := p.Dirs[memory]; p.Unified {
		return Ceilings{CPUs: tightest(dir, cpuMax), Memory: tightest(dir, numberIn("memory.max")), Tasks: tightest(dir, numberIn("pids.max"))}, nil
	}
	return Ceilings{
		CPUs:   tightest(p.Dirs[cpu], cfsQuota),
		Memory: tightest(p.Dirs[memory], numberIn("memory.limit_in_bytes")),
		Tasks:  tightest(p.Dirs[pids], numberIn("pids.max")),
	}, nil
}

// tightest takes the least of a limit, which is not positive where it is unset.
func tightest(dir string, limit func(dir string) float64) float64 {
	least := math.Inf(1)
	for ; len(dir) > 1 && exists(filepath.Join(dir, "cgroup.procs")); dir = filepath.Dir(dir) {
		if value := limit(dir); value > 0 {
			least = min(least, value)
		}
	}
	return least
}

func numberIn(file string) func(dir string) float64 {
	return func(dir string) float64 {
		n, _ := readNumber(dir, file) // "max" is no number
		return float64(n)
	}
}

func cpuMax(dir string) float64 {
	text, _ := read(dir, "cpu.max")
	var quota, period float64
	if _, err := fmt.Sscan(text, &quota, &period); err != nil {
		return 0
	}
	return quota / period
}

func cfsQuota(dir string) float64 {
	return numberIn("cpu.cfs_quota_us")(dir) / max(numberIn("cpu.cfs_period_us")(dir), 1)
}
