package test

import (
	"strings"
	"testing"
)

// toolchainHome lays out installations as their installers do, each with a
// credential where its tool would keep one.
const toolchainHome = `cd ~; secret() { mkdir -p "$(dirname "$1")"; echo ` + realKey + ` > "$1"; }
	tool() { mkdir -p "$(dirname "$1")"; printf '#!/bin/sh\n%s\n' "$2" > "$1"; chmod +x "$1"; }
	node=.nvm/versions/node/v22.1.0; mkdir -p $node/bin $node/include/node
	tool $node/lib/node_modules/agent/cli 'echo nvm'; ln -s ../lib/node_modules/agent/cli $node/bin/from-nvm; secret $node/etc/npmrc
	tool .pyenv/versions/3.12.1/bin/from-pyenv 'echo pyenv'; secret .pyenv/versions/3.12.1/pip.conf; echo 3.12.1 > .pyenv/version
	tool .pyenv/shims/from-pyenv 'exec "$PYENV_ROOT/versions/$(cat "$PYENV_ROOT/version")/bin/from-pyenv"'
	tool .cargo/bin/rustup 'exec "$RUSTUP_HOME/toolchains/stable/bin/rustc"'; secret .cargo/credentials.toml
	tool .rustup/toolchains/stable/bin/rustc 'echo rustup'
	tool .asdf/installs/ruby/3.3/bin/from-asdf 'echo asdf'; echo 'ruby 3.3' > .tool-versions; secret .asdf/installs/ruby/3.3/etc/gemrc
	tool .asdf/shims/from-asdf 'exec "$ASDF_DATA_DIR/installs/$(tr " " / < ~/.tool-versions)/bin/from-asdf"'
	tool .local/share/app/versions/1.0 'echo local'; ln -s ~/.local/share/app/versions/1.0 .local/bin/from-local; secret .local/share/app/token
	tool go/bin/from-go 'echo go'; secret go/pkg/mod/private/a.go
	tool 'my scripts/from-scripts' 'echo scripts'; secret 'my scripts/.env'
	tool Downloads/stray 'echo stray'; ln -s ~/Downloads/stray .local/bin/; secret Downloads/taxes
	secret .ssh/id_ed25519; secret .npmrc; secret notes/bin/diary
	cd -; mkdir -p .venv/bin; ln -s ~/notes/bin/diary .venv/bin/python
`

func TestToolchainsInTheHomeDirectoryWorkWithoutItsSecrets(t *testing.T) {
	t.Parallel()
	for name, user := range map[string]bool{"root": false, "user": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := newLaptop(t, user, toolchainHome)
			path := "~/.nvm/versions/node/v22.1.0/bin:~/.pyenv/shims:~/.cargo/bin:~/.asdf/shims:~/.local/bin:~/go/bin:~/my scripts:~:.:" + l.dir + "/.venv/bin:/usr/bin:/bin"
			l.env = append(l.env, "PATH="+strings.ReplaceAll(path, "~", l.home))

			result := l.run("--", "bash", "-c", `echo $(from-nvm; from-pyenv; rustup; from-asdf; from-local; from-go; from-scripts)
				grep -rs `+realKey+` "$0" .venv/bin/python; touch "$0/.pyenv/new" "$0/go/bin/new" 2>&1; ls -A "$0" "$0/.cargo"`, l.home)
			wantText(t, result.Stdout, "nvm pyenv rustup asdf local go scripts\n", "!"+realKey, "!.ssh", "!Downloads", "!notes", "!credentials")
			if n := strings.Count(result.Stdout, "Read-only file system"); n != 2 {
				t.Errorf("%d of two writes were refused: %v", n, result)
			}
			if user {
				return
			}
			wantText(t, l.hutch("run", "--", "stray").Stderr, "--mount "+l.home+"/Downloads")
			wantText(t, l.run("--mount", l.home+"/Downloads", "--", "stray").Stdout, "stray")
			wantText(t, l.run("--no-toolchains", "--", "sh", "-c", `echo $PATH; ls "$0" 2>&1 || true`, l.home).Stdout, "No such file", "!.pyenv")
		})
	}
}
