package agent

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"

	"github.com/hutchbox/hutch/internal/datadir"
	"github.com/hutchbox/hutch/internal/share/folder"
)

// Caps on each folder of history.
const (
	MaxHistoryBytes = 4 << 30
	MaxHistoryFiles = 200_000
)

// History is the conversations that agents have had in one repository.
//
// Sandboxes write it, so it is hostile. It lies in hutch's data directory, where
// the host's own agents never look, and nothing on the host opens its files.
type History struct{ dir string }

// HistoryOf returns the history of the workspace at root.
func HistoryOf(data datadir.Dir, root string) History {
	return History{data.Path("history", fmt.Sprintf("%.12x", sha256.Sum256([]byte(root))))}
}

// Volume returns the volume for one of a profile's History folders, which it
// makes if need be.
func (h History) Volume(agent, name string) (string, error) {
	volume := filepath.Join(h.dir, agent, url.PathEscape(name))
	if _, err := os.Stat(volume); err == nil {
		return volume, nil
	}
	if err := os.MkdirAll(filepath.Dir(volume), 0o700); err != nil {
		return "", err
	}
	drafts, err := os.MkdirTemp(filepath.Dir(volume), "draft-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(drafts)
	draft := filepath.Join(drafts, "volume")
	if err := folder.MakeVolume(draft); err != nil {
		return "", err
	}
	if err := os.Rename(draft, volume); err != nil && !errors.Is(err, os.ErrExist) {
		return "", err
	}
	return volume, nil
}

// Forget deletes one agent's history, or with no name all of it, and reports
// whether there was any.
func (h History) Forget(agent string) (bool, error) {
	if agent != "" && !profileName().MatchString(agent) {
		return false, nil
	}
	dir := filepath.Join(h.dir, agent)
	if _, err := os.Stat(dir); errors.Is(err, os.ErrNotExist) {
		return false, nil
	}
	return true, os.RemoveAll(dir)
}
