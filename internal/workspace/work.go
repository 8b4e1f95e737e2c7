package workspace

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/gofrs/flock"
	"github.com/google/renameio/v2"

	"github.com/hutchbox/hutch/internal/datadir"
	"github.com/hutchbox/hutch/internal/lazyregexp"
)

// Format is the version of a work's folder.
const Format = 1

// The parts of a work's folder.
const (
	recordFile  = "work.json"
	reviewFile  = "review.json"
	journalFile = "applying.json"
	layerDir    = "layer"
	upperDir    = "layer/upper"
	maskDir     = "mask"
	historyDir  = "history"
	overlayDir  = "layer/work"
	contentsDir = "contents"
	scratchDir  = "scratch"
	keptDir     = "sandbox"
	// runLock is held while a sandbox uses the work, and editLock while its
	// record or the user's folder is being changed. They are taken in that order.
	runLock  = "run.lock"
	editLock = "edit.lock"
)

// Work is what sandboxes have done to one folder under one name.
type Work struct {
	dir string
	record
	// running is set from Begin to End.
	running *flock.Flock
	// syncRecord is set by saveFirst.
	syncRecord func()
	// quarantines last for one edit, as the scratch folder does.
	quarantines map[Path]quarantined
}

// record is the stored form of a Work.
type record struct {
	Format int    `json:"format"`
	Name   string `json:"name"`
	// Named is set if the user chose the name. Such work stays until discarded.
	Named bool `json:"named,omitempty"`
	// Folder is the absolute path of the user's folder.
	Folder Path `json:"folder"`
	// Image is the root image that the kept sandbox needs.
	Image string `json:"image,omitempty"`
	// Started is when the latest run began, and Since, for each path that an
	// earlier run changed, when that one did.
	Started time.Time         `json:"started"`
	Since   byPath[time.Time] `json:"since,omitempty"`
	// Hidden includes what was hidden when an earlier run changed it.
	Hidden []Hidden     `json:"hidden,omitempty"`
	Repos  []storedRepo `json:"repos,omitempty"`
	// Applied is what apply last wrote to each path, and Returned the tip that it
	// last gave each branch.
	Applied  byPath[Entry]  `json:"applied,omitempty"`
	Returned byPath[string] `json:"returned,omitempty"`
}

type storedRepo struct {
	Path         Path   `json:"path"`
	ObjectFormat string `json:"objectFormat"`
	// Objects is the absolute path of the user's object store.
	Objects Path `json:"objects"`
}

var validName = lazyregexp.New(`^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$`)

// CheckName refuses a name that could not be part of a path or a branch.
func CheckName(name string) error {
	if !validName.MatchString(name) {
		return fmt.Errorf("%q cannot name a run; use up to 64 letters, digits, '-' and '_'", name)
	}
	return nil
}

func workDir(data datadir.Dir, root, name string) string {
	sum := sha256.Sum256([]byte(root))
	return filepath.Join(data.Work(), fmt.Sprintf("%s-%x", name, sum[:6]))
}

// List returns all the work in a data directory, newest first. It fails if any
// cannot be read, since a caller may be deciding what is garbage.
func List(data datadir.Dir) (all []*Work, err error) {
	entries, err := os.ReadDir(data.Work())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		w := &Work{dir: filepath.Join(data.Work(), entry.Name())}
		if loadErr := w.load(); loadErr == nil {
			all = append(all, w)
		} else if !absent(loadErr) {
			err = errors.Join(err, loadErr)
		}
	}
	slices.SortFunc(all, func(a, b *Work) int { return b.Started.Compare(a.Started) })
	return all, err
}

// Root is the user's folder.
func (w *Work) Root() string { return string(w.Folder) }

// KeptDir is a folder in which a named run keeps its sandbox for the next.
func (w *Work) KeptDir() string { return w.path(keptDir) }

func (w *Work) path(names ...string) string {
	return filepath.Join(append([]string{w.dir}, names...)...)
}

func (w *Work) load() error {
	var r record
	err := w.readJSON(recordFile, &r)
	if r.Format > Format {
		return fmt.Errorf("%s has format %d and this hutch reads up to %d; upgrade hutch", w.dir, r.Format, Format)
	}
	if err == nil {
		w.record = r
	}
	return err
}

func (w *Work) readJSON(name string, v any) error {
	text, err := os.ReadFile(w.path(name))
	if err != nil {
		return err
	}
	if len(text) == 0 && name == recordFile {
		return fs.ErrNotExist // power was lost as the run began; see saveFirst
	}
	if err := json.Unmarshal(text, v); err != nil {
		return fmt.Errorf("reading %s: %w", w.path(name), err)
	}
	return nil
}

func (w *Work) writeJSON(name string, v any) error {
	text, err := json.Marshal(v)
	if err != nil {
		return err
	}
	return renameio.WriteFile(w.path(name), text, 0o600, renameio.WithTempDir(w.dir))
}

func (w *Work) save() error { return w.writeJSON(recordFile, w.record) }

// syncAfter is how long a new record may stay in memory alone.
const syncAfter = 500 * time.Millisecond

// saveFirst stores a new record without waiting for the disk, which a short run
// that changes nothing never needs. It gets there after syncAfter, or at End.
func (w *Work) saveFirst() error {
	text, err := json.Marshal(w.record)
	if err == nil {
		err = os.WriteFile(w.path(recordFile+".new"), text, 0o600)
	}
	if err == nil {
		err = os.Rename(w.path(recordFile+".new"), w.path(recordFile))
	}
	if err != nil {
		return err
	}
	w.syncRecord = sync.OnceFunc(func() {
		if file, err := os.Open(w.path(recordFile)); err == nil {
			_, _ = file.Sync(), file.Close() // the kernel writes it soon in any case
		}
	})
	time.AfterFunc(syncAfter, w.syncRecord)
	return nil
}

// edit runs f on the present record, with no other command at work on it.
func (w *Work) edit(f func() error) error {
	lock := flock.New(w.path(editLock))
	err := lock.Lock()
	if err == nil {
		defer func() { _ = lock.Unlock() }()
		err = w.load()
	}
	if absent(err) {
		return fmt.Errorf("the work of run %s has been discarded", w.Name)
	} else if err != nil {
		return err
	}
	w.quarantines = map[Path]quarantined{}
	defer func() { _ = os.RemoveAll(w.path(scratchDir)) }()
	return f()
}

// Running reports whether a sandbox is using the work.
func (w *Work) Running() bool {
	lock := flock.New(w.path(runLock))
	free, err := lock.TryRLock()
	_ = lock.Unlock()
	return err == nil && !free
}

// PinImage keeps a root image from being collected while the work exists.
func (w *Work) PinImage(name string) error {
	return w.edit(func() error {
		w.Image = name
		return w.save()
	})
}

// Discard deletes the work. What was applied stays applied.
func (w *Work) Discard() error {
	if w.running == nil {
		if err := w.hold(); err != nil {
			return err
		}
	}
	defer w.End()
	return w.edit(func() error {
		if w.Interrupted() {
			return errInterrupted(w.Name)
		}
		// Without its record the rest is garbage, which Sweep finishes removing.
		if err := os.Remove(w.path(recordFile)); err != nil {
			return err
		}
		return removeTree(w.dir)
	})
}

// Sweep removes the folders that a killed command left with no record.
func Sweep(data datadir.Dir) (err error) {
	entries, _ := os.ReadDir(data.Work())
	for _, entry := range entries {
		w := &Work{dir: filepath.Join(data.Work(), entry.Name())}
		info, statErr := entry.Info()
		if statErr == nil && time.Since(info.ModTime()) > time.Minute && absent(w.load()) && w.hold() == nil {
			if absent(w.load()) {
				err = errors.Join(err, removeTree(w.dir))
			}
			w.End()
		}
	}
	return err
}
