package hostside

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"

	"github.com/hutchbox/hutch/internal/datadir"
	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/sandbox"
)

// ValidID matches a machine's id.
var ValidID = regexp.MustCompile(`^[a-z0-9]{1,64}$`)

// CheckSpec refuses a spec that no tier could start.
func CheckSpec(spec sandbox.MachineSpec) error {
	switch root, limits := spec.Root, spec.Limits; {
	case !ValidID.MatchString(spec.ID):
		return fmt.Errorf("%q is not a machine id", spec.ID)
	case root.Host == (root.Image != ""):
		return errors.New("a machine's root is either an image or the host")
	case !root.Host && !filepath.IsLocal(root.Image):
		return fmt.Errorf("%q is not the name of an image", root.Image)
	case limits.CPUs < 1 || limits.Memory < 1 || limits.Disk < 1 || limits.Processes < 1:
		return fault.New(fault.Invalid, "a sandbox needs CPUs, memory, disk and processes above zero")
	}
	return nil
}

// OpenImage opens a root image in the data directory.
func OpenImage(data datadir.Dir, name string) (*os.File, error) {
	image, err := os.Open(filepath.Join(data.Images(), name))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fault.New(fault.Damaged, "the root image %s is missing from the data directory; restore it, or build the template again", name)
	}
	return image, err
}
