package saves

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/hutchbox/hutch/internal/fault"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T) *Store {
	t.Helper()
	s, err := Open(t.TempDir(), 0)
	must(t, err)
	return s
}

func begin(t *testing.T, s *Store, id string) *Draft {
	t.Helper()
	d, err := s.Begin(id, 100)
	must(t, err)
	must(t, os.WriteFile(filepath.Join(d.Dir, "memory"), []byte("the pages"), 0o644))
	must(t, os.WriteFile(filepath.Join(d.Dir, "files"), []byte("the files"), 0o644))
	return d
}

func write(t *testing.T, s *Store, id string) Sealed {
	t.Helper()
	d := begin(t, s, id)
	sealed, err := d.Seal(t.Context())
	must(t, err)
	must(t, d.Close())
	return sealed
}

func everything(string) bool { return true }

func TestSealedSaveIsPrivateAndVerifies(t *testing.T) {
	s := open(t)
	sealed := write(t, s, "a")
	held := s.Hold("a")
	got, err := held.Verify(t.Context(), sealed.Digest, everything)
	if err != nil || got != sealed || got.Size != 18 {
		t.Fatalf("verified as %+v, %v; sealed as %+v", got, err, sealed)
	}
	must(t, filepath.WalkDir(held.Dir, func(path string, entry fs.DirEntry, _ error) error {
		info, err := entry.Info()
		if err == nil && info.Mode().Perm()&0o077 != 0 {
			t.Errorf("%s has mode %s", path, info.Mode())
		}
		return err
	}))
}

func TestDamageIsRefusedByName(t *testing.T) {
	replace := func(name, old, text string) func(string) error {
		return func(dir string) error {
			was, err := os.ReadFile(filepath.Join(dir, name))
			return errors.Join(err, os.WriteFile(filepath.Join(dir, name), []byte(strings.Replace(string(was), old, text, 1)), 0o600))
		}
	}
	swap := func(put func(path string) error) func(string) error {
		return func(dir string) error {
			path := filepath.Join(dir, "memory")
			return errors.Join(os.Rename(path, path+".was"), put(path))
		}
	}
	for _, c := range []struct {
		name, want string
		damage     func(dir string) error
	}{
		{"cut", "memory is truncated to 4 of its 9 bytes", replace("memory", "pages", "")},
		{"changed", "memory was altered", replace("memory", "pages", "PAGES")},
		{"longer", "memory was altered", replace("memory", "pages", "pages!")},
		{"gone", "memory is missing", swap(func(string) error { return nil })},
		{"link", "memory is no longer a regular file", swap(func(path string) error { return os.Symlink(path+".was", path) })},
		{"fifo", "memory is no longer a regular file", swap(func(path string) error { return syscall.Mkfifo(path, 0o600) })},
		{"manifest", "manifest.json was altered", replace(manifestName, `"size":9`, `"size":4`)},
		{"newer", "upgrade hutch", replace(manifestName, `"format":1`, `"format":3`)},
		{"nothing left", "manifest.json is missing", os.RemoveAll},
	} {
		t.Run(c.name, func(t *testing.T) {
			s := open(t)
			sealed := write(t, s, "a")
			held := s.Hold("a")
			must(t, c.damage(held.Dir))
			_, err := held.Verify(t.Context(), sealed.Digest, everything)
			if fault.KindOf(err) != fault.Damaged || !strings.Contains(err.Error(), c.want) {
				t.Fatalf("got %v, want %q", err, c.want)
			}
			_, err = held.Verify(t.Context(), sealed.Digest, func(name string) bool { return name == "files" })
			if intact := strings.HasPrefix(c.want, "memory"); intact != (err == nil) {
				t.Fatalf("the other file alone: %v", err)
			}
		})
	}
}

func TestRemovalWaitsForHolders(t *testing.T) {
	s := open(t)
	sealed := write(t, s, "a")
	held := s.Hold("a")
	must(t, s.Remove("a"))
	_, err := held.Verify(t.Context(), sealed.Digest, everything)
	must(t, err)
	must(t, held.Release())
	if _, err := os.Stat(held.Dir); !errors.Is(err, fs.ErrNotExist) {
		t.Fatalf("after the last release: %v", err)
	}
}

func TestSaveIsNotGarbageUntilItCouldBeRecorded(t *testing.T) {
	s := open(t)
	d := begin(t, s, "a")
	unheld := func() int {
		found, err := s.Unheld()
		must(t, err)
		return len(found)
	}
	_, err := d.Seal(t.Context())
	must(t, err)
	if unheld() != 0 {
		t.Fatal("listed before its writer was done")
	}
	must(t, d.Close())
	if unheld() != 1 {
		t.Fatal("not listed afterwards")
	}
}

func TestOpenRemovesDraftsOnly(t *testing.T) {
	s := open(t)
	write(t, s, "whole")
	begin(t, s, "half")
	_, err := Open(s.root, 0)
	must(t, err)
	entries, err := os.ReadDir(s.root)
	if err != nil || len(entries) != 1 || entries[0].Name() != "whole" {
		t.Fatalf("left %v, %v", entries, err)
	}
}

func TestDraftsShareTheFreeSpace(t *testing.T) {
	s := open(t)
	free, err := s.Free()
	must(t, err)
	first, err := s.Begin("a", free*2/3)
	must(t, err)
	if _, err := s.Begin("b", free*2/3); fault.KindOf(err) != fault.NoSpace {
		t.Fatalf("a second draft: %v", err)
	}
	must(t, first.Close())
	_, err = s.Begin("b", free*2/3)
	must(t, err)
}

func TestLargeFileIsCheckedToItsLastByte(t *testing.T) {
	s := open(t)
	d := begin(t, s, "a")
	const length = largestWhole + 5
	must(t, os.Truncate(filepath.Join(d.Dir, "memory"), length))
	sealed, err := d.Seal(t.Context())
	must(t, err)
	held := s.Hold("a")
	memory, err := os.OpenFile(filepath.Join(held.Dir, "memory"), os.O_WRONLY, 0)
	must(t, err)
	defer memory.Close()
	for _, at := range []int64{largestWhole - 1, length - 1} {
		for _, value := range []byte{1, 0} {
			_, err := memory.WriteAt([]byte{value}, at)
			must(t, err)
			if _, err := held.Verify(t.Context(), sealed.Digest, everything); (err == nil) != (value == 0) {
				t.Errorf("with %d at byte %d: %v", value, at, err)
			}
		}
	}
}
