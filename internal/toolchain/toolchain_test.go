package toolchain

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// lay makes files, folders (a final slash) and links ("name -> target") in a new
// home directory, for which ~ stands.
func lay(t *testing.T, entries ...string) (home string) {
	home, _ = filepath.EvalSymlinks(t.TempDir())
	for _, entry := range entries {
		name, target, isLink := strings.Cut(strings.ReplaceAll(entry, "~", home), " -> ")
		err := os.MkdirAll(filepath.Dir(home+"/"+name), 0o755)
		if isLink && err == nil {
			err = os.Symlink(target, home+"/"+name)
		} else if err == nil && !strings.HasSuffix(name, "/") {
			err = os.WriteFile(home+"/"+name, []byte("[tools]\nnode = '22'\n[env]\nKEY = 'HIDDEN'\n"), 0o755)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	return home
}

func find(home, path string) View {
	env := map[string]string{"PATH": strings.ReplaceAll(path, "~", home)}
	return Find(Host{Home: home, Getenv: func(name string) string { return env[name] }, Workspace: home + "/src/app", Repository: home + "/src/app", Data: home + "/.local/share/hutch"})
}

func TestWhatIsShownOfEachKindOfInstallation(t *testing.T) {
	for name, c := range map[string]struct {
		path    string
		entries []string
		// want has each tree, with what is hidden in it.
		want string
	}{
		"nvm":   {"~/.nvm/v1/bin", []string{".nvm/v1/bin/node", ".nvm/v1/include/node/", ".nvm/v1/etc/npmrc", ".nvm/.npmrc"}, "~/.nvm/v1[etc/npmrc]"},
		"fnm":   {"~/shell/bin", []string{"shell -> ~/fnm/v1", "fnm/v1/bin/node", "fnm/v1/include/node/"}, "~/fnm/v1[]"},
		"cargo": {"~/.cargo/bin", []string{".cargo/bin/rustup", ".cargo/credentials.toml", ".rustup/toolchains/"}, "~/.cargo/bin[] ~/.rustup[]"},
		"pyenv": {"~/.pyenv/shims:~/.pyenv/bin", []string{".pyenv/shims/", ".pyenv/bin/", ".pyenv/.git/", ".pyenv/versions/3/envs/a/pip.conf"}, "~/.pyenv[versions/3/envs/a/pip.conf]"},
		"volta": {"~/.volta/bin", []string{".volta/bin/", ".volta/tools/image/node/22/etc/npmrc"}, "~/.volta[tools/image/node/22/etc/npmrc]"},
		"conda": {"~/conda/condabin", []string{"conda/condabin/", "conda/conda-meta/state", "conda/.condarc"}, "~/conda[.condarc conda-meta/state]"},
		"pipx": {
			"~/.local/bin", []string{".local/bin/a -> ~/.local/share/pipx/venvs/a/bin/a", ".local/share/pipx/venvs/a/bin/a", ".local/share/keyrings/", ".local/lib/python3.12/site-packages/"},
			"~/.local/bin[] ~/.local/lib/python3.12/site-packages[] ~/.local/share/pipx/venvs[]",
		},
		"an npm prefix": {"~/.local/bin", []string{".local/bin/a -> ../lib/node_modules/a/cli", ".local/lib/node_modules/a/cli", ".local/etc/npmrc"}, "~/.local/bin[] ~/.local/lib/node_modules[]"},
		"a project":     {"~/tool/bin", []string{"tool/bin/a", "tool/lib/", "tool/pyvenv.cfg", "tool/.git/", "tool/.env"}, "~/tool/bin[] ~/tool/lib[]"},
		"scripts":       {"~/bin", []string{"bin/secrets", "bin/.env", "bin/id_rsa.key", "bin/.git/", "lib/"}, "~/bin[.env .git id_rsa.key]"},
		"stray links": {
			"~/bin", []string{"bin/a -> ~/Documents/a", "Documents/a", "bin/b -> ~/.local/share/app/b", ".local/share/app/b", "bin/c -> c", "bin/d -> ~/d", "d", "bin/e -> /etc/passwd"},
			"~/bin[]",
		},
		"too much":      {"~:~/.local:~/.config:~/src:/:/tmp:/etc:~/.local/share/hutch/bin:.:bin:~/missing:~/file", []string{".config/", "src/app/", ".local/share/hutch/bin/", "file"}, ""},
		"the workspace": {"~/src/app/bin:~/src/app/out", []string{"src/app/bin/a -> ~/tool/bin/a", "src/app/out -> ~/tool/bin", "tool/bin/a"}, ""},
		"the workspace by another name": {
			"~/code/app/out:~/code/app/bin:~/bin",
			[]string{"code -> src", "src/app/out -> ~/private", "private/", "bin/a -> ~/code/app/bin/a", "src/app/bin/a -> ~/tool/bin/a", "tool/bin/a"}, "~/bin[]",
		},
	} {
		t.Run(name, func(t *testing.T) {
			home := lay(t, c.entries...)
			var got []string
			for _, tree := range find(home, c.path).Trees {
				got = append(got, fmt.Sprint(strings.Replace(tree.Path, home, "~", 1), tree.Hidden))
			}
			if slices.Sort(got); strings.Join(got, " ") != c.want {
				t.Errorf("got %s, want %s", got, c.want)
			}
		})
	}
}

func TestARepositorysLinksAreNotFollowedWithoutAWorkspaceEither(t *testing.T) {
	home := lay(t, "app/node_modules/.bin -> ~/private", "private/", "app/bin/a -> ~/tool/bin/a", "tool/bin/a")
	env := map[string]string{"PATH": home + "/app/node_modules/.bin:" + home + "/app/bin"}
	view := Find(Host{Home: home, Getenv: func(name string) string { return env[name] }, Repository: home + "/app"})
	if len(view.Trees) != 1 || view.Trees[0].Source != home+"/app/bin" {
		t.Errorf("shown: %v", view.Trees)
	}
}

func TestPathKeepsItsOrderAndMiseOnlyItsTools(t *testing.T) {
	home := lay(t, "bin/mise", ".local/share/mise/shims/", ".config/mise/config.toml")
	view := find(home, "~/.local/share/mise/shims:/usr/bin:~/gone:~/bin:/usr/bin")
	if want := []string{home + "/.local/share/mise/shims", "/usr/bin", home + "/bin"}; !slices.Equal(view.Path, want) {
		t.Errorf("PATH is %q, want %q", view.Path, want)
	}
	if pins := string(view.Files[miseSettings]); !strings.Contains(pins, "node") || strings.Contains(pins, "HIDDEN") || view.Env["MISE_DATA_DIR"] == "" {
		t.Errorf("mise gets %q and %v", pins, view.Env)
	}
}

func TestALongPathIsCutAndSaysSo(t *testing.T) {
	var dirs []string
	for i := range MaxTrees + 2 {
		dirs = append(dirs, fmt.Sprintf("d%d/", i))
	}
	if view := find(lay(t, dirs...), "~/"+strings.Join(dirs, ":~/")); len(view.Trees) != MaxTrees || len(view.Excess) != 2 {
		t.Errorf("%d trees, and left out: %q", len(view.Trees), view.Excess)
	}
}
