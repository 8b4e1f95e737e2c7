package container

import "github.com/spf13/pflag"

// DefaultFirstID lies above the ranges that useradd and systemd hand out.
const DefaultFirstID = 1_900_000_000

// Settings are the operator's choices. The zero value means the defaults.
type Settings struct {
	// OCIRuntime is crun or runc, by name or path.
	OCIRuntime string
	// FirstID begins the host's ids that guests' users have when hutch is root.
	FirstID int
}

// Flags registers the settings with their defaults.
func (s *Settings) Flags(fs *pflag.FlagSet) {
	fs.StringVar(&s.OCIRuntime, "container-runtime", "", "the `PROGRAM` that starts containers: crun or runc, or the path of one (default: crun if it is installed)")
	fs.IntVar(&s.FirstID, "container-ids", DefaultFirstID, "first of the 65536 user and group ids that containers use on the host when hutch is root; no account should have them")
}
