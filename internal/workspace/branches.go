package workspace

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/hutchbox/hutch/internal/lazyregexp"
)

const (
	// maxBranches bounds what one repository brings back.
	maxBranches = 100
	maxRefsSize = 64 << 20
	headsPrefix = "refs/heads/"
)

var (
	validObjectID = lazyregexp.New(`^([0-9a-f]{40}|[0-9a-f]{64})$`)
	looseObject   = lazyregexp.New(`^[0-9a-f]{2}/([0-9a-f]{38}|[0-9a-f]{62})$`)
	packFile      = lazyregexp.New(`^pack/[a-z]+-[0-9a-f]{40,64}\.pack$`)
	unsafeInName  = regexp.MustCompile(`[^A-Za-z0-9_-]+`)
)

// Branch is a line of the sandbox's commits, under the name that it comes back as.
type Branch struct {
	Repo Path   `json:"repo"`
	Name string `json:"name"`
	Tip  string `json:"tip"`
}

func (b Branch) key() Path { return b.Repo.join(b.Name) }

// branches reads, as text, the heads that the sandbox moved. The one that it is
// on comes back as hutch/NAME, and any other as hutch/NAME-BRANCH.
func (w *Work) branches(upper *os.Root) (found []Branch) {
	history, err := os.OpenRoot(w.path(historyDir))
	if err != nil {
		return nil
	}
	defer history.Close()
	for _, r := range w.Repos {
		dir := r.Path.join(gitName)
		if info, _ := lstat(upper, dir); !isDir(info) {
			continue
		}
		given := map[string]bool{readText(history, dir.join("HEAD")): true}
		for _, tip := range parseRefs(readText(history, dir.join("packed-refs"))) {
			given[tip] = true
		}
		heads, current := readHeads(upper, history, dir)
		taken := map[string]bool{}
		for _, ref := range slices.Sorted(maps.Keys(heads)) {
			b := Branch{Repo: r.Path, Name: "hutch/" + w.Name, Tip: heads[ref]}
			if ref != current {
				plain := unsafeInName.ReplaceAllString(strings.TrimPrefix(ref, headsPrefix), "-")
				b.Name += "-" + plain[:min(len(plain), 100)]
			}
			for taken[b.Name] {
				b.Name += "_"
			}
			moved := validObjectID.MatchString(b.Tip) && !given[b.Tip] && (ref == current || b.Tip != heads[current])
			if moved && len(taken) < maxBranches {
				taken[b.Name] = true
				if w.Returned[b.key()] != b.Tip {
					found = append(found, b)
				}
			}
		}
	}
	return found
}

// readHeads returns the sandbox's branches and newest stash, and the one that it is on.
func readHeads(upper, history *os.Root, dir Path) (heads map[string]string, current string) {
	seen := func(name string) string {
		if info, _ := lstat(upper, dir.join(name)); info != nil {
			return readText(upper, dir.join(name))
		}
		return readText(history, dir.join(name))
	}
	heads = parseRefs(seen("packed-refs"))
	stash := cmp.Or(seen("refs/stash"), heads["refs/stash"])
	maps.DeleteFunc(heads, func(ref, _ string) bool { return !strings.HasPrefix(ref, headsPrefix) })
	heads["stash"] = stash
	for _, p := range filesBeneath(upper, dir.join(headsPrefix), 10_000) {
		if !strings.HasSuffix(string(p), ".lock") {
			heads[p.from(dir)] = readText(upper, p)
		}
	}
	current, onBranch := strings.CutPrefix(seen("HEAD"), "ref: ")
	if !onBranch {
		heads["HEAD"], current = current, "HEAD"
	}
	return heads, current
}

func parseRefs(packed string) map[string]string {
	refs := map[string]string{}
	for line := range strings.Lines(packed) {
		if tip, ref, ok := strings.Cut(strings.TrimSpace(line), " "); ok && validObjectID.MatchString(tip) {
			refs[ref] = tip
		}
	}
	return refs
}

// readText returns a regular file's trimmed text, or nothing.
func readText(root *os.Root, p Path) string {
	f, _, err := openRegular(root, p)
	if err != nil {
		return ""
	}
	defer f.Close()
	limit := int64(1024)
	if p.base() == "packed-refs" {
		limit = maxRefsSize
	}
	text, _ := io.ReadAll(io.LimitReader(f, limit))
	return strings.TrimSpace(string(text))
}

// filesBeneath lists regular files, looking at no more than limit entries.
func filesBeneath(root *os.Root, dir Path, limit int) (files []Path) {
	for queue := []Path{dir}; len(queue) > 0 && limit > 0; queue = queue[1:] {
		names, _, _ := readNames(root, queue[0])
		for _, name := range names[:min(len(names), limit)] {
			limit--
			p := queue[0].join(name)
			if info, _ := lstat(root, p); isDir(info) {
				queue = append(queue, p)
			} else if info != nil && info.Mode().IsRegular() {
				files = append(files, p)
			}
		}
	}
	return files
}

// quarantined is a result of makeQuarantine.
type quarantined struct {
	git   git
	known string
	err   error
}

// quarantine is makeQuarantine, once for all the branches of one command.
func (w *Work) quarantine(ctx context.Context, repo Path) (g git, known string, err error) {
	q, ok := w.quarantines[repo]
	if !ok {
		q.git, q.known, q.err = w.makeQuarantine(ctx, repo)
		w.quarantines[repo] = q
	}
	return q.git, q.known, q.err
}

// makeQuarantine returns a repository of hutch's own making that has the user's
// objects and copies of the sandbox's, and the user's tips as exclusions.
func (w *Work) makeQuarantine(ctx context.Context, repo Path) (g git, known string, err error) {
	at := slices.IndexFunc(w.Repos, func(r storedRepo) bool { return r.Path == repo })
	if at < 0 {
		return g, "", fmt.Errorf("%s is not one of the run's repositories", repo)
	}
	for _, tip := range parseRefs(w.historyText(repo, "packed-refs") + "\n" + w.historyText(repo, "HEAD") + " HEAD") {
		known += "^" + tip + "\n"
	}
	dir, err := w.tempDir()
	if err != nil {
		return g, "", err
	}
	if g, err = scratchGit(ctx, dir, w.Repos[at].ObjectFormat); err != nil {
		return g, "", err
	}
	g = g.with("GIT_ALLOC_LIMIT=1g") // a small object can claim any size
	err = errors.Join(
		os.WriteFile(filepath.Join(dir, "objects/info/alternates"), []byte(w.Repos[at].Objects+"\n"), 0o600),
		copyIfRegular(filepath.Join(dir, "shallow"), w.path(historyDir, string(repo), gitName), "shallow"),
	)
	if err != nil {
		return g, "", err
	}
	objects := repo.join(gitName).join("objects")
	upper, err := os.OpenRoot(w.path(upperDir))
	if err != nil {
		return g, "", err
	}
	defer upper.Close()
	var free freeBytes
	for _, p := range filesBeneath(upper, objects, maxEntries) {
		if err := admitObject(ctx, g, upper, p, p.from(objects), &free); err != nil && !absent(err) {
			return g, "", err
		}
	}
	return g, known, nil
}

func (w *Work) historyText(repo Path, name string) string {
	text, _ := os.ReadFile(w.path(historyDir, string(repo), gitName, name))
	return strings.TrimSpace(string(text))
}

func (w *Work) tempDir() (string, error) {
	if err := os.MkdirAll(w.path(scratchDir), 0o700); err != nil {
		return "", err
	}
	return os.MkdirTemp(w.path(scratchDir), "")
}

// admitObject copies a loose object, or indexes a pack afresh. Indexes, commit
// graphs and alternates that the sandbox wrote stay behind.
func admitObject(ctx context.Context, g git, upper *os.Root, p Path, name string, free *freeBytes) error {
	loose := looseObject.MatchString(name)
	if !loose && !packFile.MatchString(name) {
		return nil
	}
	from, info, err := openRegular(upper, p)
	if err != nil {
		return err
	}
	defer from.Close()
	if err := cmp.Or(ctx.Err(), free.spend(info), checkRoom(g.dir, info.Size())); err != nil {
		return err
	}
	data := io.LimitReader(from, info.Size())
	if !loose {
		return g.run(ctx, data, io.Discard, "index-pack", "--stdin")
	}
	to := filepath.Join(g.dir, "objects", name)
	if err := os.MkdirAll(filepath.Dir(to), 0o700); err != nil {
		return err
	}
	out, err := os.Create(to)
	if err != nil {
		return err
	}
	_, err = io.Copy(out, data)
	return errors.Join(err, out.Close())
}

// Log returns a line for each of b's newest commits. It is the sandbox's text.
// Call it only from Review's callback.
func (w *Work) Log(ctx context.Context, b Branch, most int) ([]string, error) {
	g, known, err := w.quarantine(ctx, b.Repo)
	if err != nil {
		return nil, err
	}
	out, err := g.output(ctx, strings.NewReader(b.Tip+"\n"+known),
		"log", "--ignore-missing", "--stdin", "-z", "--no-show-signature", fmt.Sprint("--max-count=", most), "--format=%h %<(200,trunc)%s")
	lines := splitNUL(out)
	for i := range lines {
		lines[i] = strings.TrimSpace(lines[i])
	}
	return lines, err
}

// bringBack gives the user's repository b's commits, which git checks as it would
// a stranger's, and returns the name of the new branch. It never moves a branch
// that is checked out or that the user has moved.
func (w *Work) bringBack(ctx context.Context, b Branch) (string, error) {
	g, known, err := w.quarantine(ctx, b.Repo)
	if err != nil {
		return "", err
	}
	objects, err := g.output(ctx, strings.NewReader(b.Tip+"\n"+known), "rev-list", "--ignore-missing", "--stdin", "--objects")
	if err != nil {
		return "", err
	}
	pack, err := os.Create(filepath.Join(g.dir, "outgoing"))
	if err != nil {
		return "", err
	}
	defer pack.Close()
	if err := g.run(ctx, strings.NewReader(objects), pack, "pack-objects", "--quiet", "--stdout", "--local", "--non-empty"); err != nil {
		return "", err
	}
	user := ownersGit(filepath.Join(w.Root(), string(b.Repo)))
	if size, _ := pack.Seek(0, io.SeekEnd); size > 0 {
		if err := user.run(ctx, io.NewSectionReader(pack, 0, size), io.Discard, "index-pack", "--stdin", "--strict"); err != nil {
			return "", fmt.Errorf("git refused the commits of %s: %w", b.Name, err)
		}
	}
	for n := 1; n <= maxBranches; n++ {
		name := b.Name
		if n > 1 {
			name = fmt.Sprintf("%s.%d", b.Name, n)
		}
		state, err := user.output(ctx, nil, "for-each-ref", "--format=%(objectname) %(worktreepath)", headsPrefix+name)
		if err != nil {
			return "", err
		}
		tip, checkedOut, _ := strings.Cut(strings.TrimSuffix(state, "\n"), " ")
		if tip == b.Tip || tip == "" || tip == w.Returned[b.key()] && checkedOut == "" {
			_, err = user.output(ctx, nil, "update-ref", "--no-deref", "-m", "hutch apply", headsPrefix+name, b.Tip, tip)
			return name, err
		}
	}
	return "", fmt.Errorf("too many branches are named like %s; delete some", b.Name)
}
