package workspace

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// maxLinks is the kernel's bound on the links in one path.
const maxLinks = 40

// Resolve is filepath.EvalSymlinks for an absolute path that must not be steered
// by whoever wrote the folder root, which has no links or is empty. If the way
// leads through a link in root, it returns that link and sets planted. It
// returns "" if there is no such file.
func Resolve(root, path string) (resolved string, planted bool) {
	if !filepath.IsAbs(path) {
		return "", false
	}
	resolved = "/"
	for links := 0; path != ""; {
		var name string
		name, path, _ = strings.Cut(path, "/")
		next := filepath.Join(resolved, name)
		if name == "" {
			continue
		}
		info, err := os.Lstat(next)
		if err != nil {
			return "", false
		}
		if info.Mode().Type() != fs.ModeSymlink {
			resolved = next
			continue
		}
		if root != "" && beneath(next, root) {
			return next, true
		}
		target, err := os.Readlink(next)
		if links++; err != nil || links > maxLinks {
			return "", false
		}
		if path = target + "/" + path; filepath.IsAbs(target) {
			resolved = "/"
		}
	}
	return resolved, false
}
