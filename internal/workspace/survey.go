package workspace

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"
)

// Visibility adjusts what is hidden. A pattern with a slash is a path from the
// root, and one without matches a name anywhere; both take *, ? and [...].
// Hide beats Show.
type Visibility struct{ Show, Hide []string }

func (v Visibility) check() error {
	for _, pattern := range slices.Concat(v.Show, v.Hide) {
		if _, err := path.Match(pattern, ""); err != nil || strings.Contains(pattern, "**") {
			return fmt.Errorf("%q is not a pattern; write a path, or a name such as '*.log', which matches at any depth", pattern)
		}
	}
	return nil
}

func selects(patterns []string, p Path) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		subject := p.base()
		if strings.Contains(pattern, "/") {
			pattern, subject = strings.TrimPrefix(path.Clean(pattern), "/"), string(p)
		}
		ok, _ := path.Match(pattern, subject)
		return ok || pattern == subject
	})
}

// leadsInto reports whether a pattern names something beneath dir.
func leadsInto(patterns []string, dir Path) bool {
	depth := strings.Count(string(dir), "/") + 1
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		parts := strings.Split(strings.TrimPrefix(path.Clean(pattern), "/"), "/")
		return len(parts) > depth && selects([]string{"/" + path.Join(parts[:depth]...)}, dir)
	})
}

// Why is the reason that a path is hidden.
type Why string

// The reasons for hiding.
const (
	Secret  Why = "likely secret"
	Ignored Why = "ignored"
	Asked   Why = "asked"
	// Unusable is a socket, a device, a folder that cannot be listed, or a .git that cannot be shown safely.
	Unusable Why = "unusable"
)

// Hidden is a file or folder that the sandbox does not see.
type Hidden struct {
	Path Path `json:"path"`
	Why  Why  `json:"why"`
}

// survey finds what to hide in a folder, and the repositories in it.
type survey struct {
	root       string
	visibility Visibility

	hidden   []Hidden
	repos    []*repo
	packages []Path
}

// place is a directory to look through, with what it inherits.
type place struct {
	path Path
	repo *repo
	// hiddenFor is set in a hidden directory that holds something to show.
	hiddenFor Why
	// shown is set where only Hide applies.
	shown bool
	// dependency is set in a dependency folder, and levels is then how many more
	// are searched.
	dependency bool
	levels     int

	entries  []fs.DirEntry
	unlisted error
}

// stranger is an untracked entry, which the ignore rules must be asked about.
type stranger struct {
	in    *place
	entry fs.DirEntry
}

// run goes down one level at a time, so that git is asked once for each.
func (s *survey) run(ctx context.Context) error {
	for level := []*place{{path: top}}; len(level) > 0; {
		var readers errgroup.Group
		readers.SetLimit(8)
		for _, at := range level {
			readers.Go(func() error {
				at.entries, at.unlisted = os.ReadDir(filepath.Join(s.root, string(at.path)))
				return nil
			})
		}
		_ = readers.Wait()
		var err error
		if level, err = s.judge(ctx, level); err != nil {
			return err
		}
	}
	slices.SortFunc(s.hidden, func(a, b Hidden) int { return strings.Compare(string(a.Path), string(b.Path)) })
	return nil
}

func (s *survey) judge(ctx context.Context, level []*place) (next []*place, err error) {
	strangers := map[*repo][]stranger{}
	for _, at := range level {
		if at.unlisted != nil && at.path == top {
			return nil, at.unlisted
		}
		// The sandbox could open a closed folder with chmod.
		if at.unlisted != nil || at.path != top && s.holdsRepo(at.path) {
			s.hidden = append(s.hidden, Hidden{at.path, Unusable})
			continue
		}
		if err := s.enterRepo(ctx, at); err != nil {
			return nil, err
		}
		s.notePackage(at)
		for _, entry := range at.entries {
			if entry.Name() == gitName {
				continue
			}
			if at.hiddenFor == "" && at.repo.tracks(at.path, entry) {
				if entry.IsDir() || len(s.visibility.Hide) > 0 {
					next = s.decide(next, at, entry, "")
				}
				continue
			}
			strangers[at.repo] = append(strangers[at.repo], stranger{at, entry})
		}
	}
	for r, found := range strangers {
		ignored, err := r.ignoredAmong(ctx, found)
		if err != nil {
			return nil, err
		}
		for i, f := range found {
			next = s.judgeStranger(next, f, ignored[i])
		}
	}
	return next, nil
}

// holdsRepo reports whether dir is a repository's .git under another name.
func (s *survey) holdsRepo(dir Path) bool {
	full := filepath.Join(s.root, string(dir))
	return slices.ContainsFunc(s.repos, func(r *repo) bool { return r.commonDir == full || r.gitDir == full })
}

// enterRepo notices that at is the top of a repository.
func (s *survey) enterRepo(ctx context.Context, at *place) error {
	if !slices.ContainsFunc(at.entries, func(e fs.DirEntry) bool { return e.Name() == gitName }) {
		return nil
	}
	var (
		r   *repo
		err error
	)
	if at.hiddenFor == "" && !at.dependency && len(s.repos) < maxRepos {
		r, err = openRepo(ctx, s.root, at.path, s.repos)
	}
	if err != nil && at.path == top {
		// Without its ignore rules, far too much would be shown.
		return fmt.Errorf("cannot read the repository, so cannot tell what to hide; mend it, or pass --no-workspace: %w", err)
	}
	if r == nil {
		s.hidden = append(s.hidden, Hidden{at.path.join(gitName), Unusable})
		return nil
	}
	if p := at.path.join(gitName); selects(s.visibility.Hide, p) {
		s.hidden = append(s.hidden, Hidden{p, Asked})
	}
	s.repos, at.repo = append(s.repos, r), r
	return nil
}

func (s *survey) judgeStranger(next []*place, f stranger, ignored bool) []*place {
	at, name := f.in, f.entry.Name()
	levels, dependency := dependencyFolders[name]
	ignored = ignored || slices.Contains(generatedFolders, name)
	switch {
	case f.entry.Type()&^(fs.ModeDir|fs.ModeSymlink) != 0:
		return s.decide(next, at, f.entry, Unusable)
	case at.hiddenFor != "" || at.shown:
		return s.decide(next, at, f.entry, at.hiddenFor)
	// Packages have names such as "secrets", and bring certificates deep within them.
	case LikelySecret(name) && (!at.dependency || strings.HasPrefix(name, ".env") || at.levels > 0 && f.entry.Type().IsRegular()):
		return s.decide(next, at, f.entry, Secret)
	case at.dependency:
		return s.decide(next, at, f.entry, "")
	case ignored && dependency && !f.entry.Type().IsRegular():
		return s.decide(next, &place{path: at.path, dependency: true, levels: levels + 1}, f.entry, "")
	case ignored:
		return s.decide(next, at, f.entry, Ignored)
	}
	return s.decide(next, at, f.entry, "")
}

// decide lays the user's wishes over why, the default reason to hide an entry,
// and adds it to next if it must be looked through.
func (s *survey) decide(next []*place, at *place, entry fs.DirEntry, why Why) []*place {
	p := at.path.join(entry.Name())
	inner := &place{path: p, repo: at.repo, shown: at.shown, dependency: at.dependency, levels: at.levels - 1}
	switch {
	case selects(s.visibility.Hide, p):
		why = Asked
	case why == "" || why == Unusable:
	case selects(s.visibility.Show, p):
		why, inner.shown = "", true
	case entry.IsDir() && leadsInto(s.visibility.Show, p):
		why, inner.hiddenFor = "", why
	}
	if why != "" {
		s.hidden = append(s.hidden, Hidden{p, why})
		return next
	}
	if entry.IsDir() && (!inner.dependency || inner.levels > 0 || len(s.visibility.Hide) > 0) {
		next = append(next, inner)
	}
	return next
}
