// Package version says which build of hutch this is.
package version

import (
	"cmp"
	"runtime"
	"runtime/debug"
	"strings"
)

// The linker sets these for a package, which is built without Go's own stamp.
var release, commit string

// Info describes a build. Commit is empty if it is not known.
type Info struct {
	Version  string `json:"version"`
	Commit   string `json:"commit,omitempty"`
	Go       string `json:"go"`
	Platform string `json:"platform"`
}

// Current describes this program. Its version is a package's, else the one that
// Go took from the clone's tags, else "devel".
func Current() Info {
	info := Info{Version: release, Commit: commit, Go: runtime.Version(), Platform: runtime.GOOS + "/" + runtime.GOARCH}
	if build, ok := debug.ReadBuildInfo(); ok {
		if stamped, found := strings.CutPrefix(build.Main.Version, "v"); found {
			info.Version = cmp.Or(info.Version, stamped)
		}
		for _, setting := range build.Settings {
			if setting.Key == "vcs.revision" {
				info.Commit = cmp.Or(info.Commit, setting.Value)
			}
		}
	}
	info.Version = cmp.Or(info.Version, "devel")
	return info
}
