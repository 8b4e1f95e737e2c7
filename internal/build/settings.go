package build

import (
	"errors"
	"time"

	"github.com/spf13/pflag"

	"github.com/hutchbox/hutch/internal/size"
)

// Settings are the operator's limits on template builds.
type Settings struct {
	Parallel int
	Timeout  time.Duration
	// MaxUpload bounds one upload, and Cache each project's uploads and steps together.
	MaxUpload, Cache size.Bytes
}

// Flags declares the settings and sets their defaults.
func (s *Settings) Flags(fs *pflag.FlagSet) {
	s.MaxUpload, s.Cache = 4*size.GiB, 20*size.GiB
	fs.IntVar(&s.Parallel, "max-builds", 4, "run at most `N` template builds at once; the rest wait")
	fs.DurationVar(&s.Timeout, "build-timeout", time.Hour, "the longest that a template build may run")
	fs.Var(&s.MaxUpload, "max-build-upload", "the largest archive that one COPY step of a build may upload")
	fs.Var(&s.Cache, "build-cache", "the disk that each project's cached build steps and uploads may take")
}

// Validate refuses settings under which nothing could be built.
func (s *Settings) Validate() error {
	switch {
	case s.Parallel < 1:
		return errors.New("--max-builds must be at least 1")
	case s.Timeout <= 0:
		return errors.New("--build-timeout must be a time such as 1h")
	case s.MaxUpload <= 0 || s.Cache < s.MaxUpload:
		return errors.New("--max-build-upload must be above zero and no larger than --build-cache")
	}
	return nil
}
