package sandbox

import (
	"errors"
	"fmt"
	"time"

	"github.com/spf13/pflag"

	"github.com/hutchbox/hutch/internal/size"
)

// Settings are the operator's choices for the lifecycle.
type Settings struct {
	Pool, PoolBudget int

	CPUs, MaxCPUs     int
	Memory, MaxMemory size.Bytes
	Disk, MaxDisk     size.Bytes
	Processes         int
	MaxTimeout        time.Duration

	Overcommit    float64
	MemoryReserve size.Bytes
	DiskReserve   size.Bytes
	QueueTimeout  time.Duration

	PauseWhenIdle   time.Duration
	CompressAfter   time.Duration
	PausedRetention time.Duration
	EndedRetention  time.Duration
}

// Flags sets the defaults and registers a flag for each setting.
func (s *Settings) Flags(fs *pflag.FlagSet) {
	bytes := func(v *size.Bytes, name string, value size.Bytes, usage string) {
		*v = value
		fs.Var(v, name, usage)
	}
	fs.IntVar(&s.Pool, "pool", 4, "sandboxes kept ready for each template and size in use")
	fs.IntVar(&s.PoolBudget, "pool-budget", 0, "most sandboxes kept ready in all (0: four times --pool)")
	fs.IntVar(&s.CPUs, "default-cpus", 2, "CPUs of a sandbox that names none")
	fs.IntVar(&s.MaxCPUs, "max-cpus", 16, "most CPUs that a caller may ask for")
	bytes(&s.Memory, "default-memory", size.GiB, "memory of a sandbox that names none")
	bytes(&s.MaxMemory, "max-memory", 16*size.GiB, "most memory that a caller may ask for")
	bytes(&s.Disk, "default-disk", 10*size.GiB, "writable disk of a sandbox that names none")
	bytes(&s.MaxDisk, "max-disk", 100*size.GiB, "most disk that a caller may ask for")
	fs.IntVar(&s.Processes, "max-processes", 1024, "most processes and threads in one sandbox")
	fs.DurationVar(&s.MaxTimeout, "max-timeout", 7*24*time.Hour, "longest timeout that a caller may ask for")
	fs.Float64Var(&s.Overcommit, "overcommit", 64, "how many times the host's memory the sandboxes' limits may add up to")
	bytes(&s.MemoryReserve, "memory-reserve", 256*size.MiB, "free memory below which no sandbox starts; at three quarters of it, the largest are paused")
	bytes(&s.DiskReserve, "disk-reserve", size.GiB, "free disk space below which no sandbox starts or is saved")
	fs.DurationVar(&s.QueueTimeout, "queue-timeout", 45*time.Second, "how long a create or resume waits for capacity before a 503")
	fs.DurationVar(&s.PauseWhenIdle, "pause-when-idle", 0, "pause a sandbox after this long with no request, until its next one (0: never)")
	fs.DurationVar(&s.CompressAfter, "compress-after", 5*time.Minute, "compress the save of a sandbox that has been paused this long (0: never)")
	fs.DurationVar(&s.PausedRetention, "paused-retention", 0, "end a sandbox that has been paused this long (0: never)")
	fs.DurationVar(&s.EndedRetention, "ended-retention", 24*time.Hour, "how long an ended sandbox's record and reason are kept")
}

// Validate names every setting that cannot work.
func (s *Settings) Validate() error {
	var errs []error
	require := func(ok bool, format string, args ...any) {
		if !ok {
			errs = append(errs, fmt.Errorf(format, args...))
		}
	}
	require(s.Pool >= 0 && s.PoolBudget >= 0, "--pool and --pool-budget must be 0 or more")
	require(s.CPUs >= 1 && s.CPUs <= s.MaxCPUs, "--default-cpus must be from 1 to --max-cpus (%d)", s.MaxCPUs)
	require(s.Memory >= minMemory && s.Memory <= s.MaxMemory, "--default-memory must be from %s to --max-memory (%s)", size.Bytes(minMemory), s.MaxMemory)
	require(s.Disk >= minDisk && s.Disk <= s.MaxDisk, "--default-disk must be from %s to --max-disk (%s)", size.Bytes(minDisk), s.MaxDisk)
	require(s.Processes >= minProcesses, "--max-processes must be at least %d", minProcesses)
	require(s.MaxTimeout >= time.Second, "--max-timeout must be at least 1s")
	require(s.Overcommit > 0, "--overcommit must be above 0")
	require(s.QueueTimeout > 0, "--queue-timeout must be above 0")
	require(s.PauseWhenIdle >= 0 && s.CompressAfter >= 0 && s.PausedRetention >= 0 && s.EndedRetention >= 0,
		"--pause-when-idle, --compress-after, --paused-retention and --ended-retention cannot be negative")
	return errors.Join(errs...)
}

func (s *Settings) poolBudget() int {
	if s.PoolBudget == 0 {
		return 4 * s.Pool
	}
	return s.PoolBudget
}
