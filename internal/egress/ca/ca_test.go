//nolint:errcheck // tests assert on what arrives, and many writes here are meant to fail
package ca_test

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/hutchbox/hutch/internal/egress/ca"
)

func TestRacingFirstUsesGetOneAuthorityWithAPrivateKey(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "keys")
	certificates := make([][]byte, 8)
	var racers sync.WaitGroup
	for i := range certificates {
		racers.Go(func() {
			authority, err := ca.Open(dir)
			if err != nil {
				t.Error(err)
				return
			}
			certificates[i] = authority.PEM()
		})
	}
	racers.Wait()
	for _, certificate := range certificates {
		if !bytes.Equal(certificate, certificates[0]) {
			t.Error("two authorities were made")
		}
	}
	files, _ := os.ReadDir(dir)
	if info, err := os.Stat(filepath.Join(dir, ca.File)); err != nil || info.Mode() != 0o600 || len(files) != 1 {
		t.Errorf("the directory holds %v: %v, %v", files, info, err)
	}
}

func TestADamagedAuthorityIsRefusedAndKept(t *testing.T) {
	path := filepath.Join(t.TempDir(), ca.File)
	os.WriteFile(path, []byte("half"), 0o600)
	_, err := ca.Open(filepath.Dir(path))
	if kept, _ := os.ReadFile(path); err == nil || !strings.Contains(err.Error(), "backup") || string(kept) != "half" {
		t.Errorf("got %v, and the file holds %q", err, kept)
	}
}
