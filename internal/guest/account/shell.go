package account

import (
	"os"
	"path/filepath"
)

// Shell returns the user's login shell. An account whose shell is missing, or
// only turns people away, gets bash, or else sh: the host has already let the
// caller in.
func (d *Database) Shell(user User) string {
	d.mu.Lock()
	entry, ok := d.passwd.find(user.Name)
	d.mu.Unlock()
	shells := []string{"/bin/bash"}
	if ok {
		shells = []string{entry.fields[6], "/bin/bash"}
	}
	for _, shell := range shells {
		if name := filepath.Base(shell); !filepath.IsAbs(shell) || name == "nologin" || name == "false" {
			continue
		}
		if _, err := os.Stat(filepath.Join(d.root, shell)); err == nil {
			return shell
		}
	}
	return "/bin/sh"
}
