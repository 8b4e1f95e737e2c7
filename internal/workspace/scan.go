package workspace

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

const (
	// maxEntries bounds the paths that one scan looks at.
	maxEntries = 1_000_000
	maxDepth   = 200
	// maxPathBytes bounds the length of those paths together.
	maxPathBytes = 256 << 20
)

// scanner compares the upper directory with the user's folder.
type scanner struct {
	Set
	// redundant are the upper directory's files and whiteouts that add nothing.
	redundant []Path

	work        *Work
	upper, host *os.Root
	// named are looked into even if they are ignored, and keep freezes contents.
	named []Path
	keep  bool

	// hiddenNames has the last name of each hidden path.
	hiddenNames map[string]bool

	hidden  map[Path]bool
	tracked map[Path]map[string]bool
	watched []Path

	seen, pathBytes int
	free            freeBytes
}

// node is one path as both sides have it.
type node struct {
	path Path
	// upper and host are nil where there is nothing; upper is so for a whiteout too.
	upper, host fs.FileInfo
	// sealed is set if the sandbox's parent folder shows nothing of the user's.
	sealed bool
	// beyondLink is set beneath what is a link on the host, where git will not look.
	beyondLink bool
	// inGitDir is set within a folder that git would take for a repository.
	inGitDir bool
	// wanted is set within an ignored folder that was asked for.
	wanted bool
}

func isDir(info fs.FileInfo) bool { return info != nil && info.IsDir() }

func (w *Work) scan(ctx context.Context, named []Path, keep bool) (_ *scanner, err error) {
	sc := &scanner{work: w, named: named, keep: keep, hidden: map[Path]bool{}, tracked: map[Path]map[string]bool{}}
	sc.hiddenNames = map[string]bool{}
	for _, h := range w.Hidden {
		sc.hidden[h.Path], sc.hiddenNames[h.Path.base()] = true, true
	}
	if sc.host, err = os.OpenRoot(w.Root()); err != nil {
		return nil, fmt.Errorf("the folder of run %s cannot be opened; put it back, or discard the run: %w", w.Name, err)
	}
	if sc.upper, err = os.OpenRoot(w.path(upperDir)); err != nil {
		return nil, errors.Join(err, sc.host.Close())
	}
	if err := sc.walk(ctx); err != nil {
		sc.close()
		return nil, err
	}
	slices.SortFunc(sc.Changes, func(a, b Change) int { return strings.Compare(string(a.Path), string(b.Path)) })
	slices.Sort(sc.Ignored)
	return sc, nil
}

func (sc *scanner) close() {
	_ = sc.upper.Close()
	_ = sc.host.Close()
}

// walk goes down one level at a time, so that git is asked once for each.
func (sc *scanner) walk(ctx context.Context) error {
	root, err := sc.look(node{}, top)
	if err != nil {
		return err
	}
	level, _, err := sc.children(root)
	for depth := 0; err == nil && len(level) > 0; depth++ {
		if depth == 0 {
			sc.watched = sc.findWatched(ctx)
		}
		var next []node
		if level, err = sc.dropIgnored(ctx, level); err != nil {
			return err
		}
		for _, n := range level {
			inner, visitErr := sc.visit(ctx, n, depth)
			if errors.Is(visitErr, errTooMany) || ctx.Err() != nil || errors.Is(visitErr, syscall.ENOSPC) {
				return errors.Join(visitErr, ctx.Err())
			}
			if visitErr != nil && !absent(visitErr) {
				sc.refuse(n, "it cannot be read: "+visitErr.Error())
			}
			next = append(next, inner...)
		}
		level = next
	}
	return err
}

var errTooMany = fmt.Errorf("the run changed over %d paths, or very many long ones; have the repository ignore what it generated", maxEntries)

func (sc *scanner) look(parent node, p Path) (n node, err error) {
	n = node{path: p, sealed: parent.sealed, inGitDir: parent.inGitDir, wanted: parent.wanted}
	n.beyondLink = parent.beyondLink || parent.host != nil && !parent.host.IsDir()
	if n.upper, err = lstat(sc.upper, p); err != nil {
		return n, err
	}
	if isWhiteout(n.upper) {
		n.upper = nil
	}
	n.host, err = lstat(sc.host, p)
	return n, err
}

// children lists what may differ in n, and counts the entries on both sides.
func (sc *scanner) children(n node) (inner []node, entries int, err error) {
	var names []string
	opaque := true
	if isDir(n.upper) {
		if names, opaque, err = readNames(sc.upper, n.path); err != nil {
			return nil, 0, err
		}
	}
	if n.sealed = n.sealed || opaque; n.sealed && isDir(n.host) {
		theirs, _, err := readNames(sc.host, n.path)
		if err != nil {
			return nil, 0, err
		}
		names = append(names, theirs...)
	}
	slices.Sort(names)
	names = slices.Compact(names)
	sc.pathBytes += len(names) * len(n.path)
	if sc.seen += len(names); sc.seen > maxEntries || sc.pathBytes > maxPathBytes {
		return nil, 0, errTooMany
	}
	madeGitDir := looksLikeGitDir(sc.host, n.path, names)
	for _, name := range names {
		child, err := sc.look(n, n.path.join(name))
		child.inGitDir = child.inGitDir || madeGitDir && (n.path != top || isGitPart(name))
		switch {
		case err != nil:
			sc.refuse(child, "it cannot be read: "+err.Error())
		case name == gitName && sc.work.hasRepo(n.path):
			// Its commits come back as a branch.
		case child.upper == nil && (isGitName(name) || sc.isHidden(child.path)):
			// What the sandbox never saw, it cannot have meant to delete.
		case isGitName(name):
			sc.refuse(child, "git would run what it holds")
		default:
			inner = append(inner, child)
		}
	}
	return inner, len(names), nil
}

func (w *Work) hasRepo(p Path) bool {
	return slices.ContainsFunc(w.Repos, func(r storedRepo) bool { return r.Path == p })
}

func (sc *scanner) isHidden(p Path) bool {
	for at := range p.upwards {
		if sc.hidden[at] {
			return true
		}
	}
	return false
}

func (sc *scanner) refuse(n node, why string) {
	c := Change{Path: n.path, New: Entry{Kind: Special}, Refused: why}
	if n.host != nil {
		c.Old.Kind = kindOf(n.host.Mode())
	}
	if n.upper != nil {
		c.New.Kind = kindOf(n.upper.Mode())
	}
	sc.Changes = append(sc.Changes, c)
}

// visit records n's own change, and returns what lies in it.
func (sc *scanner) visit(ctx context.Context, n node, depth int) (inner []node, err error) {
	entries := 0
	if isDir(n.upper) || isDir(n.host) {
		if depth == maxDepth {
			return nil, fmt.Errorf("it lies over %d folders deep", maxDepth)
		}
		if inner, entries, err = sc.children(n); err != nil {
			return nil, err
		}
	}
	switch {
	case isDir(n.upper) && (isDir(n.host) || n.host == nil && entries > 0):
		return inner, nil // it is made if anything in it is
	case n.upper == nil && isDir(n.host) && entries > 0:
		sc.Emptied = append(sc.Emptied, n.path)
		return inner, nil
	}
	return inner, sc.compare(ctx, n)
}

func (sc *scanner) compare(ctx context.Context, n node) (err error) {
	c := Change{Path: n.path}
	if err := sc.free.spend(n.upper); err != nil {
		return err
	}
	if sc.keep {
		c.New, err = sc.work.contents().take(sc.upper, n.path)
	} else {
		c.New, err = readEntry(sc.upper, n.path, io.Discard)
	}
	if err != nil {
		return err
	}
	if n.upper == nil || c.New.Size > n.upper.Size() {
		sc.free.spent += c.New.Size // it grew after it was measured
	}
	if c.Old, err = readEntry(sc.host, n.path, io.Discard); err != nil {
		return err
	}
	// Nobody else gains the right to write.
	c.New.Mode &^= 0o022 &^ c.Old.Mode
	applied, wasApplied := sc.work.Applied[n.path]
	if c.New == c.Old || wasApplied && c.New == applied {
		if !n.sealed && !isDir(n.upper) && !sc.isHidden(n.path) {
			sc.redundant = append(sc.redundant, n.path)
		}
		return nil
	}
	switch {
	case c.New.Kind == Special || c.Old.Kind == Special:
		c.Refused = "it is not a file, a link or a folder"
	case n.inGitDir:
		c.Refused = makesGitDir
	default:
		if c.Consent, err = sc.whyConsent(c); err == nil {
			c.Conflict, err = sc.whyConflict(ctx, n, c)
		}
	}
	if err == nil {
		sc.Changes = append(sc.Changes, c)
	}
	return err
}

// dropIgnored moves to Ignored the nodes that the user's ignore rules match,
// unless they are tracked or were asked for.
func (sc *scanner) dropIgnored(ctx context.Context, level []node) (kept []node, err error) {
	queries := map[Path][]string{}
	for _, n := range level {
		if repo, ok := sc.work.repoOf(n.path); ok && !n.beyondLink && !n.wanted {
			queries[repo] = append(queries[repo], n.query(repo))
		}
	}
	matched := map[Path]map[string]bool{}
	for repo, names := range queries {
		if matched[repo], err = sc.git(repo).ignored(ctx, names); err != nil {
			return nil, err
		}
	}
	for _, n := range level {
		repo, _ := sc.work.repoOf(n.path)
		ignored := matched[repo][n.query(repo)] || slices.Contains(generatedFolders, n.path.base()) && isDir(n.upper)
		if ignored && !n.wanted && !sc.wasTracked(ctx, n.path) {
			n.wanted = slices.ContainsFunc(sc.named, func(p Path) bool { return p == n.path })
			if !n.wanted && !slices.ContainsFunc(sc.named, func(p Path) bool { return p.Within(n.path) }) {
				sc.Ignored = append(sc.Ignored, n.path)
				continue
			}
		}
		kept = append(kept, n)
	}
	return kept, nil
}

func (n node) query(repo Path) string {
	if n.host == nil && isDir(n.upper) {
		return n.path.from(repo) + "/"
	}
	return n.path.from(repo)
}

func (sc *scanner) git(repo Path) git { return userGit(filepath.Join(sc.work.Root(), string(repo))) }

// repoOf returns the innermost repository above p that the user still has.
func (w *Work) repoOf(p Path) (repo Path, ok bool) {
	for _, r := range w.Repos {
		if p != r.Path && p.Within(r.Path) && (!ok || r.Path.Within(repo)) {
			if _, err := os.Lstat(filepath.Join(w.Root(), string(r.Path), gitName)); err == nil {
				repo, ok = r.Path, true
			}
		}
	}
	return repo, ok
}

// wasTracked reports whether p, or something in it, was in the index that the
// sandbox was given.
func (sc *scanner) wasTracked(ctx context.Context, p Path) bool {
	repo, ok := sc.work.repoOf(p)
	if !ok {
		return false
	}
	if sc.tracked[repo] == nil {
		index := sc.work.path(historyDir, string(repo), gitName, "index")
		sc.tracked[repo], _ = sc.git(repo).with("GIT_INDEX_FILE=" + index).tracked(ctx)
	}
	return sc.tracked[repo][p.from(repo)] || sc.tracked[repo][p.from(repo)+"/"]
}
