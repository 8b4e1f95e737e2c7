package datadir

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/gofrs/flock"

	"github.com/hutchbox/hutch/internal/ids"
)

const (
	runLock = "lock"
	runInfo = "run.json"
)

// RunInfo is how to reach a command that works without a server.
type RunInfo struct {
	Name string `json:"name"`
	// Socket serves the HTTP API, and Key is an admin key for it.
	Socket string `json:"socket"`
	Key    string `json:"key"`
}

// Run is a folder under Runs, locked by the process that uses it.
type Run struct {
	Path string
	lock *flock.Flock
}

// NewRun makes and locks a folder.
func (d Dir) NewRun() (*Run, error) {
	if err := os.MkdirAll(d.Runs(), 0o700); err != nil {
		return nil, err
	}
	gate, err := d.lockRuns()
	if err != nil {
		return nil, err
	}
	defer func() { _ = gate.Unlock() }()
	path := filepath.Join(d.Runs(), ids.New("")[:10])
	if err := os.Mkdir(path, 0o700); err != nil {
		return nil, err
	}
	run := &Run{Path: path, lock: flock.New(filepath.Join(path, runLock))}
	if err := run.lock.Lock(); err != nil {
		return nil, errors.Join(err, os.RemoveAll(path))
	}
	return run, nil
}

// lockRuns keeps a look at the runs' locks from meeting a folder that is made
// but not yet locked, or another such look.
func (d Dir) lockRuns() (*flock.Flock, error) {
	gate := flock.New(d.Path("runs.lock"))
	if err := gate.Lock(); err != nil {
		return nil, fmt.Errorf("cannot lock %s: %w", d.Runs(), err)
	}
	return gate, nil
}

// Publish lets other commands find the run. It is not synced: it means nothing
// after a reboot.
func (r *Run) Publish(info RunInfo) error {
	text, err := json.Marshal(info)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(r.Path, runInfo), text, 0o600)
}

// Remove deletes the folder and releases it.
func (r *Run) Remove() error {
	return errors.Join(os.RemoveAll(r.Path), r.lock.Unlock())
}

// LiveRuns lists the runs in progress.
func (d Dir) LiveRuns() ([]RunInfo, error) {
	live, abandoned, err := d.scanRuns()
	for _, run := range abandoned {
		_ = run.lock.Unlock()
	}
	var infos []RunInfo
	for _, path := range live {
		var info RunInfo
		if readJSON(filepath.Join(path, runInfo), &info) == nil {
			infos = append(infos, info)
		}
	}
	return infos, err
}

// AbandonedRuns locks and returns the folders whose process has gone.
// The caller removes each.
func (d Dir) AbandonedRuns() ([]*Run, error) {
	_, abandoned, err := d.scanRuns()
	return abandoned, err
}

func (d Dir) scanRuns() (live []string, abandoned []*Run, err error) {
	if _, err := os.Stat(d.Runs()); errors.Is(err, fs.ErrNotExist) {
		return nil, nil, nil
	}
	gate, err := d.lockRuns()
	if err != nil {
		return nil, nil, err
	}
	defer func() { _ = gate.Unlock() }()
	entries, err := os.ReadDir(d.Runs())
	for _, entry := range entries {
		path := filepath.Join(d.Runs(), entry.Name())
		lock := flock.New(filepath.Join(path, runLock))
		switch free, err := lock.TryLock(); {
		case err != nil: // being removed
		case free:
			abandoned = append(abandoned, &Run{Path: path, lock: lock})
		default:
			live = append(live, path)
		}
	}
	return live, abandoned, err
}
