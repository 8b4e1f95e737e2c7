package test

import (
	"crypto/tls"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hutchbox/hutch/internal/egress/ca"
	"github.com/hutchbox/hutch/test/fixture"
	"github.com/hutchbox/hutch/test/harness"
	"github.com/hutchbox/hutch/test/model"
)

// realKey ends every made-up credential that the sandbox must never see.
const realKey = "made-up-real-key"

// laptop is a desk whose hutch gets no variable of the tests' own, so that no
// agent can find a credential of whoever runs them.
type laptop struct {
	*desk
	home string
	env  []string
}

const brokenRepo = `git init -q; echo 'exports.add = (a, b) => a - b' > add.js
	echo 'require("assert").equal(require("./add").add(2, 3), 5); console.log("tests", "pass")' > test.js
	git add .; git commit -qm first; mkdir -p ~/.local/bin
`

func newLaptop(t *testing.T, user bool, setUp string) *laptop {
	t.Helper()
	l := &laptop{desk: newDesk(t, user, brokenRepo+setUp)}
	l.home = l.sh("echo ~")
	node, err := exec.LookPath("node")
	if err != nil {
		t.Fatal(err)
	}
	l.env = []string{
		"HOME=" + l.home, "HUTCH_DATA=" + l.server.Data, "HUTCH_ISOLATION=" + l.server.Tier, "LANG=C.UTF-8",
		"PATH=" + l.home + "/.local/bin:" + filepath.Dir(node) + ":/usr/bin:/bin:/usr/sbin",
	}
	return l
}

// install links an agent from npm into ~/.local/bin.
func (l *laptop) install(agent string) {
	l.t.Helper()
	folder, err := fixture.AgentsFolder(harness.Root())
	program := harness.Cached(folder, "node_modules", ".bin", agent)
	if err == nil {
		_, err = os.Stat(program)
	}
	if err != nil {
		l.t.Fatalf("%v\ninstall the agents with: go run ./test/fixture/prepare -modules -agents", err)
	}
	l.sh("ln -s " + program + " ~/.local/bin/")
}

func (l *laptop) program(args ...string) harness.Cmd {
	cmd := l.command()
	cmd.Args, cmd.Timeout = slices.Concat([]string{"env", "-i"}, l.env, args), 2*harness.Patience
	return cmd
}

func (l *laptop) hutch(args ...string) harness.Result {
	l.t.Helper()
	return l.program(append([]string{l.server.Program}, args...)...).Run(l.t)
}

// run is `hutch run`, and fails the test if that fails.
func (l *laptop) run(args ...string) harness.Result {
	l.t.Helper()
	result := l.hutch(append([]string{"run"}, args...)...)
	result.OK(l.t)
	return result
}

func serveOnLoopback(t *testing.T, handler http.Handler) (url string) {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL
}

// showAll prints the variables and settings of a sandbox, where a key would be.
const showAll = `env; cat /proc/[0-9]*/environ | tr '\0' '\n' | grep -i -e key -e token | sort -u
	cat ~/.claude.json ~/.claude/*.json ~/.claude/.credentials.json ~/.codex/auth.json ~/.codex/config.toml; echo shown all`

// wantKeyOnlyAtTheModel checks that each request for a reply had the credential,
// and that nothing which the sandbox sent or printed did.
func wantKeyOnlyAtTheModel(t *testing.T, m *model.Server, header, value string, result harness.Result) {
	t.Helper()
	asked := 0
	for _, r := range m.Requests() {
		if r.Method == http.MethodPost {
			if asked++; r.Header.Get(header) != value {
				t.Errorf("%s came with %s %q, want %q", r.Path, header, r.Header.Get(header), value)
			}
		}
		if strings.Contains(r.Body, realKey) {
			t.Errorf("the sandbox had the key to send to %s", r.Path)
		}
	}
	if asked == 0 {
		t.Errorf("the model was never asked: %v", result)
	}
	wantText(t, result.Stdout+result.Stderr, "!"+realKey)
}

func lastBody(m *model.Server) (body string) {
	for _, r := range m.Requests() {
		if len(r.Tools) > 0 {
			body = r.Body
		}
	}
	return body
}

// wantFixApplied checks that the fix reaches the repository by apply, and not before.
func (l *laptop) wantFixApplied() {
	l.t.Helper()
	l.want("git status --porcelain", "")
	l.hutch("apply").OK(l.t)
	l.want("git status --porcelain; node test.js", "M add.js\ntests pass")
}

func TestClaudeCodeFixesATestWithoutItsKey(t *testing.T) {
	t.Parallel()
	l := newLaptop(t, true, `mkdir -p ~/.claude/skills/deploy; echo 'Always answer in haiku.' > ~/.claude/CLAUDE.md
		printf -- '---\nname: deploy\ndescription: Ships the pelican\n---\n' > ~/.claude/skills/deploy/SKILL.md
		echo '{"model": "my-model", "env": {"DEPLOY": "other-`+realKey+`"}}' > ~/.claude/settings.json`)
	l.install("claude")
	file := l.dir + "/add.js"
	m := model.New(model.Steps(
		model.Use("Read", map[string]any{"file_path": file}),
		model.Use("Edit", map[string]any{"file_path": file, "old_string": "a - b", "new_string": "a + b"}),
		model.Use("Bash", map[string]any{"command": "node test.js"}),
		model.Use("Bash", map[string]any{"command": showAll}),
		model.Say("It is fixed."),
	))
	l.env = append(l.env, "ANTHROPIC_BASE_URL="+serveOnLoopback(t, m), "ANTHROPIC_API_KEY=sk-ant-"+realKey)

	result := l.run("--", "claude", "--dangerously-skip-permissions", "-p", "Mend the adder")
	wantText(t, result.Stdout, "It is fixed.")
	wantText(t, result.Stderr, "signs in with $ANTHROPIC_API_KEY", "env.DEPLOY", "add.js", "!denied")
	wantText(t, strings.Join(m.Results(), "\n"), "tests pass", "ANTHROPIC_API_KEY=hutch-placeholder", "shown all")
	wantText(t, lastBody(m), "Always answer in haiku.", "Ships the pelican", `"model":"my-model"`)
	wantKeyOnlyAtTheModel(t, m, "X-Api-Key", "sk-ant-"+realKey, result)
	l.wantFixApplied()

	// The next run goes on with the conversation, this time on a subscription whose token has expired.
	renewals := l.expireLogin("claude", ".claude/.credentials.json", `{"mcpOAuth": {"kept": 1}, "claudeAiOauth":
		{"accessToken": "old-`+realKey+`", "refreshToken": "once-`+realKey+`", "expiresAt": 1000, "subscriptionType": "max"}}`, "new-"+realKey)
	m = model.New(model.Steps(slices.Concat(slices.Repeat([]model.Turn{model.Use("Bash", map[string]any{"command": showAll})}, 5), []model.Turn{model.Say("Again.")})...))
	l.env = append(l.env, "ANTHROPIC_BASE_URL=", "ANTHROPIC_API_KEY=")
	l.impersonate(m, "api.anthropic.com")
	result = l.run("--", "claude", "--dangerously-skip-permissions", "--continue", "-p", "Once more")
	wantText(t, lastBody(m), "Mend the adder", "Once more", "CLAUDE_CODE_OAUTH_TOKEN=hutch-placeholder")
	wantKeyOnlyAtTheModel(t, m, "Authorization", "Bearer new-"+realKey, result)
	wantText(t, l.sh("cat ~/.claude/.credentials.json"), "new-"+realKey, "next-"+realKey, `"kept": 1`)
	if n := renewals.Load(); n != 1 {
		t.Errorf("the login was renewed %d times", n)
	}
	l.want("ls -A ~/.claude", ".credentials.json\nCLAUDE.md\nsettings.json\nskills")
}

// expireLogin writes a login, and points the profile's renewals at a server that
// takes its refresh token.
func (l *laptop) expireLogin(agent, file, content, granted string) (renewals *atomic.Int32) {
	l.t.Helper()
	renewals = new(atomic.Int32)
	url := serveOnLoopback(l.t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var asked map[string]string
		renewals.Add(1)
		if json.NewDecoder(r.Body).Decode(&asked) != nil || asked["grant_type"] != "refresh_token" || asked["refresh_token"] != "once-"+realKey {
			w.WriteHeader(http.StatusBadRequest)
			return
		}
		fmt.Fprintf(w, `{"access_token": %q, "refresh_token": "next-%s", "expires_in": 28800}`, granted, realKey)
	}))
	l.sh(fmt.Sprintf(`echo '%s' > ~/%s; mkdir -p ~/.config/hutch/agents
		"$0" agent show %s | sed -E 's|^url = ".*/oauth/token"|url = "%s"|' > ~/.config/hutch/agents/%[3]s.toml
		grep -q %[4]s ~/.config/hutch/agents/%[3]s.toml`, content, file, agent, url))
	return renewals
}

func codexShell(command string) model.Turn {
	input, _ := json.Marshal(map[string]any{"cmd": command, "yield_time_ms": 30000})
	return model.Use("exec", `// @exec: {"yield_time_ms": 60000}`+"\ntext(await tools.exec_command("+string(input)+"))")
}

func TestCodexFixesATestWithoutItsKey(t *testing.T) {
	t.Parallel()
	l := newLaptop(t, false, `mkdir ~/.codex; echo 'Always answer in haiku.' > ~/.codex/AGENTS.md
		printf '[mcp_servers.docs]\nenabled = false\ncommand = "true"\nenv = { DOCS = "other-`+realKey+`" }\n' > ~/.codex/config.toml`)
	l.install("codex")
	patch, _ := json.Marshal("*** Begin Patch\n*** Update File: add.js\n@@\n-exports.add = (a, b) => a - b\n+exports.add = (a, b) => a + b\n*** End Patch\n")
	m := model.New(model.Steps(
		model.Use("exec", `// @exec: {"yield_time_ms": 60000}`+"\ntext(await tools.apply_patch("+string(patch)+"))"),
		codexShell("node test.js"), codexShell(showAll), model.Say("It is fixed."),
	))
	l.env = append(l.env, "OPENAI_BASE_URL="+serveOnLoopback(t, m)+"/v1", "OPENAI_API_KEY=sk-"+realKey)

	result := l.run("--", "codex", "exec", "Mend the adder")
	wantText(t, result.Stdout, "It is fixed.")
	wantText(t, result.Stderr, "signs in with $OPENAI_API_KEY", "mcp_servers.docs.env.DOCS", "!hutch: denied")
	wantText(t, strings.Join(m.Results(), "\n"), "tests pass", "hutch-placeholder", "mcp_servers", "shown all")
	wantText(t, lastBody(m), "Always answer in haiku.")
	wantKeyOnlyAtTheModel(t, m, "Authorization", "Bearer sk-"+realKey, result)
	l.wantFixApplied()

	// The next run goes on with the conversation, this time on a ChatGPT login whose token has expired.
	jwt := func(claims string) string {
		return "e30." + base64.RawURLEncoding.EncodeToString([]byte(claims)) + "." + realKey
	}
	fresh := jwt(fmt.Sprintf(`{"exp": %d}`, time.Now().Add(time.Hour).Unix()))
	identity := jwt(`{"email": "a@example.com", "https://api.openai.com/auth": {"chatgpt_plan_type": "pro", "chatgpt_account_id": "acct"}}`)
	l.expireLogin("codex", ".codex/auth.json", fmt.Sprintf(`{"auth_mode": "chatgpt", "tokens":
		{"access_token": %q, "id_token": %q, "refresh_token": "once-%s", "account_id": "acct"}}`, jwt(`{"exp": 1000}`), identity, realKey), fresh)
	look := codexShell("curl -s https://chatgpt.com/backend-api/conversations; " + showAll)
	m = model.New(model.Steps(look, look, look, look, model.Say("Again.")))
	chatGPT := http.NewServeMux()
	chatGPT.Handle("/", m)
	chatGPT.HandleFunc("/backend-api/wham/accounts/check", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, `{"default_account_id": "acct", "account_ordering": ["acct"], "accounts": [{"id": "acct", "structure": "personal",
			"plan_type": "pro", "workspace_backend_origin": "https://chatgpt.com", "account_routing_override": "NO_CONSTRAINT"}]}`)
	})
	l.env = append(l.env, "OPENAI_BASE_URL=")
	l.impersonate(chatGPT, "chatgpt.com")
	result = l.run("--", "codex", "exec", "resume", "--last", "Once more")
	wantText(t, lastBody(m), "Mend the adder", "Once more", "chatgpt.com is blocked", "refresh_token")
	wantKeyOnlyAtTheModel(t, m, "Authorization", "Bearer "+fresh, result)
	l.want("ls -A ~/.codex", "AGENTS.md\nauth.json\nconfig.toml")
}

// impersonate has hutch find a test host under a vendor's names.
func (l *laptop) impersonate(handler http.Handler, names ...string) {
	l.t.Helper()
	dir, host := harness.Dir(l.t), harness.NewHost(l.t)
	authority, err := ca.Open(dir + "/keys")
	if err == nil {
		err = os.WriteFile(dir+"/roots.pem", authority.PEM(), 0o644)
	}
	if err != nil {
		l.t.Fatal(err)
	}
	server := &http.Server{Handler: handler, ErrorLog: log.New(io.Discard, "", 0), TLSConfig: &tls.Config{
		GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
			return authority.Issue(hello.ServerName, time.Now())
		},
	}}
	l.t.Cleanup(func() { _ = server.Close() })
	listener := host.Listen(l.t, 443)
	go func() { _ = server.ServeTLS(listener, "", "") }()
	answers := strings.Join(append(names, ""), "="+host.Addr.String()+",")
	l.env = append(l.env, "SSL_CERT_FILE="+dir+"/roots.pem", "HUTCH_EGRESS_HOST="+answers, "HUTCH_EGRESS_ALLOW_PRIVATE="+host.Addr.String())
}

// pane is a terminal in a tmux server of its own.
type pane struct {
	*laptop
	socket string
}

func (l *laptop) openPane(columns int, command string) pane {
	p := pane{l, harness.Dir(l.t) + "/tmux"}
	p.tmux("new-session", "-d", "-x", fmt.Sprint(columns), "-y", "40", "-c", l.dir, "sh", "-c", command+`; echo "ended with $?"; exec cat`)
	l.t.Cleanup(func() { l.program("tmux", "-S", p.socket, "kill-server").Run(l.t) })
	return p
}

func (p pane) tmux(args ...string) string {
	p.t.Helper()
	return p.program(append([]string{"tmux", "-u", "-f", "/dev/null", "-S", p.socket}, args...)...).Run(p.t).OK(p.t)
}

// await waits until a line of the screen passes a test.
func (p pane) await(what string, test func(line string) bool) {
	p.t.Helper()
	harness.Eventually(p.t, func() error {
		screen := p.tmux("capture-pane", "-p")
		if slices.ContainsFunc(strings.Split(screen, "\n"), test) {
			return nil
		}
		if strings.Contains(screen, "ended with") {
			p.t.Fatalf("it ended before showing %s:\n%s", what, screen)
		}
		return fmt.Errorf("the screen does not show %s:\n%s", what, screen)
	})
}

func (p pane) awaitText(text string) {
	p.t.Helper()
	p.await(text, func(line string) bool { return strings.Contains(line, text) })
}

// enter submits text, and waits for the answer to show. An agent that is still
// starting, or that takes fast typing for a paste, ignores Enter, so it is pressed again.
func (p pane) enter(text, answer string) {
	p.t.Helper()
	p.tmux("send-keys", "-l", text)
	p.awaitText(text)
	var pressed time.Time
	harness.Eventually(p.t, func() error {
		screen := p.tmux("capture-pane", "-p")
		if strings.Contains(screen, answer) {
			return nil
		}
		if time.Since(pressed) > 2*time.Second && !strings.Contains(screen, "ended with") {
			p.tmux("send-keys", "Enter")
			pressed = time.Now()
		}
		return fmt.Errorf("the screen does not show %q:\n%s", answer, screen)
	})
}

func TestAgentsDrawAndResizeInATerminal(t *testing.T) {
	t.Parallel()
	for agent, prompt := range map[string]string{"claude": "❯", "codex": "›"} {
		t.Run(agent, func(t *testing.T) {
			t.Parallel()
			l := newLaptop(t, false, "")
			l.install(agent)
			// The agent wraps this itself, between words and with an indent. tmux would do neither.
			url := serveOnLoopback(t, model.New(model.Steps(model.Say(strings.Repeat("pelican ", 40)))))
			l.env = append(l.env, "ANTHROPIC_BASE_URL="+url, "ANTHROPIC_API_KEY=sk-ant-"+realKey, "OPENAI_BASE_URL="+url+"/v1", "OPENAI_API_KEY=sk-"+realKey)
			p := l.openPane(100, l.server.Program+" run -- "+agent)
			wrappedAt := func(columns int) {
				t.Helper()
				line := " " + strings.Repeat(" pelican", (columns-2)/8)
				p.await(fmt.Sprintf("the reply in %d columns", columns), func(shown string) bool { return shown == line })
			}

			p.awaitText(prompt)
			p.enter("name a bird", "pelican")
			wrappedAt(100)
			for _, columns := range []int{60, 140} {
				p.tmux("resize-window", "-x", fmt.Sprint(columns), "-y", "40")
				wrappedAt(columns)
			}
			p.enter("/exit", "ended with 0")
		})
	}
}
