package workspace

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"
)

// maxRepos bounds the repositories, submodules included, in one workspace.
// The .git of any further one is hidden.
const maxRepos = 100

// repo is one of the user's repositories, as the survey found it.
type repo struct {
	path Path
	git  git
	// gitDir is its own folder, and commonDir the one that its worktrees share.
	gitDir, commonDir string
	objectFormat      string
	tracked           map[string]bool
	// refs is in the form of packed-refs, and head is the text of HEAD.
	refs, head string
	config     []setting
}

// openRepo reads the repository at p. known are those found so far, outermost first.
func openRepo(ctx context.Context, root string, p Path, known []*repo) (*repo, error) {
	r := &repo{path: p, git: userGit(filepath.Join(root, string(p)))}
	work, ctx := errgroup.WithContext(ctx)
	work.Go(func() error { return r.locate(ctx) })
	work.Go(func() (err error) {
		r.tracked, err = r.git.tracked(ctx)
		return err
	})
	work.Go(func() error { return r.readRefs(ctx) })
	work.Go(func() (err error) {
		r.config, err = readConfig(ctx, r.git)
		return err
	})
	if err := work.Wait(); err != nil {
		return nil, err
	}
	if !r.belongs(root, known) {
		return nil, fmt.Errorf("%s points to %s, which does not point back", filepath.Join(r.git.dir, gitName), r.gitDir)
	}
	return r, nil
}

func (r *repo) locate(ctx context.Context) error {
	out, err := r.git.output(ctx, nil, "rev-parse", "--path-format=absolute", "--git-dir", "--git-common-dir", "--show-object-format")
	if err != nil {
		return err
	}
	lines := strings.Split(strings.TrimSuffix(out, "\n"), "\n")
	if len(lines) != 3 {
		return fmt.Errorf("cannot tell where the repository in %s is kept; this needs git 2.31 or newer", r.git.dir)
	}
	r.gitDir, r.commonDir, r.objectFormat = lines[0], lines[1], lines[2]
	return nil
}

func (r *repo) readRefs(ctx context.Context) error {
	listed, err := r.git.output(ctx, nil, "for-each-ref", "--format=%(HEAD)%(objectname) %(refname)", "refs/heads", "refs/tags", "refs/remotes", "refs/notes")
	var refs strings.Builder
	for line := range strings.Lines(listed) {
		refs.WriteString(line[1:])
		if _, name, _ := strings.Cut(line, " "); line[0] == '*' {
			r.head = "ref: " + name
		}
	}
	if r.refs = refs.String(); err != nil || r.head != "" {
		return err
	}
	return r.readHead(ctx) // it is detached, or its branch has no commit yet
}

func (r *repo) readHead(ctx context.Context) error {
	branch, err := r.git.query(ctx, nil, "symbolic-ref", "--quiet", "HEAD")
	if r.head = "ref: " + branch; err == nil && branch == "" {
		r.head, err = r.git.output(ctx, nil, "rev-parse", "--verify", "HEAD")
	}
	return err
}

// belongs keeps a .git file that came with a download from showing the history
// of another of the user's repositories.
func (r *repo) belongs(root string, known []*repo) bool {
	if beneath(r.commonDir, root) || slices.ContainsFunc(known, func(outer *repo) bool { return beneath(r.commonDir, outer.commonDir) }) {
		return true
	}
	resolves := func(p, want string) bool {
		if !filepath.IsAbs(p) {
			p = filepath.Join(r.gitDir, p)
		}
		p, err := filepath.EvalSymlinks(p)
		return err == nil && p == want
	}
	if beneath(r.gitDir, root) {
		return false // only its commondir file leads outside
	}
	back, _ := os.ReadFile(filepath.Join(r.gitDir, "gitdir"))
	return resolves(strings.TrimSpace(string(back)), filepath.Join(r.git.dir, gitName)) ||
		resolves(valueOf(r.config, "core.worktree"), r.git.dir)
}

// tracks reports whether an entry of dir is in the index, or holds something
// that is. A nil repo tracks nothing.
func (r *repo) tracks(dir Path, entry fs.DirEntry) bool {
	if r == nil {
		return false
	}
	name := entry.Name()
	if dir != r.path {
		name = dir.from(r.path) + "/" + name
	}
	return r.tracked[name] || entry.IsDir() && r.tracked[name+"/"]
}

func (r *repo) ignoredAmong(ctx context.Context, found []stranger) ([]bool, error) {
	ignored := make([]bool, len(found))
	if r == nil {
		return ignored, nil
	}
	names := make([]string, len(found))
	for i, f := range found {
		names[i] = f.in.path.join(f.entry.Name()).from(r.path)
	}
	matched, err := r.git.ignored(ctx, names)
	for i, name := range names {
		ignored[i] = matched[name]
	}
	return ignored, err
}
