// Package toolchain works out which folders make the programs on a user's PATH
// work in a sandbox of the host template, and what in them must stay hidden.
//
// It is on the path of every run, so it starts no process and lists only a few
// small folders.
package toolchain

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/hostroot"
	"github.com/hutchbox/hutch/internal/workspace"
)

const (
	// MaxTrees leaves room for the workspace's among a sandbox's shares.
	MaxTrees = 64
	// maxHops bounds a chain of links.
	maxHops = 8
)

// Host is the user's side.
type Host struct {
	Home   string
	Getenv func(name string) string
	// Command is the program that the run starts, as it was typed.
	Command string
	// Workspace, if set, is shown by other means.
	Workspace string
	// Repository is that folder, even in a run that does not show it. Its links
	// are never followed, since whoever wrote it chose them.
	Repository string
	// Data is hutch's data directory, which is never shown.
	Data string
}

// Tree is a folder to show read-only.
type Tree struct {
	// Path is where programs expect it, and Source the same without links.
	Path, Source string
	// Hidden are the relative paths in it that are likely to hold credentials.
	Hidden []string
}

// View is what a sandbox needs.
type View struct {
	Trees []Tree
	// Blank are the folders within Trees to show empty.
	Blank []string
	// Path is the part of the user's PATH that works inside, in order.
	Path []string
	Env  map[string]string
	// Files go in the sandbox's home directory.
	Files map[string][]byte
	// Excess are the folders left out because there were MaxTrees already.
	Excess []string
	// Unreached is the folder that Command leads to, if it may hold more than
	// programs and so is not shown.
	Unreached string
}

type finder struct {
	Host
	View
	// homes is Home with and without links.
	homes   []string
	scanned map[string]bool
}

// Find looks at the folders on the host's PATH.
func Find(host Host) View {
	f := &finder{Host: host, View: View{Env: map[string]string{}, Files: map[string][]byte{}}, scanned: map[string]bool{}}
	if filepath.IsAbs(host.Home) {
		f.homes = []string{filepath.Clean(host.Home), f.resolve(host.Home)}
	}
	for _, dir := range filepath.SplitList(host.Getenv("PATH")) {
		f.addToPath(dir)
	}
	for _, l := range layouts {
		if l.program != "" && f.lookPath(l.program) != "" {
			f.showLayout(l, f.rootOf(l))
		}
	}
	f.followCommand()
	for _, dir := range f.Path {
		f.followLinksIn(dir)
	}
	for _, name := range homeVariables {
		if dir := f.resolve(host.Getenv(name)); dir != "" && f.sees(dir) {
			f.Env[name] = dir
		}
	}
	return f.View
}

func (f *finder) addToPath(given string) {
	dir := f.resolve(given)
	if f.inWorkspace(given) {
		dir = filepath.Clean(given)
	} else if l, root := f.layoutOf(filepath.Clean(given)); dir != "" && root != "" {
		f.showLayout(l, root) // its shims name it by this path, links and all
	}
	if dir == "" || slices.Contains(f.Path, dir) {
		return
	}
	if !f.sees(dir) && !f.showInstallation(dir) {
		f.show(dir, nil)
	}
	if f.sees(dir) {
		f.Path = append(f.Path, dir)
	}
}

func (f *finder) lookPath(program string) string {
	for _, dir := range f.Path {
		if path := filepath.Join(dir, program); unix.Access(path, unix.X_OK) == nil {
			return path
		}
	}
	return ""
}

func (f *finder) followCommand() {
	path := f.Command
	if !strings.Contains(path, "/") {
		path = f.lookPath(path)
	}
	if !filepath.IsAbs(path) || !f.sees(path) {
		return
	}
	f.follow(path)
	if target := f.resolve(path); target != "" && !f.sees(target) && !f.inWorkspace(path) {
		f.Unreached = filepath.Dir(target)
	}
}

// followLinksIn passes over the distribution's own folders, which are large and
// lead nowhere else.
func (f *finder) followLinksIn(dir string) {
	if f.scanned[dir] || hostroot.Shows(dir) && !within(dir, "/usr/local") {
		return
	}
	f.scanned[dir] = true
	for _, entry := range list(dir) {
		if entry.Type() == fs.ModeSymlink {
			f.follow(filepath.Join(dir, entry.Name()))
		}
	}
}

// follow shows the installation behind each link that path leads through.
func (f *finder) follow(path string) {
	for range maxHops {
		target, err := os.Readlink(path)
		from := filepath.Dir(path)
		if holder := f.resolve(from); err != nil || holder == "" || within(holder, f.Repository) {
			return
		}
		if path = filepath.Clean(target); !filepath.IsAbs(target) {
			path = filepath.Join(from, target)
		}
		dir := filepath.Dir(path)
		if dir == from || f.inWorkspace(dir) {
			continue
		}
		for _, dir := range []string{dir, f.resolve(dir)} {
			if dir != "" && !f.sees(dir) && !f.showInstallation(dir) && f.isApplication(dir) {
				f.show(dir, nil)
			}
		}
	}
}

// showInstallation shows what dir is a part of, and reports whether it knew.
func (f *finder) showInstallation(dir string) bool {
	if l, root := f.layoutOf(dir); root != "" {
		return f.showLayout(l, root)
	}
	if before, _, found := strings.Cut(dir+"/", "/node_modules/"); found {
		return f.show(before+"/node_modules", nil)
	}
	if rest, found := strings.CutPrefix(dir, "/opt/"); found {
		name, _, _ := strings.Cut(rest, "/")
		if f.show("/opt/"+name, credentialFiles) {
			return true
		}
	}
	if !slices.Contains([]string{"bin", "sbin", "condabin"}, filepath.Base(dir)) {
		return false
	}
	prefix := filepath.Dir(dir)
	marked := slices.ContainsFunc(installMarks, func(mark string) bool { return exists(filepath.Join(prefix, mark)) })
	// A project that is its own virtual environment holds more than programs.
	if marked && !f.isUserBase(prefix) && !exists(filepath.Join(prefix, ".git")) && f.show(prefix, credentialFiles) {
		f.follow(filepath.Join(dir, "python"))
		return true
	}
	if !f.show(dir, nil) {
		return false
	}
	switch {
	case f.isUserBase(prefix):
		f.showUserSites(prefix)
	case !slices.Contains(f.homes, prefix):
		for _, name := range programDirs {
			f.show(filepath.Join(prefix, name), nil)
		}
	}
	return true
}

// isUserBase is true of ~/.local, most of which is other programs' private data.
func (f *finder) isUserBase(dir string) bool { return filepath.Base(dir) == ".local" }

// isApplication is true of a folder such as ~/.local/share/claude/versions, as
// against one of the user's own, or the top of an application's data.
func (f *finder) isApplication(dir string) bool {
	for _, place := range []string{"/.local/share/", "/.local/lib/", "/.local/opt/", "/.codex/packages/"} {
		if _, rest, found := strings.Cut(dir, place); found && (strings.Contains(rest, "/") || place != "/.local/share/") {
			return true
		}
	}
	return false
}

// showUserSites serves what `pip install --user` put in ~/.local/bin. The
// sandbox's own user site stays writable, and leads on to the host's.
func (f *finder) showUserSites(base string) {
	for _, site := range match(base, "lib/python*/site-packages") {
		if path := filepath.Join(base, site); f.show(path, nil) {
			f.Files[filepath.Join(".local", site, "hutch-host.pth")] = siteLink(path)
		}
	}
}

func (f *finder) rootOf(l layout) string {
	if root := f.Getenv(l.variable); filepath.IsAbs(root) {
		return filepath.Clean(root)
	}
	return filepath.Join(f.Home, l.folder)
}

func (f *finder) layoutOf(dir string) (_ layout, root string) {
	for _, l := range layouts {
		if root := f.rootOf(l); filepath.IsAbs(root) && within(dir, root) {
			return l, root
		}
		if before, _, found := strings.Cut(dir+"/", "/"+l.folder+"/"); found {
			return l, before + "/" + l.folder
		}
	}
	return layout{}, ""
}

func (f *finder) showLayout(l layout, root string) bool {
	private := slices.Clone(l.private)
	if !f.sees(root) {
		for _, pattern := range l.installs {
			for _, install := range match(root, pattern) {
				private = append(private, presentIn(root, install, credentialFiles)...)
			}
		}
		if !f.show(root, private) {
			return false
		}
		for _, blank := range l.blank {
			for _, name := range match(root, blank) {
				f.Blank = append(f.Blank, filepath.Join(root, name))
			}
		}
	}
	if l.variable != "" {
		f.Env[l.variable] = root
	}
	for _, name := range l.choices {
		if value := f.Getenv(name); value != "" {
			f.Env[name] = value
		}
	}
	for _, name := range l.pins {
		if pins := readPins(f.Home, name); pins != nil {
			f.Files[name] = pins
		}
	}
	return true
}

// show adds a tree, less what private matches and the likely secrets at its top.
func (f *finder) show(path string, private []string) bool {
	if f.sees(path) {
		return true
	}
	source := f.resolve(path)
	if source == "" || !f.mayShow(path) || !f.mayShow(source) || !isUsable(source) {
		return false
	}
	if len(f.Trees) == MaxTrees {
		if !slices.Contains(f.Excess, path) {
			f.Excess = append(f.Excess, path)
		}
		return false
	}
	tree := Tree{Path: path, Source: source, Hidden: presentIn(source, ".", private)}
	if !strings.HasSuffix(source, "/nix/store") && filepath.Base(source) != "node_modules" {
		tree.Hidden = append(tree.Hidden, secretsAtTop(source, private == nil)...)
	}
	f.Trees = slices.DeleteFunc(f.Trees, func(inner Tree) bool {
		rel, err := filepath.Rel(source, inner.Source)
		if err == nil && filepath.IsLocal(rel) {
			for _, hidden := range inner.Hidden {
				tree.Hidden = append(tree.Hidden, filepath.Join(rel, hidden))
			}
		}
		return inner.Path == filepath.Join(path, rel) && within(inner.Path, path)
	})
	slices.Sort(tree.Hidden)
	tree.Hidden = slices.Compact(tree.Hidden)
	f.Trees = append(f.Trees, tree)
	return true
}

// secretsAtTop spares programs, such as one named "secrets".
func secretsAtTop(dir string, plain bool) (names []string) {
	entries := list(dir)
	for _, entry := range entries {
		name := entry.Name()
		if name == ".git" && plain && !slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return e.Name() == "shims" }) {
			names = append(names, name)
		} else if workspace.LikelySecret(name) && (strings.Contains(name, ".") || !isProgram(filepath.Join(dir, name))) {
			names = append(names, name)
		}
	}
	return names
}

// sharedFolders are not one tool's, although they may turn up on a PATH.
var sharedFolders = []string{"/home", "/root", "/tmp", "/var", "/var/tmp", "/opt", "/srv", "/mnt", "/media"}

// machineTrees hold no program that would work in a sandbox.
var machineTrees = []string{"/proc", "/sys", "/dev", "/etc", "/boot", "/run", "/snap", "/.hutch"}

func (f *finder) mayShow(dir string) bool {
	holds := func(other string) bool { return other != "" && within(other, dir) }
	isPersonal := func(home string) bool {
		return holds(home) || slices.ContainsFunc([]string{".local", ".local/share", ".config", ".cache"}, func(name string) bool { return dir == filepath.Join(home, name) })
	}
	return dir != "/" && !slices.Contains(sharedFolders, dir) && filepath.Dir(dir) != "/home" &&
		!slices.ContainsFunc(machineTrees, func(tree string) bool { return within(dir, tree) }) &&
		!slices.ContainsFunc(f.homes, isPersonal) &&
		!holds(f.Workspace) && !f.inWorkspace(dir) && !holds(f.Data) && !within(dir, f.Data)
}

// resolve returns an absolute path without links, or "" if there is none or one
// of the links is the repository's.
func (f *finder) resolve(path string) string {
	resolved, planted := workspace.Resolve(f.Repository, path)
	if planted {
		return ""
	}
	return resolved
}

func (f *finder) inWorkspace(path string) bool {
	return f.Workspace != "" && within(filepath.Clean(path), f.Workspace)
}

// sees reports whether the sandbox has path as things stand.
func (f *finder) sees(path string) bool {
	return hostroot.Holds(path) || f.inWorkspace(path) || slices.ContainsFunc(f.Trees, func(t Tree) bool { return within(path, t.Path) })
}
