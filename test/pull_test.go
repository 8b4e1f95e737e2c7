package test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hutchbox/hutch/test/harness"
)

// quickDebian stands in for mmdebstrap. It fails until a file called works exists.
const quickDebian = `#!/bin/sh
[ -e "$(dirname "$0")/works" ] || { echo 'E: Failed to fetch a package' >&2; exit 1; }
echo 'I: installing remaining packages' >&2
sleep 1
mkdir -p "$TMPDIR/etc/apt" "$TMPDIR/usr/local"
echo 'deb http://mirror.test/debian trixie main' >"$TMPDIR/etc/apt/sources.list"
tar -C "$TMPDIR" -c .
`

func TestPullBuildsBaseOnceAndShowsItsProgress(t *testing.T) {
	for name, served := range map[string]bool{"alone": false, "through a server": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			tools := harness.Dir(t)
			write := func(name, text string) {
				if err := os.WriteFile(filepath.Join(tools, name), []byte(text), 0o755); err != nil {
					t.Fatal(err)
				}
			}
			write("mmdebstrap", quickDebian)
			s := harness.NewServer(t, harness.Options{WithoutBase: true, Env: []string{"PATH=" + tools + ":" + os.Getenv("PATH")}})
			if served {
				s.Start(t)
			}
			if failed := s.CLI(t, "template", "pull", "base"); failed.Code == 0 || !strings.Contains(failed.Stderr, "--debian-mirror") {
				t.Fatalf("a failed build should name the fix: %v", failed)
			}
			write("works", "")
			if built := s.CLI(t, "template", "pull", "base"); built.OK(t) != "base" || !strings.Contains(built.Stderr, "base: installing packages") {
				t.Errorf("the build showed no progress: %v", built)
			}
			if again := s.CLI(t, "template", "pull", "base"); again.OK(t) != "base" || strings.Contains(again.Stderr, "installing") {
				t.Errorf("it was built again: %v", again)
			}
		})
	}
}
