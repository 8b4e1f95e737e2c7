package verify

import (
	"bytes"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/hutchbox/hutch/internal/guestapi"
)

// searchSaves reports which canaries are in the saves of the private server.
func (t *trial) searchSaves(canaries ...string) map[string]bool {
	found := map[string]bool{}
	// Other checks' saves come and go meanwhile. The control shows that ours was read.
	_ = filepath.WalkDir(filepath.Join(t.runFolder(), "saves"), func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return nil
		}
		if file, err := os.Open(path); err == nil {
			defer file.Close()
			searchStream(file, canaries, found)
		}
		return t.ctx.Err()
	})
	return found
}

// searchStream reads in blocks that overlap, so that it misses none on a border.
func searchStream(r io.Reader, canaries []string, found map[string]bool) {
	const overlap = guestapi.CanaryLength - 1
	block := make([]byte, overlap+1<<20)
	for {
		n, err := io.ReadFull(r, block[overlap:])
		for _, canary := range canaries {
			found[canary] = found[canary] || bytes.Contains(block[:overlap+n], []byte(canary))
		}
		if err != nil {
			return
		}
		copy(block, block[n:])
	}
}
