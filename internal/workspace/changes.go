package workspace

import (
	"context"
	"slices"
)

// Set is what a sandbox's view has that the user's folder has not.
type Set struct {
	// Changes are in order of path.
	Changes  []Change `json:"changes,omitempty"`
	Branches []Branch `json:"branches,omitempty"`
	// Ignored are changed paths that the ignore rules match. They are left out
	// unless they are asked for by name.
	Ignored []Path `json:"ignored,omitempty"`
	// Emptied are deleted folders, which go only if nothing is left in them.
	Emptied []Path `json:"emptied,omitempty"`
}

// Empty reports whether there is nothing to bring back.
func (s *Set) Empty() bool { return len(s.Changes) == 0 && len(s.Branches) == 0 }

// Spent reports whether dropping the work would lose nothing but caches and
// installed dependencies.
func (s *Set) Spent() bool {
	return s.Empty() && !slices.ContainsFunc(s.Ignored, func(p Path) bool { return !slices.Contains(generatedFolders, p.base()) })
}

// Change is one path that differs. Each reason is empty unless it applies.
type Change struct {
	Path Path `json:"path"`
	// Old is what the user has, and New what the sandbox has.
	Old Entry `json:"old"`
	New Entry `json:"new"`
	// Refused says why it is never applied.
	Refused string `json:"refused,omitempty"`
	// Conflict says what of the user's it would overwrite.
	Conflict string `json:"conflict,omitempty"`
	// Consent says why it needs a yes of its own.
	Consent string `json:"consent,omitempty"`
}

// Verb says in a word what the change does.
func (c Change) Verb() string {
	switch {
	case c.Old.Kind == Nothing:
		return "added"
	case c.New.Kind == Nothing:
		return "deleted"
	case c.Old.Kind != c.New.Kind:
		return "replaced"
	case c.Old.Digest == c.New.Digest:
		return "mode"
	}
	return "changed"
}

// chosenBy reports whether p lies in one of paths. No paths choose everything.
func (p Path) chosenBy(paths []Path) bool { return len(paths) == 0 || p.withinAny(paths) }

func (p Path) withinAny(paths []Path) bool { return slices.ContainsFunc(paths, p.Within) }

// Only returns the part of s that lies in paths. Branches belong to no path.
func (s *Set) Only(paths []Path) Set {
	if len(paths) == 0 || slices.Contains(paths, top) {
		return *s
	}
	outside := func(p Path) bool { return !p.withinAny(paths) }
	return Set{
		Changes: slices.DeleteFunc(slices.Clone(s.Changes), func(c Change) bool { return outside(c.Path) }),
		Ignored: slices.DeleteFunc(slices.Clone(s.Ignored), outside),
		Emptied: slices.DeleteFunc(slices.Clone(s.Emptied), outside),
	}
}

// Changes returns the set as it is now, without freezing it.
func (w *Work) Changes(ctx context.Context) (set Set, err error) {
	err = w.edit(func() error {
		set, err = w.gather(ctx, nil, false)
		return err
	})
	return set, err
}

// Review freezes the set and passes it to show, which may call Patch and Log.
// From then on Apply writes these contents, whatever the sandbox does later.
// If paths are named, the set is only those, even if they are ignored, and the
// rest stays as it was last reviewed.
func (w *Work) Review(ctx context.Context, named []Path, show func(Set) error) error {
	return w.edit(func() error {
		if w.Interrupted() {
			return errInterrupted(w.Name)
		}
		set, err := w.gather(ctx, named, true)
		if err != nil {
			return err
		}
		var review Set
		if err := w.readJSON(reviewFile, &review); err != nil && !absent(err) {
			return err
		}
		set = set.Only(named)
		review = review.replacing(named, set)
		if err := w.writeJSON(reviewFile, review); err != nil {
			return err
		}
		if err := w.contents().keepOnly(review.Changes); err != nil {
			return err
		}
		return show(set)
	})
}

// replacing returns s with part in place of what it has in paths.
func (s *Set) replacing(paths []Path, part Set) Set {
	if len(paths) == 0 || slices.Contains(paths, top) {
		return part
	}
	inside := func(p Path) bool { return p.withinAny(paths) }
	return Set{
		Changes:  append(slices.DeleteFunc(slices.Clone(s.Changes), func(c Change) bool { return inside(c.Path) }), part.Changes...),
		Branches: s.Branches,
		Ignored:  append(slices.DeleteFunc(slices.Clone(s.Ignored), inside), part.Ignored...),
		Emptied:  append(slices.DeleteFunc(slices.Clone(s.Emptied), inside), part.Emptied...),
	}
}

func (w *Work) gather(ctx context.Context, named []Path, keep bool) (Set, error) {
	sc, err := w.scan(ctx, named, keep)
	if err != nil {
		return Set{}, err
	}
	defer sc.close()
	sc.Branches = w.branches(sc.upper)
	return sc.Set, nil
}
