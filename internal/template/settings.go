package template

import (
	"fmt"
	"slices"

	"github.com/spf13/pflag"

	"github.com/hutchbox/hutch/internal/debian"
	"github.com/hutchbox/hutch/internal/image"
	"github.com/hutchbox/hutch/internal/oci"
	"github.com/hutchbox/hutch/internal/size"
)

// Settings are the operator's choices about templates.
type Settings struct {
	// AllowHost lets API callers use the host template.
	AllowHost bool
	// Mirror and Keyring are where built-ins come from. Both may be empty.
	Mirror, Keyring string
	// DebianImage is what they come from where mmdebstrap cannot run.
	DebianImage string
	// RegistryMirrors are for oci.ParseMirrors.
	RegistryMirrors []string
	// ImageCache caps the pulled images and their layers, unless it is zero.
	ImageCache   size.Bytes
	MaxImageSize size.Bytes
}

// Flags declares the settings and sets their defaults.
func (s *Settings) Flags(fs *pflag.FlagSet) {
	fs.BoolVar(&s.AllowHost, "allow-host-template", false, "let API callers use the host template, which shows them this machine's /usr")
	fs.StringVar(&s.Mirror, "debian-mirror", "", "`URL` of the Debian mirror that built-in templates are built from (default: the one that this machine's apt uses)")
	fs.StringVar(&s.Keyring, "debian-keyring", debian.DefaultKeyring, "`FILE` of the keys that sign that mirror")
	fs.StringVar(&s.DebianImage, "debian-image", "debian:trixie", "where mmdebstrap cannot run, build them in a sandbox from the image called `REF`, or none")
	fs.StringSliceVar(&s.RegistryMirrors, "registry-mirror", nil, "pull a registry's images, by default Docker Hub's, from a mirror: `[REGISTRY=]URL`")
	s.ImageCache, s.MaxImageSize = 50*size.GiB, size.Bytes(image.DefaultLimits.Bytes)
	fs.Var(&s.ImageCache, "image-cache", "most disk that pulled images and their layers keep while nothing uses them; 0 for no cap")
	fs.Var(&s.MaxImageSize, "max-image-size", "most that a pulled image may hold, packed or unpacked")
}

// Validate returns the first setting that cannot be used.
func (s Settings) Validate() error {
	if _, err := oci.Parse(s.DebianImage); s.HasDebianImage() && err != nil {
		return fmt.Errorf("--debian-image: %w", err)
	}
	_, err := s.mirrors()
	return err
}

// HasDebianImage reports whether built-ins may be built from DebianImage.
func (s Settings) HasDebianImage() bool { return s.DebianImage != "" && s.DebianImage != "none" }

// BuildsInSandbox reports whether name is a built-in that needs Options.Derive on this host.
func (s Settings) BuildsInSandbox(name string) bool {
	return slices.Contains(Builtins(), name) && s.HasDebianImage() && s.CheckBuild() != nil
}

func (s Settings) mirrors() (oci.Mirrors, error) {
	mirrors, err := oci.ParseMirrors(s.RegistryMirrors)
	if err != nil {
		return nil, fmt.Errorf("--registry-mirror: %w", err)
	}
	return mirrors, nil
}

// CheckBuild returns what this host lacks for building a built-in, with the fix.
func (s Settings) CheckBuild() error {
	return debian.Builder{Mirror: s.Mirror, Keyring: s.Keyring}.Check()
}
