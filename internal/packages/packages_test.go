package packages

import (
	"encoding/base64"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/hutchbox/hutch/internal/netpolicy"
)

// savings are the ways in which editors save one text.
var savings = map[string]func(string) string{
	"plain":            func(text string) string { return text },
	"BOM and CRLF":     func(text string) string { return "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n") },
	"no final newline": strings.TrimSpace,
	"trailing spaces":  func(text string) string { return strings.ReplaceAll(text, "\n", "  \n") + "\n\n" },
	"UTF-16": func(text string) string {
		var out []byte
		for _, unit := range utf16.Encode([]rune("\ufeff" + text)) {
			out = append(out, byte(unit), byte(unit>>8))
		}
		return string(out)
	},
}

// summary has a line for each registry and token, with Basic logins decoded.
func summary(t *testing.T, a Access) (lines []string) {
	for _, r := range a.Registries {
		if _, err := netpolicy.ParseRule(r.Entry()); err != nil {
			t.Error(err)
		}
		lines = append(lines, r.origin())
	}
	for _, token := range a.Tokens {
		value := string(token.Value)
		if pair, err := base64.StdEncoding.DecodeString(value); token.Scheme == "Basic" && err == nil {
			value = string(pair)
		}
		if scope, isRead := strings.CutPrefix(token.Scope, Reads+" "); isRead {
			lines = append(lines, scope+" <- "+value)
		}
	}
	if shown := fmt.Sprintf("%s %s %s %s", a.Env, a.Files, a.SystemFiles, a.Notes); strings.Contains(shown, "SECRET") {
		t.Errorf("a token would be seen: %s", shown)
	}
	slices.Sort(lines)
	return lines
}

// No case has a sparse cargo index, which would be asked about its downloads.
var cases = []struct {
	tool  string
	files map[string]string
	env   []string
	want  []string
}{{
	tool: "npm",
	files: map[string]string{
		"etc/npmrc": "registry=https://overridden.test/\n@sys:registry = \"http://[::1]:4873\"\n",
		".npmrc": "# mine\nregistry = https://a.test/npm/ ; ours\n_auth=" + basic("me", "SECRET1").value + "\n//b.test/x/:_authToken=${TOKEN}\n" +
			"//c.test:8443/:username=me\n//c.test:8443/:_password='U0VDUkVUMw=='\n//localhost:1/:_authToken=SECRET\n//d.test/:_authToken=${UNSET}\n",
	},
	env: []string{"TOKEN=SECRET2", "NPM_CONFIG_@ENV:REGISTRY=https://me:SECRET4@e.test", "npm_execpath=npx", "npm_config_registry=https://project.test"},
	want: []string{
		"http://[::1]:4873", "https://a.test/npm/* <- me:SECRET1", "https://a.test:443", "https://b.test/x/* <- SECRET2", "https://b.test:443",
		"https://c.test:8443", "https://c.test:8443/* <- me:SECRET3", "https://e.test/* <- me:SECRET4", "https://e.test:443",
	},
}, {
	tool:  "npm",
	files: map[string]string{".npmrc": "registry=https://a.test\n_authToken=SECRET\n@x:registry=ftp://me:SECRET@b.test\n", "repo/npmrc": "registry=https://project.test\n"},
	env:   []string{"npm_config_registry=https://other.test", "NPM_CONFIG_GLOBALCONFIG=$HOME/repo/npmrc"},
	want:  []string{"https://a.test/* <- SECRET", "https://a.test:443", "https://other.test:443"},
}, {
	tool: "pip",
	files: map[string]string{
		"etc/pip.conf": "[global]\nindex-url = https://overridden.test/simple\n",
		".config/pip/pip.conf": "[global]\n; ours\nindex_url: https://me%40x:SECRET^@@a.test/api/pypi/simple/\n[install]\nextra-index-url =\n" +
			"    https://b.test/org/p/_packaging/f/pypi/simple\n    http://10.1.2.3:3141/root/+simple\n[freeze]\nindex-url = https://unused.test\n",
		".netrc": "# mine\nmachine b.test\n\tlogin me\n\tpassword \"SECRET 2\"\nmachine unnamed.test login me password SECRET\ndefault login me password SECRET\n",
	},
	env: []string{"PIP_FIND_LINKS=/wheels https://c.test/wheels/"},
	want: []string{
		"http://10.1.2.3:3141", "https://a.test/api/pypi/* <- me@x:SECRET^@", "https://a.test:443",
		"https://b.test/org/* <- me:SECRET 2", "https://b.test:443", "https://c.test:443",
	},
}, {
	tool:  "go",
	files: map[string]string{".netrc": "machine b.test login me password SECRET2\nmachine plain.test login me password SECRET\n"},
	env:   []string{"GOPROXY=https://me:SECRET1@a.test/go|b.test,http://plain.test,file:///cache,direct", "GOSUMDB=sum.test+key"},
	want: []string{
		"http://plain.test:80", "https://a.test/go/* <- me:SECRET1", "https://a.test:443", "https://b.test/* <- me:SECRET2", "https://b.test:443", "https://sum.test:443",
	},
}, {
	tool: "cargo",
	files: map[string]string{
		".cargo/config":           "[source.crates-io]\nreplace-with = 'loop'\n[source.loop]\nreplace-with = 'crates-io'\nregistry = 'https://me:SECRET@a.test/index.git'\n",
		".cargo/credentials.toml": "[registry]\ntoken = 'SECRET'\n[registries.only-in-a-project]\ntoken = 'SECRET'\n",
	},
	env:  []string{"CARGO_REGISTRIES_MY_CORP_INDEX=https://b.test/git"},
	want: []string{"https://a.test/index.git/* <- me:SECRET", "https://a.test:443", "https://b.test:443"},
}, {
	tool: "apt",
	files: map[string]string{
		"apt/sources.list": "# deb http://me:SECRET@off.test/ s main\ndeb [arch=amd64] http://me:SECRET1@a.test/debian s main # ours\n",
		"apt/sources.list.d/more.sources": "Types: deb\nURIs: https://b.test:8443/x\n mirror+file://$HOME/apt/mirrors\nSuites: s\n\n" +
			"Types: deb\nURIs: http://off.test\nEnabled: no\n",
		"apt/mirrors":             "http://c.test/debian\tpriority:1\n",
		"apt/auth.conf.d/my.conf": "machine b.test/x login me password SECRET2\nmachine c.test login me password SECRET\n",
	},
	want: []string{"http://a.test/debian/* <- me:SECRET1", "http://a.test:80", "http://c.test:80", "https://b.test:8443", "https://b.test:8443/x/* <- me:SECRET2"},
}}

const aptConfig = "#!/bin/sh\nprintf \"%s='$HOME/apt/%s'\\n\" sources sources.list moreSources sources.list.d moreLogins auth.conf.d\n"

func TestSettingsAreReadAsPeopleWriteThem(t *testing.T) {
	for i, c := range cases {
		for saving, save := range savings {
			home := t.TempDir()
			write := func(name, text string) {
				_ = os.MkdirAll(filepath.Dir(filepath.Join(home, name)), 0o755)
				if err := os.WriteFile(filepath.Join(home, name), []byte(text), 0o755); err != nil {
					t.Fatal(err)
				}
			}
			write("bin/apt-config", aptConfig)
			for name, text := range c.files {
				write(name, save(strings.ReplaceAll(text, "$HOME", home)))
			}
			env := []string{"HOME=" + home, "PATH=" + home + "/bin"}
			for _, pair := range c.env {
				env = append(env, strings.ReplaceAll(pair, "$HOME", home))
			}
			m := newMachine(env, home+"/repo")
			m.system = home
			if got := summary(t, m.find(t.Context(), c.tool)); !slices.Equal(got, c.want) {
				t.Errorf("case %d, %s, %s: got\n%s", i, c.tool, saving, strings.Join(got, "\n"))
			}
		}
	}
}

func TestWithNothingSetEachInstalledToolNamesItsDefault(t *testing.T) {
	rustup, _ := os.UserHomeDir()
	m := newMachine([]string{"HOME=" + t.TempDir(), "PATH=" + os.Getenv("PATH"), "RUSTUP_HOME=" + rustup + "/.rustup", "XDG_CONFIG_HOME=" + os.DevNull}, "")
	m.system = t.TempDir()
	for _, tool := range []string{"npm", "go"} {
		if got := m.find(t.Context(), tool); len(got.Registries) == 0 {
			t.Errorf("%s: %+v", tool, got)
		}
	}
	if _, _, err := m.ask(t.Context(), nil, "python3", "-I", "-c", "import pip"); err == nil && len(m.find(t.Context(), "pip").Registries) == 0 {
		t.Error("pip named no index")
	}
	f := finder{machine: m}
	if _, _, err := m.ask(t.Context(), []string{"RUSTUP_AUTO_INSTALL=0"}, "cargo", "--version"); err == nil && !strings.HasPrefix(f.cargoDefault(t.Context()), "sparse+https://") {
		t.Errorf("cargo named no index: %q", f.Notes)
	}
}
