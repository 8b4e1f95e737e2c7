package template

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hutchbox/hutch/internal/datadir"
	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/sandbox"
	"github.com/hutchbox/hutch/internal/skeleton"
)

// standIn takes a moment where mmdebstrap takes minutes. It counts its runs,
// waits while a file called hold exists, and fails if one called fail does.
const standIn = `#!/bin/sh
cd "$(dirname "$0")"
echo >>runs
echo 'I: installing remaining packages' >&2
while [ -e hold ]; do sleep 0.02; done
if [ -e fail ]; then echo 'E: Failed to fetch a package' >&2; exit 1; fi
mkdir -p "$TMPDIR/etc/apt" "$TMPDIR/usr/local"
cp runs "$TMPDIR/etc/apt/sources.list"
tar -C "$TMPDIR" -c .
`

type site struct {
	*testing.T
	data  datadir.Dir
	tools string
}

func newSite(t *testing.T) site {
	s := site{t, datadir.Dir(t.TempDir()), t.TempDir()}
	s.check(os.WriteFile(filepath.Join(s.tools, "mmdebstrap"), []byte(standIn), 0o755))
	s.set("keyring", true)
	t.Setenv("PATH", s.tools+":"+os.Getenv("PATH"))
	return s
}

func (s site) check(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

func (s site) set(name string, on bool) {
	if path := filepath.Join(s.tools, name); on {
		s.check(os.WriteFile(path, nil, 0o644))
	} else {
		s.check(os.Remove(path))
	}
}

func (s site) runs() int {
	text, _ := os.ReadFile(filepath.Join(s.tools, "runs"))
	return len(text)
}

func (s site) catalog() *Catalog {
	c := NewCatalog(Options{Data: s.data, Settings: Settings{Mirror: "http://mirror.test/", Keyring: filepath.Join(s.tools, "keyring")}})
	s.Cleanup(func() { s.check(c.Close()) })
	return c
}

func (s site) resolve(c *Catalog) sandbox.Template {
	s.Helper()
	t, err := c.Resolve(s.Context(), "p", Base)
	s.check(err)
	return t
}

func (s site) files(pattern string) []string {
	files, _ := filepath.Glob(filepath.Join(s.data.Images(), pattern))
	return files
}

func (s site) until(what string, done func() bool) {
	s.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			s.Fatalf("timed out waiting until %s", what)
		}
	}
}

// builders counts the processes that run the stand-in or wrap it.
func (s site) builders() int {
	count := 0
	commands, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, path := range commands {
		if text, _ := os.ReadFile(path); strings.Contains(string(text), s.tools) || strings.Contains(string(text), string(s.data)) {
			count++
		}
	}
	return count
}

func wantFault(t *testing.T, err error, kind fault.Kind, text string) {
	t.Helper()
	if err == nil || fault.KindOf(err) != kind || !strings.Contains(err.Error(), text) {
		t.Fatalf("want a fault of kind %d that says %q, got %v", kind, text, err)
	}
}

func TestCatalogsSharingADirectoryBuildOnce(t *testing.T) {
	s := newSite(t)
	templates, errs := make([]sandbox.Template, 6), make([]error, 6)
	catalogs := []*Catalog{s.catalog(), s.catalog(), s.catalog()}
	var all sync.WaitGroup
	for i := range templates {
		all.Go(func() {
			templates[i], errs[i] = catalogs[i%3].Resolve(t.Context(), "p", []string{"", "base:default"}[i%2])
		})
	}
	all.Wait()
	s.check(errors.Join(errs...))
	for _, got := range templates {
		if got.Root != templates[0].Root || got.ID != Base || got.User != skeleton.User {
			t.Errorf("got %+v", got)
		}
	}
	if s.runs() != 1 || len(s.files("*")) != 3 {
		t.Errorf("%d builds left %v", s.runs(), s.files("*"))
	}
}

func TestCreateDuringABuildIsToldPlainlyAndTheBuildGoesOn(t *testing.T) {
	s := newSite(t)
	s.set("hold", true)
	c := s.catalog()
	c.Prepare()
	s.until("it reports progress", func() bool { return c.List()[0].Progress.Percent > 0 })
	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	_, err := c.Resolve(ctx, "p", Base)
	wantFault(t, err, fault.Busy, "installing packages, 15%")

	var last Progress
	s.check(c.Pull(t.Context(), Base, func(p Progress) {
		if last = p; p.Percent == 15 {
			s.set("hold", false)
		}
	}))
	if info := c.List()[0]; s.runs() != 1 || last.Percent != 100 || info.State != Ready || info.Size == 0 {
		t.Errorf("after %d builds and %+v: %+v", s.runs(), last, info)
	}
}

func TestFailedBuildNamesTheFixAndIsNotRepeatedAtOnce(t *testing.T) {
	s := newSite(t)
	s.set("fail", true)
	c := s.catalog()
	for range 3 {
		_, err := c.Resolve(t.Context(), "p", Base)
		wantFault(t, err, fault.Busy, "--debian-mirror")
	}
	if s.runs() != 1 || c.List()[0].State != Failed || len(s.files("*")) != 1 {
		t.Errorf("%d builds left %v and %+v", s.runs(), s.files("*"), c.List())
	}
	// A pull by another process mends it at once.
	s.set("fail", false)
	s.check(s.catalog().Pull(t.Context(), Base, nil))
	s.resolve(c)
}

func TestHostWithoutTheToolsIsToldWhatToInstall(t *testing.T) {
	s := newSite(t)
	s.set("keyring", false)
	wantFault(t, s.catalog().Pull(t.Context(), Base, nil), fault.Busy, "debian-archive-keyring")
	t.Setenv("PATH", t.TempDir())
	wantFault(t, s.catalog().Pull(t.Context(), Base, nil), fault.Busy, "apt-get install mmdebstrap")
}

func TestOldImageServesWhileAChangedRecipeRebuilds(t *testing.T) {
	s := newSite(t)
	earlier := s.catalog()
	old := s.resolve(earlier)

	c := s.catalog()
	c.recipes = slices.Clone(recipes)
	c.recipes[0].Remove = []string{"/something"}
	s.set("hold", true)
	c.Prepare()
	s.until("the rebuild runs", func() bool { return s.runs() == 2 })
	if got := s.resolve(c); got.Root != old.Root || c.List()[0].State != Outdated {
		t.Fatalf("during the rebuild: %+v, %+v", got, c.List())
	}
	s.set("hold", false)
	s.check(c.Pull(t.Context(), Base, nil))
	latest := s.resolve(c)
	if latest.Root == old.Root || latest.Revision == old.Revision {
		t.Fatal("the old build is still current")
	}
	s.check(c.Close())

	images := func(keep ...string) int {
		s.check(s.catalog().Collect(keep))
		return len(s.files("*.erofs"))
	}
	if images() != 2 {
		t.Fatal("an image that another catalog uses was collected")
	}
	s.check(earlier.Close())
	if images(old.Root.Image) != 2 {
		t.Fatal("a kept image was collected")
	}
	if images() != 1 || len(s.files(latest.Root.Image)) != 1 {
		t.Fatalf("left: %v", s.files("*"))
	}
}

func TestRebuildAndAMissingImageBuildAgain(t *testing.T) {
	s := newSite(t)
	c := s.catalog()
	s.check(errors.Join(c.Pull(t.Context(), Base, nil), c.Pull(t.Context(), Base, nil), c.Rebuild(t.Context(), Base, nil)))
	s.check(os.Remove(c.path(s.resolve(c).Root.Image)))
	if got := s.resolve(s.catalog()); s.runs() != 3 || len(s.files(got.Root.Image)) != 1 {
		t.Errorf("%d builds left %v", s.runs(), s.files("*"))
	}
}

func TestInterruptedBuildLeavesNothing(t *testing.T) {
	if data := os.Getenv("BUILD_IN"); data != "" {
		s := site{t, datadir.Dir(data), os.Getenv("BUILD_WITH")}
		s.check(s.catalog().Pull(t.Context(), Base, nil))
		return
	}
	s := newSite(t)
	s.set("hold", true)
	nothingLeft := func() bool { return s.builders() == 0 && slices.Equal(s.files("*"), s.files("base.lock")) }

	c := s.catalog()
	c.Prepare()
	s.until("the build runs", func() bool { return s.runs() == 1 })
	s.check(c.Close())
	if !nothingLeft() {
		t.Fatalf("Close left %d processes and %v", s.builders(), s.files("*"))
	}

	killed := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	killed.Env = append(os.Environ(), "BUILD_IN="+string(s.data), "BUILD_WITH="+s.tools)
	s.check(killed.Start())
	s.until("the build runs again", func() bool { return s.runs() == 2 })
	s.check(s.catalog().Collect(nil))
	if s.builders() == 0 || len(s.files("*.build")) == 0 {
		t.Fatal("a running build goes unseen, or was swept away")
	}
	s.check(killed.Process.Kill())
	_ = killed.Wait()
	s.until("SIGKILL has left nothing", nothingLeft)
	if mounts, _ := os.ReadFile("/proc/self/mountinfo"); strings.Contains(string(mounts), string(s.data)) {
		t.Error("a mount is left")
	}

	// After a power cut the scratch directory is still there.
	s.set("hold", false)
	c = s.catalog()
	for _, next := range []func(){func() { s.resolve(c) }, func() { s.check(c.Collect(nil)) }} {
		s.check(os.MkdirAll(filepath.Join(s.data.Images(), "base.build/work/half"), 0o755))
		next()
		if left := s.files("*.build"); len(left) > 0 {
			t.Errorf("left: %v", left)
		}
	}
}

func TestNewerRecordIsRefusedUntouched(t *testing.T) {
	s := newSite(t)
	c := s.catalog()
	image := s.resolve(c).Root.Image
	s.check(c.Close())
	newer := fmt.Sprintf(`{"version": %d, "template": "elsewhere"}`, recordVersion+1)
	s.check(os.WriteFile(c.path("base.json"), []byte(newer), 0o644))

	c = s.catalog()
	_, err := c.Resolve(t.Context(), "p", Base)
	wantFault(t, err, fault.Damaged, "upgrade hutch")
	wantFault(t, c.Rebuild(t.Context(), Base, nil), fault.Damaged, "upgrade hutch")
	wantFault(t, c.Collect(nil), fault.Damaged, "upgrade hutch")
	if text, _ := os.ReadFile(c.path("base.json")); string(text) != newer || len(s.files(image)) != 1 {
		t.Error("the record or its image was touched")
	}
}

func TestUnknownAndForbiddenTemplatesAreRefusedByName(t *testing.T) {
	c := NewCatalog(Options{Data: datadir.Dir(t.TempDir())})
	for _, ref := range []string{"nope", "../base", "base:v2"} {
		_, err := c.Resolve(t.Context(), "p", ref)
		wantFault(t, err, fault.NotFound, ref)
	}
	_, err := c.Resolve(t.Context(), "p", Host)
	wantFault(t, err, fault.Forbidden, "--allow-host-template")
	_, err = NewCatalog(Options{Data: "/usr/local/var/hutch", AllowHost: true}).Resolve(t.Context(), "p", Host)
	wantFault(t, err, fault.Forbidden, "data directory")

	c = NewCatalog(Options{Data: c.options.Data, AllowHost: true})
	host, err := c.Resolve(t.Context(), "p", Host)
	if err != nil || !host.Root.Host || host.Revision == "" {
		t.Errorf("got %+v, %v", host, err)
	}
}
