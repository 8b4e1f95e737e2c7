package volume

import (
	"errors"

	"github.com/spf13/pflag"

	"github.com/hutchbox/hutch/internal/size"
)

// Settings are the operator's choices about volumes and host mounts.
type Settings struct {
	MaxBytes size.Bytes
	MaxFiles int64
	// MaxVolumes is for each project.
	MaxVolumes int
	// AllowMounts are directories, each with ":rw" after it if it may be written.
	AllowMounts []string
}

// Flags sets the defaults and registers a flag for each setting.
func (s *Settings) Flags(fs *pflag.FlagSet) {
	s.MaxBytes = 10 * size.GiB
	fs.Var(&s.MaxBytes, "volume-size", "most data in one volume")
	fs.Int64Var(&s.MaxFiles, "volume-files", 1_000_000, "most files, directories and links in one volume")
	fs.IntVar(&s.MaxVolumes, "max-volumes", 1000, "most volumes in one project")
	fs.StringSliceVar(&s.AllowMounts, "allow-mount", nil, "host directory `DIR[:rw]` that callers may mount, with all beneath it; read-only without :rw")
}

// Validate names every setting that cannot work.
func (s *Settings) Validate() error {
	var errs []error
	if s.MaxBytes < size.MiB {
		errs = append(errs, errors.New("--volume-size must be at least 1MiB"))
	}
	if s.MaxFiles < 1 {
		errs = append(errs, errors.New("--volume-files must be at least 1"))
	}
	if s.MaxVolumes < 0 {
		errs = append(errs, errors.New("--max-volumes must be 0 or more"))
	}
	return errors.Join(errs...)
}
