package audit

import (
	"errors"
	"fmt"
	"time"

	"github.com/spf13/pflag"

	"github.com/hutchbox/hutch/internal/size"
)

// Settings bound the log. The sizes apply to each action of each sandbox apart,
// so that a flood of one cannot hide another. Zero means no bound.
type Settings struct {
	Retention time.Duration
	// Burst is taken at once, and Rate each second after that.
	Burst, Rate size.Bytes
	Max         size.Bytes
}

// Flags sets the defaults and declares the flags.
func (s *Settings) Flags(fs *pflag.FlagSet) {
	s.Burst, s.Rate, s.Max = 8*size.MiB, 8*size.KiB, 64*size.MiB
	fs.DurationVar(&s.Retention, "audit-retention", 30*24*time.Hour, "how long audit events are kept; 0 keeps them for ever")
	fs.Var(&s.Burst, "audit-burst", "size of the audit events that one sandbox may add at once, for each action")
	fs.Var(&s.Rate, "audit-rate", "size of the audit events that one sandbox may add each second after its burst; 0 is no limit")
	fs.Var(&s.Max, "audit-max", "size of the audit events kept for one sandbox, for each action; 0 is no limit")
}

// Validate names a setting that cannot work.
func (s *Settings) Validate() error {
	switch {
	case s.Retention < 0:
		return errors.New("--audit-retention cannot be negative; 0 keeps events for ever")
	case s.Rate > 0 && s.Burst < leastBurst, s.Max > 0 && s.Max < leastBurst:
		return fmt.Errorf("--audit-burst and --audit-max must be at least %s, written with a unit such as 8m", size.Bytes(leastBurst))
	}
	return nil
}
