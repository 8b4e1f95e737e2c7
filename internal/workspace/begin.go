package workspace

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/gofrs/flock"

	"github.com/hutchbox/hutch/internal/datadir"
	"github.com/hutchbox/hutch/internal/ids"
)

// View is what to mount for a sandbox.
type View struct {
	// Root is the user's folder, which is the lowest layer, and the path at which
	// the sandbox sees the overlay.
	Root string
	// Masks lie over Root, topmost first. Layer holds the overlay's "upper" and "work".
	Masks []string
	Layer string
	// Objects are git's object stores, to be mounted read-only.
	Objects []Borrowed
	// Hidden is what exists in Root and is not shown.
	Hidden []Hidden
}

// Borrowed is a host directory and where the sandbox expects it.
type Borrowed struct{ Host, Guest string }

// Begin starts a run on root, which FindRoot returned. It picks up the work of
// that name if there is any; an empty name gets a new one. The caller ends the
// run with End or Discard.
func Begin(ctx context.Context, data datadir.Dir, root, name string, visibility Visibility) (*Work, View, error) {
	w := &Work{record: record{Format: Format, Name: name, Named: name != "", Folder: Path(root)}}
	if name == "" {
		w.Name = ids.New("")[:6]
	}
	if err := errors.Join(CheckName(w.Name), visibility.check()); err != nil {
		return nil, View{}, err
	}
	w.dir = workDir(data, root, w.Name)
	if err := os.MkdirAll(w.dir, 0o700); err != nil {
		return nil, View{}, err
	}
	if err := w.hold(); err != nil {
		return nil, View{}, err
	}
	var view View
	lay := func(save func() error) (err error) {
		if view, err = w.layOut(ctx, visibility); err != nil {
			return err
		}
		return save()
	}
	err := w.load()
	if absent(err) {
		if err = errors.Join(removeTree(w.path(layerDir)), removeTree(w.path(historyDir))); err == nil {
			err = lay(w.saveFirst)
		}
		if err != nil {
			err = errors.Join(err, removeTree(w.dir))
		}
	} else if err == nil {
		err = w.edit(func() error {
			if err := w.catchUp(ctx); err != nil {
				return err
			}
			return lay(w.save)
		})
	}
	if err != nil {
		w.End()
		return nil, View{}, err
	}
	return w, view, nil
}

func (w *Work) hold() error {
	// Running takes the lock for an instant.
	ctx, cancel := context.WithTimeout(context.Background(), 200*time.Millisecond)
	defer cancel()
	lock := flock.New(w.path(runLock))
	if _, err := lock.TryLockContext(ctx, 5*time.Millisecond); errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("run %s is in progress; end it first, or join it with `hutch shell %[1]s`", w.Name)
	} else if err != nil {
		return err
	}
	w.running = lock
	return nil
}

// End says that no sandbox uses the work any more.
func (w *Work) End() {
	if w.syncRecord != nil {
		w.syncRecord()
	}
	if w.running != nil {
		_ = w.running.Unlock()
		w.running = nil
	}
}

// catchUp readies earlier work for another run. Files that the user has taken
// are dropped from it, so that the sandbox sees the user's later edits to them.
func (w *Work) catchUp(ctx context.Context) error {
	if w.Interrupted() {
		return errInterrupted(w.Name)
	}
	sc, err := w.scan(ctx, nil, false)
	if err != nil {
		return err
	}
	defer sc.close()
	since := map[Path]time.Time{}
	for _, c := range sc.Changes {
		since[c.Path] = w.since(c.Path)
	}
	for _, p := range slices.Concat(sc.Ignored, sc.Emptied) {
		since[p] = w.since(p)
	}
	for _, p := range sc.redundant {
		if err := sc.upper.Remove(string(p)); err != nil {
			return err
		}
		delete(w.Applied, p)
	}
	w.Since, w.Named = since, true
	w.Hidden = slices.DeleteFunc(w.Hidden, func(h Hidden) bool { return !covers(sc.upper, h.Path) })
	return errors.Join(os.RemoveAll(w.path(reviewFile)), os.RemoveAll(w.path(contentsDir)), w.dropIdleHistory(sc.upper))
}

// covers reports whether the upper directory has its own idea of p.
func covers(upper *os.Root, p Path) bool {
	for at := range p.upwards {
		info, err := lstat(upper, at)
		if err != nil || info != nil && (at == p || !info.IsDir()) {
			return true
		}
		if _, opaque, _ := readNames(upper, at); opaque {
			return true
		}
	}
	return false
}

// dropIdleHistory removes each stand-in for .git in which the sandbox only
// looked, so that it is made again from the user's present history.
func (w *Work) dropIdleHistory(upper *os.Root) (err error) {
	w.Repos = slices.DeleteFunc(w.Repos, func(r storedRepo) bool {
		dir := r.Path.join(gitName)
		names, _, readErr := readNames(upper, dir)
		if readErr != nil && !absent(readErr) || slices.ContainsFunc(names, func(name string) bool { return name != "index" && name != "index.lock" }) {
			return false
		}
		if info, _ := lstat(upper, dir); info != nil {
			err = errors.Join(err, upper.RemoveAll(string(dir)))
		}
		err = errors.Join(err, os.RemoveAll(w.path(historyDir, string(dir))))
		for above := range r.Path.upwards {
			_ = os.Remove(w.path(historyDir, string(above))) // if it is empty now
		}
		return true
	})
	return err
}

// layOut makes the layers and fills in the record.
func (w *Work) layOut(ctx context.Context, visibility Visibility) (View, error) {
	s := survey{root: w.Root(), visibility: visibility}
	if err := s.run(ctx); err != nil {
		return View{}, err
	}
	view := View{
		Root: w.Root(), Masks: []string{w.path(maskDir), w.path(historyDir)},
		Layer: w.path(layerDir), Hidden: s.hidden,
	}
	if err := removeTree(w.path(maskDir)); err != nil {
		return View{}, err
	}
	for _, dir := range append([]string{view.Layer, w.path(upperDir), w.path(overlayDir)}, view.Masks...) {
		if err := mirrorDir(dir, w.Root()); err != nil && !errors.Is(err, os.ErrExist) {
			return View{}, err
		}
	}
	hidden := slices.Concat(s.hidden, s.futureSecrets())
	for _, h := range hidden {
		if err := (mask{w.path(maskDir), w.Root()}).hide(h.Path); err != nil {
			return View{}, err
		}
	}
	if err := w.layHistory(ctx, &s); err != nil {
		return View{}, err
	}
	for _, r := range w.Repos {
		if !slices.ContainsFunc(s.hidden, func(h Hidden) bool { return r.Path.join(gitName).Within(h.Path) }) {
			view.Objects = append(view.Objects, r.stores()...)
		}
	}
	slices.SortFunc(view.Objects, func(a, b Borrowed) int { return strings.Compare(a.Guest, b.Guest) })
	view.Objects = slices.Compact(view.Objects)
	w.Hidden, w.Started = append(w.Hidden, hidden...), time.Now()
	return view, nil
}

func (w *Work) layHistory(ctx context.Context, s *survey) error {
	for _, r := range s.repos {
		if slices.ContainsFunc(w.Repos, func(kept storedRepo) bool { return kept.Path == r.path }) {
			continue
		}
		stored := storedRepo{Path: r.path, ObjectFormat: r.objectFormat, Objects: Path(filepath.Join(r.commonDir, "objects"))}
		if err := os.RemoveAll(w.path(historyDir, string(r.path), gitName)); err != nil {
			return err
		}
		if err := (mask{w.path(historyDir), w.Root()}).standIn(ctx, r, stored.guestObjects(), s.hidden); err != nil {
			return err
		}
		w.Repos = append(w.Repos, stored)
	}
	return nil
}

// guestObjects is where a sandbox finds the user's objects. They are mounted
// beside the overlay, not beneath it, so that git gc on the host does no harm.
func (r storedRepo) guestObjects() string {
	sum := sha256.Sum256([]byte(r.Path))
	return fmt.Sprintf("/var/lib/hutch/objects/%x", sum[:6])
}

// stores lists the repository's object store and those that it borrows from.
func (r storedRepo) stores() []Borrowed {
	objects, err := os.OpenRoot(string(r.Objects))
	if err != nil {
		return nil
	}
	defer objects.Close()
	stores := []Borrowed{{Host: string(r.Objects), Guest: r.guestObjects()}}
	f, _, err := openRegular(objects, "info/alternates")
	if err != nil {
		return stores
	}
	defer f.Close()
	text, _ := io.ReadAll(io.LimitReader(f, 4096))
	for line := range strings.Lines(string(text)) {
		dir := filepath.Clean(strings.TrimSpace(line))
		resolved, err := filepath.EvalSymlinks(dir)
		if _, packErr := os.Stat(filepath.Join(dir, "pack")); err == nil && packErr == nil && filepath.IsAbs(dir) && filepath.Base(resolved) == "objects" {
			stores = append(stores, Borrowed{Host: resolved, Guest: dir})
		}
	}
	return stores
}

// since is when the run that first changed p began.
func (w *Work) since(p Path) time.Time {
	for at := range p.upwards {
		if t, ok := w.Since[at]; ok {
			return t
		}
	}
	return w.Started
}
