package workspace

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/hutchbox/hutch/internal/datadir"
)

const firstCommit = `git init -q; echo one > a; echo two > b; printf 'private\nbuild\n' > .gitignore; git add .; git commit -qm first
`

func shell(t *testing.T, dir, script string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "bash", "-ec", script)
	cmd.Dir = dir
	cmd.Env = append(os.Environ(), "GIT_AUTHOR_NAME=t", "GIT_AUTHOR_EMAIL=t@example.com", "GIT_COMMITTER_NAME=t", "GIT_COMMITTER_EMAIL=t@example.com")
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s\n%v: %s", script, err, out)
	}
	return strings.TrimSpace(string(out))
}

// begin starts work on a folder that setUp fills. The tests play the sandbox by
// writing to the upper directory.
func begin(t *testing.T, setUp string, visibility Visibility) (*Work, View) {
	t.Helper()
	t.Setenv("GIT_CONFIG_GLOBAL", os.DevNull)
	root := t.TempDir()
	shell(t, root, setUp)
	w, view, err := Begin(t.Context(), datadir.Dir(t.TempDir()), root, "job", visibility)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(w.End)
	return w, view
}

func wantHidden(t *testing.T, hidden []Hidden, want ...Path) {
	t.Helper()
	var got []Path
	for _, h := range hidden {
		got = append(got, h.Path)
	}
	if !slices.Equal(got, want) {
		t.Fatalf("hid %q, want %q", got, want)
	}
}

func changesOf(t *testing.T, w *Work) map[Path]Change {
	t.Helper()
	set, err := w.Changes(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	changes := map[Path]Change{}
	for _, c := range set.Changes {
		changes[c.Path] = c
	}
	return changes
}

func TestKeysInBuildFoldersAndAGitFolderOfAnotherNameAreHidden(t *testing.T) {
	_, view := begin(t, firstCommit+`mv .git .bare; echo 'gitdir: .bare' > .git
		mkdir -p build/secrets/deep; touch build/server.key build/app build/secrets/deep/cacert.pem`, Visibility{Hide: []string{"nothing"}})
	wantHidden(t, view.Hidden, ".bare", "build/server.key")
}

func TestFolderThatCannotBeListedIsHidden(t *testing.T) {
	var s survey
	if _, err := s.judge(t.Context(), []*place{{path: "closed", unlisted: syscall.EACCES}}); err != nil {
		t.Fatal(err)
	}
	wantHidden(t, s.hidden, "closed")
}

func TestHidingGitHidesItsObjectsAndKeepsItsIgnoreRules(t *testing.T) {
	_, view := begin(t, firstCommit+`touch private`, Visibility{Hide: []string{".git"}})
	wantHidden(t, view.Hidden, ".git", "private")
	if len(view.Objects) > 0 {
		t.Fatal(view.Objects)
	}
}

func TestHidingATrackedFileRunsNoFilter(t *testing.T) {
	w, _ := begin(t, firstCommit+`touch -d tomorrow a; git add a; echo '* filter=x' > .gitattributes; git config filter.x.clean "touch $PWD/fired; cat"`,
		Visibility{Hide: []string{"b"}})
	got := shell(t, w.Root(), `[ ! -e fired ]; GIT_INDEX_FILE=`+w.path(historyDir, ".git/index")+` git ls-files -t b`)
	if got != "S b" {
		t.Fatal(got)
	}
}

func TestLookingAtSomePathsApprovesNoOthers(t *testing.T) {
	w, _ := begin(t, firstCommit, Visibility{})
	for _, step := range []struct {
		script string
		paths  []Path
	}{{`echo reviewed | tee a > b`, nil}, {`echo later | tee a b > c`, []Path{"b"}}} {
		shell(t, w.path(upperDir), step.script)
		if err := w.Review(t.Context(), step.paths, func(Set) error { return nil }); err != nil {
			t.Fatal(err)
		}
	}
	out, err := w.Apply(t.Context(), Choice{})
	if got := shell(t, w.Root(), `cat a b; [ ! -e c ]`); err != nil || got != "reviewed\nlater" || !slices.Equal(out.Late, []Path{"a", "c"}) {
		t.Fatal(got, out.Late, err)
	}
}

func TestRoundaboutWaysToHiddenFilesNeedConsent(t *testing.T) {
	w, _ := begin(t, firstCommit+`touch private; ln -s .. out; ln -s private alias`, Visibility{})
	shell(t, w.path(upperDir), `ln -s . self; ln -s self/private round; ln -s out/elsewhere through; ln -s alias second; ln -s a plain; echo build > .gitignore`)
	changes := changesOf(t, w)
	for p, want := range map[Path]bool{"round": true, "through": true, "second": true, ".gitignore": true, "plain": false, "self": false} {
		if c, ok := changes[p]; !ok || c.Consent != "" != want {
			t.Errorf("%s: %+v", p, c)
		}
	}
	shell(t, w.path(upperDir), `printf 'private\nmore\nbuild\n' > .gitignore`)
	if c := changesOf(t, w)[".gitignore"]; c.Consent != "" {
		t.Error(c)
	}
}

func TestOnlyAddedRulesIgnoreMore(t *testing.T) {
	for after, want := range map[string]bool{
		"!a\n*\n": true, "\ufeff# note\r\n!a\r\nb\r\n*": true,
		"": false, "*\n!a\n": false, "!a\n*\n!b\n": false, "!a\n*\r\r\n": false, "!a\n#*\n": false,
	} {
		if onlyIgnoresMore("!a\n*\n", after) != want {
			t.Errorf("%q: want %v", after, want)
		}
	}
}

func TestBareRepositoryCannotBeAssembledAfterTheReview(t *testing.T) {
	w, _ := begin(t, `mkdir d`, Visibility{})
	shell(t, w.path(upperDir), `mkdir d; touch d/HEAD d/config other`)
	if err := w.Review(t.Context(), nil, func(Set) error { return nil }); err != nil {
		t.Fatal(err)
	}
	shell(t, w.Root(), `mkdir d/objects d/refs`)
	out, err := w.Apply(t.Context(), Choice{})
	if got := shell(t, w.Root(), `find . -type f`); err != nil || len(out.Refused) != 2 || got != "./other" {
		t.Fatal(got, out, err)
	}
}

func TestDiffShowsNoSecretAndANULByteCannotSlipAnEditPastIt(t *testing.T) {
	w, _ := begin(t, `echo MARKER > .env; echo text > script; printf 'a\0' > image`, Visibility{})
	shell(t, w.path(upperDir), `echo mine > .env; printf 'edit #\0' | tee script > image`)
	if c := changesOf(t, w); !strings.Contains(c["script"].Consent, "NUL") || c["image"].Consent != "" {
		t.Fatalf("%+v", c)
	}
	var patch strings.Builder
	err := w.Review(t.Context(), nil, func(set Set) error { return w.Patch(t.Context(), set.Changes, false, &patch) })
	if text := patch.String(); err != nil || strings.Contains(text, "MARKER") || !strings.Contains(text, "+mine") {
		t.Fatal(text, err)
	}
}

func TestHolesAndHardLinksCannotKeepTheHostReading(t *testing.T) {
	w, _ := begin(t, `true`, Visibility{})
	shell(t, w.path(upperDir), `truncate -s 8K a; truncate -s 4G b c; echo plain > d`)
	if c := changesOf(t, w); c["a"].Refused+c["d"].Refused != "" || !strings.Contains(c["b"].Refused, "holes") || c["c"].Refused == "" {
		t.Fatalf("%+v", c)
	}
	shell(t, w.path(upperDir), `ln d e`)
	info, _ := os.Stat(w.path(upperDir, "e"))
	free := freeBytes{spent: maxFreeBytes}
	if first, second := free.spend(info), free.spend(info); first != nil || second == nil {
		t.Fatal(first, second)
	}
	if err := checkRoom(w.dir, 1<<60); !errors.Is(err, syscall.ENOSPC) {
		t.Fatal(err)
	}
}

func TestStashComesBackAndBelongsToTheRepositorysOwner(t *testing.T) {
	w, _ := begin(t, firstCommit, Visibility{})
	shell(t, w.path(upperDir), `git clone -q `+w.Root()+` .; echo stashed > a; git stash -q`)
	if os.Geteuid() == 0 {
		shell(t, w.Root(), `chown -R 1:1 .; chmod 755 `+filepath.Dir(w.Root()))
	}
	if _, err := w.Apply(t.Context(), Choice{}); err != nil {
		t.Fatal(err)
	}
	if got := shell(t, w.Root(), `GIT_DIR=.git git show hutch/job-stash:a; find . ! -uid "$(stat -c %u .)"`); got != "stashed" {
		t.Fatal(got)
	}
}

func TestOnlyCachesMayBeDropped(t *testing.T) {
	caches, built := Set{Ignored: []Path{"src/__pycache__"}}, Set{Ignored: []Path{"node_modules", "dist"}}
	if !caches.Spent() || built.Spent() {
		t.Fatal(caches.Spent(), built.Spent())
	}
}

func TestAddressesLoseTheirCredentials(t *testing.T) {
	for address, want := range map[string]string{
		"https://me:pw@example.com/r":    "https://example.com/r",
		"https://me:p/w@example.com/r":   "https://example.com/r",
		"https://example.com/r?token=pw": "https://example.com/r",
		"ssh://git:pw@example.com/r":     "ssh://example.com/r",
		"ssh://git@example.com/r":        "ssh://git@example.com/r",
		"git@example.com:r":              "git@example.com:r",
	} {
		if got := withoutCredentials(address); got != want {
			t.Errorf("%s gave %s", address, got)
		}
	}
}
