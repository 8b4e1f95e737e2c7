package toolchain

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/pelletier/go-toml/v2"
	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/config"
)

// within compares clean, absolute paths by their text.
func within(path, dir string) bool {
	rest, found := strings.CutPrefix(path, dir)
	return found && dir != "" && (rest == "" || rest[0] == '/' || dir == "/")
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

func isProgram(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular() && info.Mode()&0o100 != 0
}

// isUsable is false of all but a directory that the user can list, and of the
// Windows drives that WSL puts on PATH.
func isUsable(dir string) bool {
	var disk unix.Statfs_t
	return unix.Access(dir+"/.", unix.R_OK|unix.X_OK) == nil && unix.Statfs(dir, &disk) == nil && disk.Type != unix.V9FS_MAGIC
}

func list(dir string) []fs.DirEntry {
	entries, _ := os.ReadDir(dir)
	return entries
}

// match returns the paths beneath dir that pattern matches, with no link on the
// way: what a link leads to is found under its own name, or is not shown.
func match(dir, pattern string) (found []string) {
	first, rest, deeper := strings.Cut(pattern, "/")
	var names []string
	if !strings.Contains(first, "*") {
		if info, err := os.Lstat(filepath.Join(dir, first)); err == nil && (!deeper || info.IsDir()) {
			names = []string{first}
		}
	} else {
		for _, entry := range list(dir) {
			if matches, _ := filepath.Match(first, entry.Name()); matches && entry.IsDir() {
				names = append(names, entry.Name())
			}
		}
	}
	if !deeper {
		return names
	}
	for _, name := range names {
		for _, inner := range match(filepath.Join(dir, name), rest) {
			found = append(found, filepath.Join(name, inner))
		}
	}
	return found
}

// presentIn returns what patterns match in root's folder dir, as paths from root.
func presentIn(root, dir string, patterns []string) (found []string) {
	if len(patterns) == 0 {
		return nil
	}
	// One listing spares a look for each pattern.
	entries := list(filepath.Join(root, dir))
	for _, pattern := range patterns {
		first, _, _ := strings.Cut(pattern, "/")
		if slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return e.Name() == first }) {
			for _, name := range match(filepath.Join(root, dir), pattern) {
				found = append(found, filepath.Join(dir, name))
			}
		}
	}
	return found
}

// siteLink is a .pth file that adds dir, and the .pth files in it, to Python's path.
func siteLink(dir string) []byte {
	return fmt.Appendf(nil, "import site; site.addsitedir(%s)\n", strconv.QuoteToASCII(dir))
}

// readPins returns nil for a file that is missing or cannot be understood.
func readPins(home, name string) []byte {
	const most = 1 << 20
	path := filepath.Join(home, name)
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() || info.Size() > most {
		return nil
	}
	text, _ := os.ReadFile(path)
	if name != miseSettings {
		return text
	}
	var settings struct {
		Tools map[string]any `toml:"tools"`
	}
	if toml.Unmarshal([]byte(config.Decode(text)), &settings) != nil {
		return nil
	}
	text, _ = toml.Marshal(settings)
	return text
}
