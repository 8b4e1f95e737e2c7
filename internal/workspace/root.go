// Package workspace gives a sandbox a private, copy-on-write view of a folder,
// and brings the changes back once the user has seen them.
//
// The view is an overlay of three plain directories. The user's folder is at
// the bottom and is only read. A mask lies over it, which hides secrets and
// stands in for each .git. The sandbox's changes go to the top, the upper
// directory. Everything in that one is hostile: it is read by handle, as data,
// and git never runs there.
package workspace

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/datadir"
)

// Unsuitable is the reason that a folder cannot be a workspace.
type Unsuitable struct{ Dir, Reason string }

func (u *Unsuitable) Error() string { return fmt.Sprintf("%s %s", u.Dir, u.Reason) }

var (
	// systemTrees are the machine's own, all the way down.
	systemTrees = []string{"/proc", "/sys", "/dev", "/etc", "/boot"}
	// sharedFolders hold many people's files, but may have a project beneath them.
	sharedFolders = []string{"/", "/home", "/tmp", "/var", "/var/tmp", "/usr", "/run", "/opt", "/srv", "/mnt", "/media"}
)

// FindRoot returns the repository that holds dir, or else dir itself, without
// links. The error is an *Unsuitable if that would show far more than a project.
func FindRoot(data datadir.Dir, dir string) (string, error) {
	dir, err := filepath.EvalSymlinks(dir)
	if err != nil {
		return "", err
	}
	if reason := whyUnsuitable(data, dir); reason != "" {
		return "", &Unsuitable{Dir: dir, Reason: reason}
	}
	// A repository of dot files in the home directory does not claim its folders.
	for up := dir; whyUnsuitable(data, up) == ""; up = filepath.Dir(up) {
		if _, err := os.Lstat(filepath.Join(up, gitName)); err == nil {
			return up, nil
		}
	}
	return dir, nil
}

func whyUnsuitable(data datadir.Dir, dir string) string {
	home, err := os.UserHomeDir()
	if err == nil {
		home, err = filepath.EvalSymlinks(home)
	}
	switch {
	case unix.Access(dir, unix.R_OK|unix.X_OK) != nil:
		return "is not yours to read"
	case err == nil && dir == home:
		return "is your home directory"
	case slices.Contains(sharedFolders, dir) || slices.ContainsFunc(systemTrees, func(tree string) bool { return beneath(dir, tree) }):
		return "is a system folder"
	case err == nil && beneath(home, dir):
		return "holds your home directory"
	case beneath(string(data), dir) || beneath(dir, string(data)):
		return "overlaps hutch's data directory"
	}
	return ""
}

// beneath reports whether the clean path p is dir or lies in it. Both are
// absolute, or both relative.
func beneath(p, dir string) bool {
	rest, err := filepath.Rel(dir, p)
	return err == nil && filepath.IsLocal(rest)
}
