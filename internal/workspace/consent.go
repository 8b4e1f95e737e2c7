package workspace

import (
	"bytes"
	"context"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"unicode"
)

// maxRulesSize bounds a .gitignore that is compared rule by rule.
const maxRulesSize = 1 << 20

// runLater lists, in lower case, the files and folders that something on the
// host acts on without being asked. A pattern may span two names.
var runLater = []struct {
	why      string
	patterns []string
}{
	{"CI runs it", []string{
		".github/workflows", ".github/actions", ".gitea", ".forgejo", ".gitlab-ci*", ".gitlab", ".circleci", ".buildkite", ".ci", ".woodpecker*",
		".travis.yml", ".drone.yml", ".cirrus.yml", "jenkinsfile*", "azure-pipelines*", "bitbucket-pipelines.yml", "appveyor.yml", ".appveyor.yml", "cloudbuild.*",
	}},
	{"an editor runs it", []string{
		".vscode", "*.code-workspace", ".idea", ".run", ".zed", ".fleet", ".helix", ".devcontainer", ".devcontainer.json", "*.sublime-project",
		".dir-locals*.el", ".exrc", ".vimrc", ".nvimrc", ".nvim.lua", ".lazy.lua", ".vim", ".neoconf.json",
	}},
	{"an agent obeys it", []string{
		".claude", ".claude.json", ".codex", ".gemini", ".copilot", ".cursor", ".cursorrules", ".windsurf*", ".agents", ".aider*", ".continue", ".opencode", "opencode.json*",
		".mcp.json", "claude.md", "claude.local.md", "agents.md", "gemini.md", ".github/copilot*", ".github/hooks", ".github/agents", ".github/instructions", "hutch.toml",
		"agents.override.md", ".github/prompts", ".github/skills", ".clinerules", ".roo", ".kiro", ".qwen", ".junie", ".amazonq",
	}},
	{"a shell runs it", []string{
		".envrc", ".env", ".autoenv*", ".bashrc", ".bash_*", ".profile", ".zshrc", ".zshenv", ".zprofile", ".zlogin", "config.fish",
		"mise.toml", ".mise*", "mise.*.toml", ".tool-versions", ".gdbinit", ".lldbinit", ".direnv", ".config/mise*",
	}},
	{"git runs or obeys it", []string{
		".husky", ".githooks", ".pre-commit-config.y*ml", "lefthook*", ".lefthook*", ".gitmodules", ".gitconfig", ".gitattributes", ".lfsconfig",
	}},
	{"a package manager obeys it", []string{".npmrc", ".yarnrc*", ".yarn/releases", ".yarn/plugins", ".pnpmfile.*", ".cargo", ".mvn", ".bundle", "bunfig.toml", "rust-toolchain*"}},
	{"a version control system obeys it", []string{".hg", ".jj", ".sl", ".svn"}},
}

func whyRunLater(p Path) string {
	names := strings.Split(foldName(string(p)), "/")
	for _, group := range runLater {
		for i, name := range names {
			if matchesAny(group.patterns, name) || i > 0 && matchesAny(group.patterns, names[i-1]+"/"+name) {
				return group.why
			}
		}
	}
	return ""
}

// foldName drops the differences that some file system ignores.
func foldName(name string) string {
	return strings.Map(func(r rune) rune {
		if unicode.Is(unicode.Cf, r) {
			return -1
		}
		return unicode.ToLower(unicode.ToUpper(r))
	}, name)
}

// isGitName reports whether some file system takes name for .git.
func isGitName(name string) bool {
	name, _, _ = strings.Cut(foldName(name), ":")
	name, _, _ = strings.Cut(name, `\`)
	name = strings.TrimRight(name, ". ")
	return name == gitName || name == "git~1"
}

func isGitPart(name string) bool {
	return slices.Contains([]string{"head", "objects", "refs", "commondir", "config", "hooks"}, foldName(name))
}

// looksLikeGitDir reports whether dir, with both sides' entries, would pass
// git's test for a bare repository. It goes by the names that the scan listed,
// since a running sandbox could take one away for the moment of a second look.
func looksLikeGitDir(host *os.Root, dir Path, listed []string) bool {
	has := func(name string) bool {
		theirs, _ := lstat(host, dir.join(name))
		return theirs != nil || slices.ContainsFunc(listed, func(ours string) bool { return foldName(ours) == foldName(name) })
	}
	return has("HEAD") && (has("commondir") || has("objects") && has("refs"))
}

const makesGitDir = "git would take its folder for a repository, and run what that names"

// refuseGitDirs marks the changes that would complete a repository with what the
// folder has gained since they were reviewed, perhaps from another run.
func refuseGitDirs(host *os.Root, changes []Change) {
	parts := map[Path][]string{}
	for _, c := range changes {
		for at := range c.Path.upwards {
			if name := foldName(at.base()); isGitPart(name) && !slices.Contains(parts[at.dir()], name) {
				parts[at.dir()] = append(parts[at.dir()], name)
			}
		}
	}
	maps.DeleteFunc(parts, func(dir Path, names []string) bool { return !looksLikeGitDir(host, dir, names) })
	for i, c := range changes {
		for at := range c.Path.upwards {
			if parts[at.dir()] != nil && isGitPart(at.base()) {
				changes[i].Refused = makesGitDir
			}
		}
	}
}

func (sc *scanner) whyConsent(c Change) (string, error) {
	if why := whyRunLater(c.Path); why != "" {
		return why, nil
	}
	for _, watched := range sc.watched {
		if c.Path.Within(watched) || watched.Within(c.Path) {
			return "your git config or a link makes the host run it", nil
		}
	}
	if foldName(c.Path.base()) == ".gitignore" && sc.mayReveal(c) {
		return "it may stop ignoring files that were hidden, and so show them to the next run", nil
	}
	if c.Old.Kind == File && c.New.Kind == File && c.Old.Size > 0 && sc.turnsBinary(c) {
		return "it was text and now has a NUL byte, so no diff shows what changed", nil
	}
	if c.New.Kind != Link {
		return "", nil
	}
	// A link on the way to such a file could put any other in its place.
	if foldName(c.Path.base()) == ".github" || foldName(c.Path.base()) == ".yarn" {
		return "it is a link in place of a folder that the host runs files from", nil
	}
	target, err := sc.newText(c)
	if err != nil || !leadsOut(c.Path, target) && !sc.mayReachUnseen(c.Path, target) {
		return "", err
	}
	return "it is a link to something that the sandbox could not see", nil
}

// newText returns a small file's text or a link's target. It prefers the frozen
// one, since the sandbox may have changed it again.
func (sc *scanner) newText(c Change) (string, error) {
	if !sc.keep || c.New.Digest == "" {
		return textAt(sc.upper, c.Path)
	}
	text, err := os.ReadFile(sc.work.contents().path(c.New))
	return string(text), err
}

func textAt(root *os.Root, p Path) (string, error) {
	text := cappedBuffer{most: maxRulesSize}
	_, err := readEntry(root, p, &text)
	return text.String(), err
}

func (sc *scanner) turnsBinary(c Change) bool {
	open := func(root *os.Root) (*os.File, error) {
		f, _, err := openRegular(root, c.Path)
		return f, err
	}
	if isBinary(open(sc.host)) {
		return false
	}
	if sc.keep {
		return isBinary(os.Open(sc.work.contents().path(c.New)))
	}
	return isBinary(open(sc.upper))
}

// isBinary is git's test, for a file that was just opened. It closes the file.
func isBinary(f *os.File, err error) bool {
	if err != nil {
		return false
	}
	defer f.Close()
	start, _ := io.ReadAll(io.LimitReader(f, 8000))
	return bytes.IndexByte(start, 0) >= 0
}

// mayReveal reports whether a change to a .gitignore could take a hidden file
// out of its rules.
func (sc *scanner) mayReveal(c Change) bool {
	if !slices.ContainsFunc(sc.work.Hidden, func(h Hidden) bool { return h.Why == Ignored && h.Path.Within(c.Path.dir()) }) {
		return false
	}
	if c.New.Kind == Link || max(c.Old.Size, c.New.Size) > maxRulesSize {
		return true
	}
	before, oldErr := textAt(sc.host, c.Path)
	after, newErr := sc.newText(c)
	return oldErr != nil || newErr != nil || !onlyIgnoresMore(before, after)
}

// onlyIgnoresMore reports whether after has every rule of before, in order, and
// no exception of its own.
func onlyIgnoresMore(before, after string) bool {
	rules := func(text string) (rules []string) {
		for line := range strings.Lines(strings.TrimPrefix(text, "\ufeff")) {
			if line = strings.TrimSuffix(strings.TrimSuffix(line, "\n"), "\r"); line != "" && line[0] != '#' {
				rules = append(rules, line)
			}
		}
		return rules
	}
	missing := rules(before)
	for _, rule := range rules(after) {
		if len(missing) > 0 && rule == missing[0] {
			missing = missing[1:]
		} else if rule[0] == '!' {
			return false
		}
	}
	return len(missing) == 0
}

// mayReachUnseen reports whether a link at p could get to something hidden, or
// out of the folder, by way of other links. The sandbox can add those later, so
// it is enough that the target has a hidden name in it.
func (sc *scanner) mayReachUnseen(p Path, target string) bool {
	full := p.dir().join(target)
	if sc.isHidden(full) || slices.ContainsFunc(strings.Split(target, "/"), func(name string) bool { return sc.hiddenNames[name] }) {
		return true
	}
	for at := range full.upwards {
		if resolved, err := filepath.EvalSymlinks(filepath.Join(sc.work.Root(), string(at))); err == nil {
			rel, err := filepath.Rel(sc.work.Root(), resolved)
			return err != nil || leadsOut(top, rel) || sc.isHidden(Path(rel))
		}
	}
	return false
}

// leadsOut reports whether a link at p could lead out of the workspace or into
// a .git. Going up after going down counts, since it may pass through a link.
func leadsOut(p Path, target string) bool {
	descended := false
	for name := range strings.SplitSeq(target, "/") {
		if name == ".." && descended || isGitName(name) {
			return true
		}
		descended = descended || name != ".." && name != "." && name != ""
	}
	return path.IsAbs(target) || !filepath.IsLocal(path.Join(string(p.dir()), target))
}

// findWatched lists the other paths in the folder that the host runs: those
// that git's config names, and the targets of links among the hooks and among
// the files that are run later.
func (sc *scanner) findWatched(ctx context.Context) (watched []Path) {
	root := sc.work.Root()
	add := func(base, name string) {
		if !filepath.IsAbs(name) {
			name = filepath.Join(base, name)
		}
		resolved, _ := filepath.EvalSymlinks(name)
		for _, name := range []string{name, resolved} {
			if rel, err := filepath.Rel(root, name); err == nil && filepath.IsLocal(rel) && rel != "." {
				watched = append(watched, Path(rel))
			}
		}
	}
	addLinks := func(dir string) {
		_ = filepath.WalkDir(dir, func(name string, entry fs.DirEntry, _ error) error {
			if entry != nil && entry.Type() == fs.ModeSymlink {
				target, _ := os.Readlink(name)
				add(filepath.Dir(name), target)
			}
			return nil
		})
	}
	names, _, _ := readNames(sc.host, top)
	for _, name := range names {
		if whyRunLater(Path(name)) != "" || name == ".github" {
			addLinks(filepath.Join(root, name))
		}
	}
	for _, r := range sc.work.Repos {
		g, gitDir := sc.git(r.Path), filepath.Dir(string(r.Objects))
		addLinks(filepath.Join(gitDir, "hooks"))
		config, _ := readConfig(ctx, g)
		for _, s := range config {
			switch {
			case s.key == "core.hookspath" || s.key == "core.fsmonitor":
				add(g.dir, s.value)
				if filepath.IsLocal(s.value) && s.key == "core.hookspath" {
					addLinks(filepath.Join(g.dir, s.value))
				}
			case strings.HasPrefix(s.key, "include") && strings.HasSuffix(s.key, ".path"):
				add(gitDir, s.value)
			}
		}
	}
	return watched
}
