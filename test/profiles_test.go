package test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/hutchbox/hutch/test/harness"
)

func TestAUsersOwnProfileKeepsItsKeyOutAndItsHistoryApart(t *testing.T) {
	t.Parallel()
	url := serveOnLoopback(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(w, r.URL.Path, "signed in:", r.Header.Get("Authorization") == "Bearer "+realKey)
	}))
	l := newLaptop(t, false, `mkdir -p ~/.config/hutch/agents ~/.helper ../other; echo 'be brief' > ~/.helper/rules
		git config --global credential.helper '!echo password=`+realKey+`'
		printf '%s\r\n' $'\xef\xbb\xbfcopy = [".helper/rules"]' 'history = [".helper/chats"]' '[api]' 'url = "`+url+`/v1"' \
			'[[credentials]]' 'variable = "HELPER_KEY"' 'from = ["$HELPER_KEY"]' > ~/.config/hutch/agents/helper.toml`)
	l.env = append(l.env, "HELPER_KEY="+realKey)
	wantText(t, l.hutch("agent", "ls").OK(t), "claude", "codex", "copilot", "gemini", "agents/helper.toml")

	const chat = `cat ~/.helper/chats/log; echo "said in $PWD" >> ~/.helper/chats/log`
	result := l.run("--agent", "helper", "--", "bash", "-c", `for path in v1/chat admin; do curl -s -H "Authorization: Bearer $HELPER_KEY" `+url+`/$path; done
		cat ~/.helper/rules; echo changed >> ~/.helper/rules; cd /tmp; git config --list; env; cd -; `+chat)
	wantText(t, result.Stdout, "/v1/chat signed in: true", "!/admin signed in", "be brief", "user.name=Tester", "!"+realKey)
	wantText(t, result.Stderr, "rules: Permission denied")

	other := &laptop{desk: l.in("../other"), env: l.env}
	wantText(t, other.run("--agent", "helper", "--", "sh", "-c", chat).Stdout, "!said in")
	wantText(t, l.run("--agent", "helper", "--", "sh", "-c", chat).Stdout, "said in "+l.dir, "!other")
	l.want("ls ~/.helper", "rules")
	l.hutch("agent", "forget").OK(t)
	wantText(t, l.run("--agent", "helper", "--", "sh", "-c", chat).Stdout, "!said in")
	wantText(t, l.hutch("run", "--agent", "helpr", "--", "true").Stderr, `no agent profile named "helpr"`, "helper")
}

func TestInspectSaysWhenTheGuestHoldsALogin(t *testing.T) {
	t.Parallel()
	l := newLaptop(t, false, `mkdir ~/.gemini; echo '{"refresh_token": "made-up"}' > ~/.gemini/oauth_creds.json`)
	contract := func(name string) (text string) {
		run := l.program(l.server.Program, "run", "--name", name, "--agent", "gemini", "--", "cat").Exec(t)
		input, err := run.StdinPipe()
		if err == nil {
			err = run.Start()
		}
		if err != nil {
			t.Fatal(err)
		}
		harness.Eventually(t, func() error {
			result := l.hutch("inspect", name)
			if text = result.Stdout; result.Code != 0 {
				return fmt.Errorf("%v", result)
			}
			return nil
		})
		_, _ = input.Close(), run.Wait()
		return strings.Join(strings.Fields(text), " ")
	}
	wantText(t, contract("login"), "The guest itself holds the agent's login, a copy of "+l.home+"/.gemini/oauth_creds.json")
	l.env = append(l.env, "GEMINI_API_KEY="+realKey)
	wantText(t, contract("key"), "GEMINI_API_KEY holds a placeholder", "!holds the agent's login", "!oauth2")
}

func TestHutchTomlOnlyTightensUntilItIsTrusted(t *testing.T) {
	t.Parallel()
	url := serveOnLoopback(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "reached") }))
	l := newLaptop(t, false, `echo dotenv > .env; mkdir -p src/private; echo customers > src/private/list; touch src/kept
		printf '%s\n' 'hide = ["src/private"]' 'show = [".env"]' 'allow = ["`+url+`"]' 'env = ["MINE"]' > hutch.toml
		git add hutch.toml src; git commit -qm policy`)
	l.env = append(l.env, "MINE=variable")
	below := &laptop{desk: l.in("src"), env: l.env}
	look := []string{"--", "sh", "-c", `cat private/list ../.env; echo $MINE; curl -s ` + url + `; true`}

	result := below.run(look...)
	wantText(t, result.Stdout, "!customers", "!dotenv", "!variable", "!reached")
	wantText(t, result.Stderr, "hutch.toml is not trusted, so these are ignored: allow, env, show")
	if asked := l.hutch("trust"); asked.Code == 0 {
		t.Fatalf("it was trusted unasked: %v", asked)
	}
	wantText(t, l.hutch("trust", "--yes").OK(t), "--allow="+url, "--env=MINE")
	wantText(t, below.run(look...).Stdout, "!customers", "dotenv", "variable", "reached")

	l.run("--", "sh", "-c", `echo 'egress = "open"' >> hutch.toml`)
	if refused := l.hutch("apply"); refused.Code == 0 {
		t.Fatalf("the agent's hutch.toml was applied without consent: %v", refused)
	}
	l.want("git status --porcelain hutch.toml", "")
	l.hutch("apply", "--consent", "hutch.toml").OK(t)
	result = below.run(look...)
	wantText(t, result.Stdout, "!customers", "!dotenv", "!reached")
	wantText(t, result.Stderr, "has changed since you trusted it", "egress")

	l.sh(`echo 'hid = ["x"]' > hutch.toml`)
	wantText(t, l.hutch("run", "--", "true").Stderr, `did you mean "hide"?`, "--no-hutch-toml")
	l.sh(`echo 'memory = "0"' > hutch.toml`)
	wantText(t, l.hutch("run", "--", "true").Stderr, "above zero", "hutch.toml sets memory")
	l.run("--no-hutch-toml", "--", "true")
}
