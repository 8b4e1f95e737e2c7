package template

import (
	"github.com/spf13/pflag"

	"github.com/hutchbox/hutch/internal/debian"
)

// Settings are the operator's choices about templates.
type Settings struct {
	// AllowHost lets API callers use the host template.
	AllowHost bool
	// Mirror and Keyring are where built-ins come from. Both may be empty.
	Mirror, Keyring string
}

// Flags declares the settings and sets their defaults.
func (s *Settings) Flags(fs *pflag.FlagSet) {
	fs.BoolVar(&s.AllowHost, "allow-host-template", false, "let API callers use the host template, which shows them this machine's /usr")
	fs.StringVar(&s.Mirror, "debian-mirror", "", "`URL` of the Debian mirror that built-in templates are built from (default: the one that this machine's apt uses)")
	fs.StringVar(&s.Keyring, "debian-keyring", debian.DefaultKeyring, "`FILE` of the keys that sign that mirror")
}

// CheckBuild returns what this host lacks for building a built-in, with the fix.
func (s Settings) CheckBuild() error {
	return debian.Builder{Mirror: s.Mirror, Keyring: s.Keyring}.Check()
}
