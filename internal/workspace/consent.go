package workspace

import (
	"context"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"unicode"
)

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
		".dir-locals*.el", ".exrc", ".vimrc", ".nvimrc", ".nvim.lua", ".lazy.lua",
	}},
	{"an agent obeys it", []string{
		".claude", ".claude.json", ".codex", ".gemini", ".copilot", ".cursor", ".cursorrules", ".windsurf*", ".agents", ".aider*", ".continue", ".opencode", "opencode.json*",
		".mcp.json", "claude.md", "claude.local.md", "agents.md", "gemini.md", ".github/copilot*", ".github/hooks", ".github/agents", ".github/instructions", "hutch.toml",
	}},
	{"a shell runs it", []string{
		".envrc", ".env", ".autoenv*", ".bashrc", ".bash_*", ".profile", ".zshrc", ".zshenv", ".zprofile", ".zlogin", "config.fish",
		"mise.toml", ".mise*", "mise.*.toml", ".tool-versions", ".gdbinit", ".lldbinit",
	}},
	{"git runs or obeys it", []string{
		".husky", ".githooks", ".pre-commit-config.y*ml", "lefthook*", ".lefthook*", ".gitmodules", ".gitconfig", ".gitattributes", ".lfsconfig",
	}},
	{"a package manager obeys it", []string{".npmrc", ".yarnrc*", ".yarn/releases", ".yarn/plugins", ".pnpmfile.*", ".cargo", ".mvn"}},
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
// git's test for a bare repository.
func (sc *scanner) looksLikeGitDir(dir Path) bool {
	has := func(name string) bool {
		ours, _ := lstat(sc.upper, dir.join(name))
		theirs, _ := lstat(sc.host, dir.join(name))
		return ours != nil && !isWhiteout(ours) || theirs != nil
	}
	return has("HEAD") && (has("commondir") || has("objects") && has("refs"))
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
	if c.New.Kind != Link {
		return "", nil
	}
	// A link on the way to such a file could put any other in its place.
	if foldName(c.Path.base()) == ".github" || foldName(c.Path.base()) == ".yarn" {
		return "it is a link in place of a folder that the host runs files from", nil
	}
	target, err := sc.linkTarget(c)
	if err != nil || !leadsOut(c.Path, target) && !sc.isHidden(c.Path.dir().join(target)) {
		return "", err
	}
	return "it is a link to something that the sandbox could not see", nil
}

// linkTarget prefers the frozen target, since the link may have changed again.
func (sc *scanner) linkTarget(c Change) (string, error) {
	if !sc.keep {
		return sc.upper.Readlink(string(c.Path))
	}
	target, err := os.ReadFile(sc.work.contents().path(c.New))
	return string(target), err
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
			case strings.HasPrefix(s.key, "include") && strings.HasSuffix(s.key, ".path"):
				add(gitDir, s.value)
			}
		}
	}
	return watched
}
