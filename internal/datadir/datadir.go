// Package datadir names the parts of hutch's data directory.
//
// Nothing stored there records an absolute path into it, so the directory can
// be copied elsewhere and opened whole.
package datadir

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/google/renameio/v2"
)

// Format is the version of the directory's layout.
const Format = 1

// Dir is the absolute path of a data directory.
type Dir string

// Default returns $HUTCH_DATA, or hutch's folder in the user's data directory.
func Default() (string, error) {
	if dir := os.Getenv("HUTCH_DATA"); dir != "" {
		return dir, nil
	}
	if dir := os.Getenv("XDG_DATA_HOME"); filepath.IsAbs(dir) {
		return filepath.Join(dir, "hutch"), nil
	}
	home, err := os.UserHomeDir()
	if err != nil {
		return "", fmt.Errorf("no home directory to keep data in; pass --data or set HUTCH_DATA: %w", err)
	}
	return filepath.Join(home, ".local", "share", "hutch"), nil
}

// Open makes the directory if it is missing, private to its owner. It refuses,
// untouched, one that a newer hutch wrote or that holds somebody else's folders.
func Open(path string) (Dir, error) {
	if err := os.MkdirAll(path, 0o700); err != nil {
		return "", fmt.Errorf("cannot make the data directory; choose another with --data: %w", err)
	}
	abs, err := filepath.Abs(path)
	if err == nil {
		abs, err = filepath.EvalSymlinks(abs)
	}
	if err != nil {
		return "", err
	}
	d := Dir(abs)
	if err := d.checkFormat(); err != nil {
		return "", err
	}
	return d, nil
}

func (d Dir) checkFormat() error {
	path := d.Path("FORMAT")
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		if folder := d.foreignFolder(); folder != "" {
			if _, err := os.Stat(path); err == nil {
				return d.checkFormat() // another hutch has just made it
			}
			return fmt.Errorf("%s is not a hutch data directory: it has no FORMAT file, and holds the folder %q; give --data a new or empty directory", d, folder)
		}
		if err := os.Chmod(string(d), 0o700); err != nil {
			return fmt.Errorf("cannot make the data directory private; choose one that you own with --data: %w", err)
		}
		return renameio.WriteFile(path, fmt.Appendf(nil, "%d\n", Format), 0o600, renameio.WithTempDir(string(d)))
	}
	if err != nil {
		return fmt.Errorf("cannot read the data directory; run as its owner or choose another with --data: %w", err)
	}
	format, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		return fmt.Errorf("%s should hold a format number; restore it from a backup", path)
	}
	if format > Format {
		return fmt.Errorf("%s has format %d and this hutch reads up to %d; upgrade hutch", d, format, Format)
	}
	return nil
}

// foreignFolder names a folder that holds somebody's files, which housekeeping
// could take for garbage. Empty mount points and keys may be laid out beforehand.
func (d Dir) foreignFolder() string {
	kept := func(entry fs.DirEntry) bool { return entry.Name() != "lost+found" }
	entries, _ := os.ReadDir(string(d))
	for _, entry := range entries {
		if path := d.Path(entry.Name()); kept(entry) && path != d.Keys() {
			if inside, _ := os.ReadDir(path); slices.ContainsFunc(inside, kept) {
				return entry.Name()
			}
		}
	}
	return ""
}

// Path joins names onto the directory.
func (d Dir) Path(names ...string) string {
	return filepath.Join(append([]string{string(d)}, names...)...)
}

// Database is the SQLite file.
func (d Dir) Database() string { return d.Path("hutch.db") }

// Keys holds the gateway's CA, the master key and the local admin key.
func (d Dir) Keys() string { return d.Path("keys") }

// Images holds the read-only root images of templates.
func (d Dir) Images() string { return d.Path("images") }

// Templates holds the records of the templates that projects have built.
func (d Dir) Templates() string { return d.Path("templates") }

// Saves holds paused sandboxes and snapshots.
func (d Dir) Saves() string { return d.Path("saves") }

// Cache holds what can be made again, such as templates' memory snapshots.
func (d Dir) Cache() string { return d.Path("cache") }

// Runtimes holds a copy of each runtime build that something still needs.
func (d Dir) Runtimes() string { return d.Path("runtimes") }

// Volumes holds the contents of volumes.
func (d Dir) Volumes() string { return d.Path("volumes") }

// Work holds what runs have changed in their workspaces, until it is applied.
func (d Dir) Work() string { return d.Path("work") }

// Live holds the server's running machines. None of it outlives a reboot.
func (d Dir) Live() string { return d.Path("live") }

// Runs holds one locked folder for each command that works without a server.
func (d Dir) Runs() string { return d.Path("runs") }
