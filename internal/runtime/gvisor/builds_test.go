package gvisor_test

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/hutchbox/hutch/internal/datadir"
	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/runtime/contract"
	"github.com/hutchbox/hutch/internal/runtime/gvisor"
	"github.com/hutchbox/hutch/internal/runtime/hostside"
	"github.com/hutchbox/hutch/internal/sandbox"
)

// openWith opens a runtime whose programs are these texts. It can start nothing.
func openWith(t *testing.T, data datadir.Dir, runtime, guest string) (*gvisor.Runtime, error) {
	opts := options(t, data)
	opts.Settings.Programs = t.TempDir()
	err := errors.Join(
		os.WriteFile(filepath.Join(opts.Settings.Programs, "hutch-gvisor"), []byte(runtime), 0o755),
		os.WriteFile(filepath.Join(opts.Settings.Programs, "hutch-guest"), []byte(guest), 0o755),
	)
	if err != nil {
		return nil, err
	}
	return gvisor.Open(t.Context(), opts)
}

func kept(t *testing.T, data datadir.Dir) (ids []string) {
	entries, err := os.ReadDir(data.Runtimes())
	must(t, err)
	for _, entry := range entries {
		ids = append(ids, entry.Name())
	}
	return ids
}

func TestABuildIsKeptWhileAnyoneNeedsIt(t *testing.T) {
	data, err := datadir.Open(t.TempDir())
	must(t, err)
	open := func(runtime, guest string) *gvisor.Runtime {
		r, err := openWith(t, data, runtime, guest)
		must(t, err)
		t.Cleanup(func() { must(t, r.Close()) })
		return r
	}
	current, elsewhere, saved, unused := open("a", "b"), open("a", "c"), open("c", "b"), open("ab", "")
	must(t, errors.Join(saved.Close(), unused.Close()))
	if again := open("a", "b"); again.Build() != current.Build() || len(kept(t, data)) != 4 {
		t.Fatalf("the same programs are builds %s and %s, among %v", current.Build(), again.Build(), kept(t, data))
	}
	must(t, os.Mkdir(filepath.Join(data.Runtimes(), ".gvisor-interrupted"), 0o700))

	must(t, current.Collect(t.Context(), []string{saved.Build()}))
	want := []string{current.Build(), elsewhere.Build(), saved.Build()}
	if slices.Sort(want); !slices.Equal(kept(t, data), want) {
		t.Errorf("kept %v, want %v", kept(t, data), want)
	}
	for build, kind := range map[string]fault.Kind{elsewhere.Build(): fault.Conflict, unused.Build(): fault.NotFound, "..": fault.NotFound} {
		if err := gvisor.Retire(data, build); fault.KindOf(err) != kind {
			t.Errorf("retiring %s: %v", build, err)
		}
	}
	must(t, gvisor.Retire(data, saved.Build()))
	if builds, err := gvisor.Builds(data); err != nil || len(builds) != 2 || !builds[0].InUse || !builds[1].InUse {
		t.Errorf("listed %+v (%v)", builds, err)
	}
}

func TestProcessesInstallAndCollectSideBySide(t *testing.T) {
	data, err := datadir.Open(t.TempDir())
	must(t, err)
	var all errgroup.Group
	for i := range 16 {
		all.Go(func() error {
			r, err := openWith(t, data, "runtime", strings.Repeat("guest", i%2))
			if err != nil {
				return err
			}
			err = r.Collect(t.Context(), nil)
			_, missing := os.Stat(filepath.Join(data.Runtimes(), r.Build(), "hutch-gvisor"))
			return errors.Join(err, missing, r.Close())
		})
	}
	must(t, all.Wait())
}

func TestMissingOrBrokenProgramsAreNamed(t *testing.T) {
	data, err := datadir.Open(t.TempDir())
	must(t, err)
	opts := options(t, data)
	opts.Settings.Programs = t.TempDir()
	if _, err := gvisor.Open(t.Context(), opts); err == nil || !strings.Contains(err.Error(), "--runtime-programs") {
		t.Errorf("opening without programs: %v", err)
	}
	if !slices.ContainsFunc(gvisor.Check(t.Context(), opts.Settings), func(f hostside.Finding) bool {
		return strings.Contains(f.Problem, "hutch-gvisor") && strings.Contains(f.Fix, "beside hutch")
	}) {
		t.Error("doctor missed that the programs are missing")
	}

	broken := tier()
	broken.Open = func(_ testing.TB, data datadir.Dir) sandbox.Runtime {
		r, err := openWith(t, data, "not a program", "")
		must(t, err)
		return r
	}
	r := contract.NewRig(t, broken)
	if _, err := r.Start(r.Spec()); err == nil || !strings.Contains(err.Error(), "hutch doctor") {
		t.Errorf("starting on a broken program: %v", err)
	}
}
