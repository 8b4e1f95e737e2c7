package agent

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/hutchbox/hutch/internal/netpolicy"
)

type home struct {
	t   *testing.T
	dir string
	env map[string]string
}

func newHome(t *testing.T, namesAndTexts ...string) home {
	h := home{t, t.TempDir(), map[string]string{}}
	for pair := range slices.Chunk(namesAndTexts, 2) {
		h.write(pair[0], pair[1])
	}
	return h
}

// write makes a link if text begins with "-> ".
func (h home) write(name, text string) {
	name = filepath.Join(h.dir, name)
	err := os.MkdirAll(filepath.Dir(name), 0o755)
	if target, isLink := strings.CutPrefix(text, "-> "); isLink && err == nil {
		err = os.Symlink(filepath.Join(h.dir, target), name)
	} else if err == nil {
		err = os.WriteFile(name, []byte(text), 0o600)
	}
	if err != nil {
		h.t.Fatal(err)
	}
}

func (h home) tryPrepare(name string) (*Setup, error) {
	profile, err := Load(filepath.Join(h.dir, "profiles"), name)
	if err != nil {
		return nil, err
	}
	return profile.Prepare(Host{
		Home: h.dir, GuestHome: "/home/user", Folder: "/src/app", Client: http.DefaultClient,
		Getenv: func(name string) string { return h.env[name] }, Stored: func(name string) bool { return h.env["stored"] == name },
	})
}

func (h home) prepare(name string) *Setup {
	h.t.Helper()
	setup, err := h.tryPrepare(name)
	if err != nil {
		h.t.Fatal(err)
	}
	return setup
}

// inside is all that the sandbox would get.
func inside(s *Setup) string {
	text := fmt.Sprintln(s.Env)
	for name, file := range s.Files {
		text += name + ": " + string(file.Content) + "\n"
	}
	return text
}

func want(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if absent, ok := strings.CutPrefix(part, "!"); ok == strings.Contains(text, absent) {
			t.Errorf("want %q of:\n%s", part, text)
		}
	}
}

func TestEachCredentialStaysOutAndGoesOnlyToItsModel(t *testing.T) {
	for _, c := range []struct{ agent, where, text, request string }{
		{"claude", "$ANTHROPIC_API_KEY", "", "POST https://api.anthropic.com/v1/messages"},
		{"claude", "$CLAUDE_CODE_OAUTH_TOKEN", "", "POST https://api.anthropic.com/v1/messages"},
		{"claude", ".claude/settings.json", `{"env": {"ANTHROPIC_AUTH_TOKEN": "HIDDEN-1", "ANTHROPIC_BASE_URL": "https://llm.test/a/"}}`, "POST https://llm.test/a/v1/messages"},
		{"claude", ".claude.json", `{"primaryApiKey": "HIDDEN-1", "projects": {"/HIDDEN": {}}}`, "POST https://api.anthropic.com/v1/messages"},
		{"claude", ".claude/.credentials.json", `{"claudeAiOauth": {"accessToken": "HIDDEN-1", "refreshToken": "HIDDEN-2"}}`, "POST https://api.anthropic.com/v1/messages"},
		{"codex", "$OPENAI_API_KEY", "", "GET|POST https://api.openai.com/v1/responses"},
		{"codex", ".codex/auth.json", `{"OPENAI_API_KEY": "HIDDEN-1"}`, "GET|POST https://api.openai.com/v1/responses"},
		{"codex", ".codex/auth.json", `{"tokens": {"access_token": "HIDDEN-1", "refresh_token": "HIDDEN-2", "id_token": "e30.e30.HIDDEN"}}`, "GET|POST https://chatgpt.com/backend-api/codex/responses"},
		{"gemini", ".gemini/.env", "# mine\r\nexport GEMINI_API_KEY=\"HIDDEN-1\"\r\n", "GET|POST https://generativelanguage.googleapis.com/*/models/*"},
		{"copilot", "$GH_TOKEN", "", "GET|POST https://api.business.githubcopilot.com/chat/completions"},
		{"copilot", ".copilot/config.json", "// managed\n" + `{"copilotTokens": {"https://github.com:me": "HIDDEN-1"}}`, "GET https://api.github.com/user"},
	} {
		t.Run(c.agent+" "+c.where, func(t *testing.T) {
			h := newHome(t)
			if variable, ok := strings.CutPrefix(c.where, "$"); ok {
				h.env[variable] = "HIDDEN-1\n"
			} else {
				h.write(c.where, c.text)
			}
			s := h.prepare(c.agent)
			if s.Key == nil {
				t.Fatalf("no key was found: %v", s.Notes)
			}
			if value, err := s.Key.Value(t.Context()); value != "HIDDEN-1" || !slices.Contains(s.Key.Requests, c.request) || len(s.Allow) > 0 {
				t.Errorf("got %q, %v, for %q beside %q", value, err, s.Key.Requests, s.Allow)
			}
			for _, request := range s.Key.Requests {
				if _, err := netpolicy.ParseCredential("KEY@" + request); err != nil {
					t.Error(err)
				}
			}
			want(t, inside(s), "!HIDDEN")
		})
	}
}

func TestWithNoKeyTheStoreIsTriedAndThenTheUserIsTold(t *testing.T) {
	h := newHome(t)
	want(t, fmt.Sprint(h.prepare("codex").Notes), "found no key or login for codex", "codex login")
	h.env["stored"] = "OPENAI_API_KEY"
	if key := h.prepare("codex").Key; key == nil || key.Value != nil {
		t.Errorf("the stored secret was not chosen: %+v", key)
	}
	h.env["OPENAI_BASE_URL"] = "https://me:HIDDEN@llm.test"
	_, err := h.tryPrepare("codex")
	want(t, fmt.Sprint(err), "$OPENAI_BASE_URL", "!HIDDEN")
}

func TestSettingsComeWithoutTheirCredentials(t *testing.T) {
	const token = "ghp_HIDDEN0123456789012345678901234567890"
	h := newHome(t,
		"elsewhere/.claude.json", `{"oauthAccount": {"emailAddress": "HIDDEN"}, "theme": "light", "mcpServers": {
			"a": {"command": "db", "args": ["--api-key", "HIDDEN", "--token=HIDDEN", "postgres://me:HIDDEN@db/app", "--verbose", "kept-argument"]},
			"b": {"url": "https://mcp.test/s/HIDDEN0123456789012345678901/sse?key=HIDDEN", "headers": {"X-Mine": "HIDDEN", "Authorization": "Bearer ${KEPT}"}},
			"c": {"env": {"DSN": "HIDDEN", "RETRIES": "3"}, "oauth": {"clientSecret": "HIDDEN"}}}}`,
		"elsewhere/CLAUDE.md", "Be brief. Push with "+token+".",
		"elsewhere/skills/a/SKILL.md", "skill a", "elsewhere/skills/a/.env", "HIDDEN", "elsewhere/skills/a/out", "-> private/notes",
		"elsewhere/skills/a/in", "-> elsewhere/skills/a/SKILL.md", "elsewhere/skills/a/loop", "-> elsewhere/skills/a",
		"elsewhere/skills/b", "-> dotfiles/b", "dotfiles/b/SKILL.md", "skill b", "elsewhere/skills/secrets/SKILL.md", "skill c",
		"private/notes", "HIDDEN", "elsewhere/hooks/stop", "true",
		".gitconfig", "[include]\npath = me\n[credential]\nhelper = HIDDEN\n[user]\n\tsigningkey = HIDDEN\n", "me", "[User] name = \"Zoë Q\"\r\n\temail=z@example.com\r\n",
	)
	h.write("elsewhere/settings.json", "\ufeff"+`{ // mine
		"model": "opus", "cleanupPeriodDays": 12345678901234567, "apiKeyHelper": "HIDDEN", "env": {"ANTHROPIC_MODEL": "sonnet"},
		"hooks": {"Stop": [{"command": "API_TOKEN=HIDDEN `+h.dir+`/elsewhere/hooks/stop -H 'Authorization: Bearer HIDDEN-HIDDEN' --password HIDDEN -H 'Authorization: Bearer $MINE'"}]},}`)
	if err := syscall.Mkfifo(h.dir+"/elsewhere/skills/a/pipe", 0o600); err != nil {
		t.Fatal(err)
	}
	h.env["CLAUDE_CONFIG_DIR"] = h.dir + "/elsewhere"
	s := h.prepare("claude")
	want(t, inside(s), "!HIDDEN", `"light"`, "kept-argument", "${KEPT}", "Bearer $MINE", `"RETRIES": "3"`, "12345678901234567", `"sonnet"`, "Be brief.",
		".claude/skills/a/in: skill a", "skill b", "skill c", " /home/user/.claude/hooks/stop ", `name = "Zoë Q"`, "email = z@example.com", `"/src/app"`)
	want(t, fmt.Sprint(s.Notes), "!HIDDEN", ".claude/skills/a/.env", ".claude/skills/a/out", ".claude/skills/a/pipe")
	if mode := s.Files[".claude/CLAUDE.md"].Mode; mode != 0o444 {
		t.Errorf("a copy has mode %v", mode)
	}

	h.write("elsewhere/settings.json", `{"env": {"A": HIDDEN`)
	s = h.prepare("claude")
	want(t, inside(s)+fmt.Sprint(s.Notes), "!HIDDEN", "settings.json is not a valid JSON object")
}

func TestAUsersFileLiesOverTheBuiltIn(t *testing.T) {
	h := newHome(t, "profiles/claude.toml", "allow = ['docs.test']\n[env]\nMINE = '1'\n[api]\nurl = 'https://llm.test'")
	s := h.prepare("claude")
	want(t, fmt.Sprint(s.Env, s.Allow), "MINE:1", "DISABLE_AUTOUPDATER:1", "docs.test", "https://llm.test/v1/messages", "!anthropic.com")
	for text, problem := range map[string]string{
		"\nhost = ['a']":                         `claude.toml:2: unknown key "host"`,
		"copy = 'a'":                             "claude.toml:1",
		"copy = ['../etc']":                      "within the home directory",
		"history = ['~/.a']":                     "within the home directory",
		"[settings.'a.yml']":                     "neither .json nor .toml",
		"[[credentials]]\nfrom = ['$A']":         "either a variable",
		"[api]\nfrom = ['sk-pasted-HIDDEN-key']": `write "$VARIABLE"`,
	} {
		h.write("profiles/claude.toml", text)
		_, err := h.tryPrepare("claude")
		want(t, fmt.Sprint(err), problem, "!HIDDEN")
	}
}

func TestRunsRenewALoginOnceBetweenThem(t *testing.T) {
	const expired = `{"other": 1, "oauth": {"access": "old", "refresh": "once", "ends": 1000}}`
	var asked, status atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		asked.Add(1)
		w.WriteHeader(int(status.Load()))
		fmt.Fprint(w, `{"access_token": "new", "refresh_token": "next", "expires_in": 3600}`)
	}))
	defer server.Close()
	h := newHome(t, "login.json", expired, "profiles/a.toml", `login = "run a login"
		api.url = "https://llm.test"
		[[credentials]]
		variable = "A"
		from = ["login.json#oauth.access"]
		renew = { url = "`+server.URL+`", refresh-token = "oauth.refresh", expires = "oauth.ends" }`)
	saved := func() string {
		text, _ := os.ReadFile(h.dir + "/login.json")
		return string(text)
	}

	status.Store(http.StatusBadRequest)
	refused := h.prepare("a").Key
	for range 3 {
		_, err := refused.Value(t.Context())
		want(t, fmt.Sprint(err), "status 400", "run a login")
	}
	if asked.Swap(0) != 1 || saved() != expired {
		t.Errorf("a refusal was asked for again, or changed the file: %s", saved())
	}

	status.Store(http.StatusOK)
	hungUp, cancel := context.WithCancel(t.Context())
	cancel()
	var runs sync.WaitGroup
	for range 4 {
		key := h.prepare("a").Key
		runs.Go(func() {
			if value, err := key.Value(hungUp); value != "new" {
				t.Errorf("got %q, %v", value, err)
			}
		})
	}
	runs.Wait()
	if value, _ := refused.Value(t.Context()); value != "new" || asked.Load() != 1 {
		t.Errorf("after %d renewals, the first run has %q", asked.Load(), value)
	}
	want(t, saved(), `"other": 1`, `"refresh": "next"`)
}
