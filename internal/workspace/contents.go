package workspace

import (
	"errors"
	"os"
	"path/filepath"
)

// contents is a folder of frozen files and link targets, named by digest.
type contents string

func (w *Work) contents() contents { return contents(w.path(contentsDir)) }

func (c contents) path(e Entry) string { return filepath.Join(string(c), e.Digest) }

// take reads p once, and keeps exactly what the returned entry describes.
func (c contents) take(root *os.Root, p Path) (Entry, error) {
	if err := os.MkdirAll(string(c), 0o700); err != nil {
		return Entry{}, err
	}
	if info, _ := lstat(root, p); info != nil && info.Size() <= maxFileSize {
		if err := checkRoom(string(c), info.Size()); err != nil {
			return Entry{}, err
		}
	}
	f, err := os.CreateTemp(string(c), "taking")
	if err != nil {
		return Entry{}, err
	}
	e, err := readEntry(root, p, f)
	if err = errors.Join(err, f.Close()); err != nil || e.Digest == "" {
		return e, errors.Join(err, os.Remove(f.Name()))
	}
	return e, os.Rename(f.Name(), c.path(e))
}

// keepOnly removes all but the new contents of changes.
func (c contents) keepOnly(changes []Change) error {
	needed := map[string]bool{}
	for _, change := range changes {
		needed[change.New.Digest] = true
	}
	entries, _ := os.ReadDir(string(c))
	var err error
	for _, entry := range entries {
		if !needed[entry.Name()] {
			err = errors.Join(err, os.Remove(filepath.Join(string(c), entry.Name())))
		}
	}
	return err
}
