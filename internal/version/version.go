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

// CgoWarning is what a build with cgo must tell its user.
const CgoWarning = "hutch was built with cgo, so gVisor's seccomp filters allow a few more calls, clone3 among them; build it with CGO_ENABLED=0"

// Info describes a build. Commit is empty if it is not known.
type Info struct {
	Version  string `json:"version"`
	Commit   string `json:"commit,omitempty"`
	Go       string `json:"go"`
	Platform string `json:"platform"`
	Cgo      bool   `json:"cgo"`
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
			switch setting.Key {
			case "vcs.revision":
				info.Commit = cmp.Or(info.Commit, setting.Value)
			case "CGO_ENABLED":
				info.Cgo = setting.Value == "1"
			}
		}
	}
	info.Version = cmp.Or(info.Version, "devel")
	return info
}
