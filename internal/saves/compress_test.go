package saves

import (
	"bytes"
	"crypto/rand"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/hutchbox/hutch/internal/fault"
)

var pages = bytes.Repeat([]byte("a page of memory"), 1<<16)

// compressed returns a save whose "memory" has been compressed.
func compressed(t *testing.T) (*Held, Sealed) {
	t.Helper()
	s := open(t)
	d := begin(t, s, "a")
	noise := make([]byte, 1<<20)
	_, _ = rand.Read(noise)
	must(t, os.WriteFile(filepath.Join(d.Dir, "memory"), pages, 0o600))
	must(t, os.WriteFile(filepath.Join(d.Dir, "noise"), noise, 0o600))
	sealed, err := d.Seal(t.Context())
	must(t, err)
	must(t, d.Close())
	held := s.Hold("a")
	for range 2 {
		dropOriginals, err := held.Compress(t.Context(), sealed.Digest)
		must(t, err)
		must(t, dropOriginals())
	}
	return held, sealed
}

func TestCompressedSaveComesBackWhole(t *testing.T) {
	held, sealed := compressed(t)
	entries, err := os.ReadDir(held.Dir)
	must(t, err)
	var names []string
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	if want := []string{"files", "manifest.json", "memory.zst", "noise"}; !slices.Equal(names, want) {
		t.Fatalf("the save holds %q, want %q", names, want)
	}
	memory := filepath.Join(held.Dir, "memory")
	for range 2 {
		_, err := held.Verify(t.Context(), sealed.Digest, everything)
		must(t, err)
		if got, _ := os.ReadFile(memory); !bytes.Equal(got, pages) {
			t.Fatalf("%d bytes came back, and not the right ones", len(got))
		}
		must(t, os.Truncate(memory, 100)) // as a loss of power may leave it
	}
}

func TestDamagedCompressedFileIsRefusedByName(t *testing.T) {
	held, sealed := compressed(t)
	must(t, os.Truncate(filepath.Join(held.Dir, "memory.zst"), 40))
	_, err := held.Verify(t.Context(), sealed.Digest, everything)
	if fault.KindOf(err) != fault.Damaged || !strings.Contains(err.Error(), "memory") {
		t.Errorf("got %v", err)
	}
	_, err = held.Verify(t.Context(), sealed.Digest, func(name string) bool { return name == "files" })
	must(t, err)
}

func TestAlteredFileIsNotCompressed(t *testing.T) {
	held, sealed := compressed(t)
	must(t, os.WriteFile(filepath.Join(held.Dir, "memory"), bytes.ToUpper(pages), 0o600))
	if _, err := held.Compress(t.Context(), sealed.Digest); fault.KindOf(err) != fault.Damaged {
		t.Errorf("got %v", err)
	}
	_, err := held.Verify(t.Context(), sealed.Digest, everything)
	must(t, err) // the good copy was kept
}
