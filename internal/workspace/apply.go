package workspace

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
)

// Choice says what Apply writes.
type Choice struct {
	// Paths is empty for everything, which includes the branches.
	Paths []Path
	// Consent is asked about each change that needs it. If it is nil, the answer is no.
	Consent func(Change) bool
	// SkipConflicts applies the rest, where otherwise a conflict stops everything.
	SkipConflicts bool
}

// Outcome is what Apply did, and what it left in the work.
type Outcome struct {
	Applied []Change
	// Branches have the names that they were given.
	Branches []Branch
	// Conflicts, Declined and Refused were chosen and not written.
	Conflicts, Declined, Refused []Change
	// Late changed in the sandbox after the review, or was not part of it.
	Late []Path
	// Ignored is as in Set.
	Ignored []Path
	// Finished is set if this completed an interrupted apply, and did no more.
	Finished bool
}

// ErrConflict means that nothing was written. The outcome lists the conflicts.
var ErrConflict = errors.New("nothing was applied, because it would overwrite your own changes")

// Apply writes the reviewed changes into the user's folder, or the present ones
// if there has been no review. If it is interrupted, the next call finishes it,
// or Undo takes it back.
func (w *Work) Apply(ctx context.Context, choice Choice) (out Outcome, err error) {
	err = w.edit(func() error {
		host, err := os.OpenRoot(w.Root())
		if err != nil {
			return err
		}
		defer host.Close()
		var j journal
		if err := w.readJSON(journalFile, &j); err == nil {
			out.Finished = true
		} else if !absent(err) {
			return err
		} else if j, err = w.prepare(ctx, host, choice, &out); err != nil {
			return err
		}
		return w.carryOut(ctx, host, j, &out)
	})
	return out, err
}

// prepare decides what to write, and stores all that is needed to finish or undo it.
func (w *Work) prepare(ctx context.Context, host *os.Root, choice Choice, out *Outcome) (journal, error) {
	set, err := w.toApply(ctx, choice.Paths, out)
	if err != nil {
		return journal{}, err
	}
	out.Ignored = set.Ignored
	refuseGitDirs(host, set.Changes)
	var changes []Change
	for _, c := range set.Changes {
		if c.Refused != "" {
			out.Refused = append(out.Refused, c)
			continue
		}
		now, err := w.contents().take(host, c.Path)
		if err != nil {
			return journal{}, err
		}
		if applied, ok := w.Applied[c.Path]; now == c.New || ok && applied == c.New {
			continue
		}
		if now != c.Old {
			c.Conflict = changedMeanwhile
		}
		if c.Conflict != "" {
			out.Conflicts = append(out.Conflicts, c)
		} else {
			changes = append(changes, c)
		}
	}
	if len(out.Conflicts) > 0 && !choice.SkipConflicts {
		return journal{}, ErrConflict
	}
	changes = slices.DeleteFunc(changes, func(c Change) bool {
		declined := c.Consent != "" && (choice.Consent == nil || !choice.Consent(c))
		if declined {
			out.Declined = append(out.Declined, c)
		}
		return declined
	})
	j, blocked := newJournal(host, changes, set)
	if out.Conflicts = append(out.Conflicts, blocked...); len(blocked) > 0 && !choice.SkipConflicts {
		return journal{}, ErrConflict
	}
	if err := syncDisk(w.dir); err != nil {
		return journal{}, err
	}
	return j, w.writeJSON(journalFile, j)
}

// toApply returns the chosen part of the review, or of the present set.
func (w *Work) toApply(ctx context.Context, paths []Path, out *Outcome) (Set, error) {
	now, err := w.gather(ctx, paths, true)
	if err != nil {
		return Set{}, err
	}
	set := now
	var review Set
	if err := w.readJSON(reviewFile, &review); err == nil {
		set = withoutLate(review, now, paths, out)
	} else if !absent(err) {
		return Set{}, err
	}
	for _, p := range paths {
		if !slices.ContainsFunc(slices.Concat(set.Changes, now.Changes), func(c Change) bool { return c.Path.Within(p) }) && p != top {
			return Set{}, fmt.Errorf("run %s did not change %s; `hutch diff %[1]s` lists what it did", w.Name, p)
		}
	}
	set.Branches = slices.DeleteFunc(set.Branches, func(b Branch) bool { return w.Returned[b.key()] == b.Tip })
	return set.Only(paths), nil
}

// withoutLate returns the review, and notes what has changed since.
func withoutLate(review, now Set, paths []Path, out *Outcome) Set {
	reviewed := map[Path]Entry{}
	for _, c := range review.Changes {
		reviewed[c.Path] = c.New
	}
	for _, c := range now.Changes {
		switch e, ok := reviewed[c.Path]; {
		case ok && e == c.New || !c.Path.chosenBy(paths):
		case !ok && c.Path.withinAny(review.Ignored) && c.Path.withinAny(paths):
			review.Changes = append(review.Changes, c) // the review named it, and so does the user
		default:
			out.Late = append(out.Late, c.Path)
		}
	}
	for _, b := range now.Branches {
		if len(paths) == 0 && !slices.Contains(review.Branches, b) {
			out.Late = append(out.Late, b.Repo.join(gitName))
		}
	}
	slices.SortFunc(review.Changes, func(a, b Change) int { return strings.Compare(string(a.Path), string(b.Path)) })
	review.Ignored = now.Ignored
	return review
}

func (w *Work) carryOut(ctx context.Context, host *os.Root, j journal, out *Outcome) error {
	done, skipped, err := j.play(ctx, host, w.contents())
	if err != nil {
		return fmt.Errorf("%w\n%w", err, errInterrupted(w.Name))
	}
	out.Applied, out.Conflicts = done, append(out.Conflicts, skipped...)
	if w.Applied == nil {
		w.Applied = map[Path]Entry{}
	}
	for _, c := range done {
		w.Applied[c.Path] = c.New
	}
	if w.Returned == nil {
		w.Returned = map[Path]string{}
	}
	var branchErr error
	for _, b := range j.Branches {
		name, err := w.bringBack(ctx, b)
		if branchErr = errors.Join(branchErr, err); err == nil {
			w.Returned[b.key()], b.Name = b.Tip, name
			out.Branches = append(out.Branches, b)
		}
	}
	if err := errors.Join(syncDisk(w.Root()), w.save()); err != nil {
		return err
	}
	return errors.Join(branchErr, w.closeJournal())
}

// closeJournal ends an apply, and drops the contents that no review needs.
func (w *Work) closeJournal() error {
	if err := os.Remove(w.path(journalFile)); err != nil {
		return err
	}
	var review Set
	if err := w.readJSON(reviewFile, &review); err != nil && !absent(err) {
		return err
	}
	return w.contents().keepOnly(review.Changes)
}

// Interrupted reports whether an apply was left half done.
func (w *Work) Interrupted() bool {
	_, err := os.Lstat(w.path(journalFile))
	return err == nil
}

func errInterrupted(name string) error {
	return fmt.Errorf("an apply of run %s is half done; finish it with `hutch apply %[1]s`, or take it back with `hutch apply --undo %[1]s`", name)
}

// Undo takes back an interrupted apply. It returns the paths that it left alone
// because the user has changed them since.
func (w *Work) Undo(ctx context.Context) (left []Change, err error) {
	err = w.edit(func() error {
		var j journal
		if err := w.readJSON(journalFile, &j); absent(err) {
			return fmt.Errorf("no apply of run %s was interrupted, so there is nothing to undo", w.Name)
		} else if err != nil {
			return err
		}
		host, err := os.OpenRoot(w.Root())
		if err != nil {
			return err
		}
		defer host.Close()
		var undone []Change
		if undone, left, err = j.reversed().play(ctx, host, w.contents()); err != nil {
			return err
		}
		// The files have new change times, and must not look like the user's edits.
		if w.Applied == nil {
			w.Applied = map[Path]Entry{}
		}
		for _, c := range undone {
			w.Applied[c.Path] = c.New
		}
		if err := errors.Join(syncDisk(w.Root()), w.save()); err != nil {
			return err
		}
		return w.closeJournal()
	})
	return left, err
}

func entryAt(host *os.Root, p Path) (Entry, error) { return readEntry(host, p, io.Discard) }
