package repopolicy

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"

	"github.com/hutchbox/hutch/internal/datadir"
)

// Trust is what the user has said of a file.
type Trust int

// The states of trust.
const (
	Untrusted Trust = iota
	// Changed is as Untrusted, but the user trusted other content there.
	Changed
	Trusted
)

// record is the file in the data directory that would make one content trusted.
type record struct{ path, text string }

func newRecord(data datadir.Dir, root string, content []byte) record {
	return record{
		path: data.Path("trust", fmt.Sprintf("%x", sha256.Sum256([]byte(root)))),
		text: fmt.Sprintf("sha256:%x %q\n", sha256.Sum256(content), root),
	}
}

func (r record) trust() Trust {
	switch text, err := os.ReadFile(r.path); {
	case err != nil:
		return Untrusted
	case string(text) != r.text:
		return Changed
	}
	return Trusted
}

// Grant trusts the content that was read, whatever the file holds by now.
func (f *File) Grant() error {
	dir := filepath.Dir(f.record.path)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	return renameio.WriteFile(f.record.path, []byte(f.record.text), 0o600, renameio.WithTempDir(dir))
}

// Revoke ends the trust in root's file, if there was any.
func Revoke(data datadir.Dir, root string) error {
	if err := os.Remove(newRecord(data, root, nil).path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
