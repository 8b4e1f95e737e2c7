package test

import (
	"bytes"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/hutchbox/hutch/test/harness"
)

const injectedKey = "sk-injected-4f1c9a7e2b60d385"

// gatewayTest is a server whose operator has opened one outsideWorld.
type gatewayTest struct {
	*harness.Server
	world *outsideWorld
}

func startGateway(t *testing.T, user bool) gatewayTest {
	world := newOutsideWorld(t)
	addr := world.host.Addr.String()
	flags := []string{"--pool", "0", "--allow-host-template", "--egress-allow-private", addr, "--egress-allow-private", "127.0.0.1"}
	for _, name := range []string{"web.test", "git.test", "packages.test", "api.test", "denied.test"} {
		flags = append(flags, "--egress-host", name+"="+addr)
	}
	flags = append(flags, "--egress-host", "self.test=127.0.0.1")
	g := gatewayTest{harness.Start(t, harness.Options{User: user, Flags: flags, Env: []string{"SSL_CERT_FILE=" + world.roots}}), world}
	g.Call(t, "POST", "/secrets", harness.Object{"name": "key", "value": injectedKey}).Want(t, http.StatusCreated)
	return g
}

func TestGateway(t *testing.T) {
	g := startGateway(t, false)
	t.Run("RealClientsWorkWithNoSetUp", func(t *testing.T) { g.realClients(t, "base") })
	t.Run("ADenialExplainsItself", g.denials)
	t.Run("InjectedSecretsNeverEnterTheGuestOrItsSnapshots", g.secrets)
	t.Run("TheStockSDKSetsAndTightensPolicy", g.stockSDK)
	t.Run("AForkGetsOnlyWhatIsLeftOfABudget", g.forkedBudget)
	t.Run("TheCommandLineSetsPassthroughAndBudgets", g.commandLine)
	t.Run("PolicyBudgetsAndAnAuditFollowerOutlastACrash", g.restart)
	t.Run("NothingLeavesWhileTheServerIsDown", g.serverDown)
	if got := g.world.requests("denied.test"); len(got) != 0 {
		t.Errorf("the denied host got %q", got)
	}
}

func TestRealClientsWorkOnTheHostTemplateWithoutRoot(t *testing.T) {
	startGateway(t, true).realClients(t, "host")
}

func allowOnly(entries ...string) harness.Object {
	return harness.Object{"allowOut": entries, "denyOut": []string{"0.0.0.0/0"}}
}

func (g gatewayTest) wantRequests(t *testing.T, containing string, want ...string) {
	t.Helper()
	if got := slices.Compact(g.world.requests(containing)); !slices.Equal(got, want) {
		t.Errorf("the mock got %q, want %q", got, want)
	}
}

func (g gatewayTest) realClients(t *testing.T, template string) {
	box := g.Create(t, harness.Object{
		"templateID": template,
		"network":    allowOnly("web.test", "git.test", "git.test:22", "GET packages.test/*"),
		"metadata":   harness.Object{"hutch.secrets": "TOKEN=key@git.test as basic:git"},
	})
	program, err := os.Open(harness.Program("hutch"))
	if err != nil {
		t.Fatal(err)
	}
	defer program.Close()
	box.WriteFile(t, "/tmp/go-client", program)
	requests, apt := "import requests", `echo 'deb [trusted=yes] https://packages.test/apt /' >/tmp/tiny.list
		only='-qq -o Dir::Etc::SourceList=/tmp/tiny.list -o Dir::Etc::SourceParts=-'
		sudo apt-get $only update >&2 && sudo apt-get $only install tiny >&2 && cat /opt/tiny`
	if template == "host" {
		// The machine may have only pip's copy of requests, and its package database is not shown.
		requests = "from pip._vendor import requests"
		apt = `/usr/lib/apt/apt-helper download-file https://packages.test/apt/tiny.deb tiny.deb >&2 && dpkg-deb -x tiny.deb . && cat opt/tiny`
	}
	for _, client := range []struct{ name, script, prints string }{
		{"curl", `curl -fsS https://web.test/hello/curl`, "hello"},
		{"requests", `python3 -c '` + requests + `; print(requests.get("https://web.test/hello/requests").text)'`, "hello"},
		{"Node", `node -e 'fetch("https://web.test/hello/node").then(r => r.text()).then(console.log)'`, "hello"},
		{"Go", `chmod +x /tmp/go-client; HUTCH_URL=https://web.test/hello/go HUTCH_API_KEY=none /tmp/go-client ls 2>/dev/null; true`, ""},
		{"git by HTTPS", `git clone -q https://git.test/repo https && cat https/file`, "cloned"},
		{"git by SSH", `GIT_SSH_COMMAND='ssh -o StrictHostKeyChecking=no' git clone -q git@git.test:repo ssh && cat ssh/file`, "cloned"},
		{"pip", `pip install -q --target . --index-url https://packages.test/simple tiny && python3 -m tiny`, "pip"},
		{"npm", `npm install --silent --no-audit --no-update-notifier --registry https://packages.test/npm @scope/tiny && node -e 'require("@scope/tiny")'`, "npm"},
		{"apt", apt, "apt"},
	} {
		t.Run(client.name, func(t *testing.T) {
			if got := strings.TrimSpace(box.Run(t, client.script).OK(t)); got != client.prints {
				t.Errorf("it printed %q", got)
			}
		})
	}
	g.wantRequests(t, "/hello/curl", "HTTP/2.0 web.test/hello/curl")
	g.wantRequests(t, "upload-pack", "HTTP/2.0 git.test/repo/git-upload-pack git:"+injectedKey)
	g.wantRequests(t, "SSH", "SSH")
	if len(g.world.requests("web.test/hello/go")) == 0 {
		t.Error("the Go client's request never arrived")
	}
}

func (g gatewayTest) denials(t *testing.T) {
	box := g.Create(t, harness.Object{"network": allowOnly("web.test", "*:"+strings.Split(g.Listen, ":")[1])})
	const fix = "add denied.test to the sandbox's allowOut"
	for script, want := range map[string]string{
		`curl -sS -w '%{http_code}' http://denied.test/`:                                               fix + ".\n403",
		`curl -sS https://denied.test/`:                                                                fix,
		`git ls-remote https://denied.test/repo`:                                                       "blocked by network policy",
		`node -e 'fetch("https://denied.test/").catch(e => console.log(e.cause.message))'`:             fix,
		`python3 -c 'import requests; requests.get("https://denied.test/")'`:                           "certificate is not valid for 'denied.test'",
		`python3 -c 'import requests; print(requests.get("https://denied.test/", verify=False).text)'`: fix,
		`curl -sS -H 'Host: denied.test' https://web.test/hello/`:                                      "Host differs",
		`curl -sS http://` + g.world.host.Addr.String() + `/hello/ -H 'Host: denied.test'`:             fix,
		`curl -sS ` + strings.Replace(g.URL, "127.0.0.1", "self.test", 1) + `/health`:                  "hutch itself",
	} {
		if result := box.Run(t, script); !strings.Contains(result.Stdout+result.Stderr, want) {
			t.Errorf("%s: %v", script, result)
		}
	}
	harness.Eventually(t, func() error {
		if log := g.CLI(t, "audit", "--kind", "network", "--action", "deny").OK(t); !strings.Contains(log, "denied.test") {
			return fmt.Errorf("the operator sees: %s", log)
		}
		return nil
	})
}

func (g gatewayTest) secrets(t *testing.T) {
	box := g.Create(t, harness.Object{"network": allowOnly("api.test"), "metadata": harness.Object{"hutch.secrets": "API_KEY=key@api.test"}})
	// The second event comes only once the guest has acted on the first.
	got := box.Run(t, `curl -sSN -d hi -H "X-Api-Key: $API_KEY" https://api.test/v1/messages |
		{ read -r first; curl -fsS https://api.test/proceed; echo "$first"; cat; } | tee reply`).OK(t)
	if want := "data: first\n\ndata: " + strings.Repeat("*", len(injectedKey)); strings.TrimSpace(got) != want {
		t.Errorf("the stream read %q", got)
	}
	g.wantRequests(t, "/v1/messages", "HTTP/2.0 api.test/v1/messages "+injectedKey)

	placeholder := strings.TrimSpace(box.Run(t, `echo "$API_KEY" | tee held`).OK(t))
	box.Pause(t)
	found := map[string]bool{}
	err := filepath.WalkDir(filepath.Join(g.Data, "saves"), func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		saved, err := os.ReadFile(path)
		for _, text := range []string{placeholder, injectedKey, "BEGIN PRIVATE KEY-----\nMIGH"} {
			found[text] = found[text] || bytes.Contains(saved, []byte(text))
		}
		return err
	})
	// Finding the placeholder shows that the checkpoint can be searched.
	if err != nil || !found[placeholder] || found[injectedKey] || found["BEGIN PRIVATE KEY-----\nMIGH"] {
		t.Errorf("the checkpoint holds %v: %v", found, err)
	}

	box.Connect(t)
	fork := g.fork(t, box)
	defer fork.Kill(t)
	if own := fork.Run(t, `curl -fsS -o /dev/null -H "Authorization: Bearer $(cat held)" https://api.test/hello/fork; echo "$API_KEY"`).OK(t); strings.Contains(own, placeholder) {
		t.Error("the fork was given its parent's placeholder")
	}
	g.wantRequests(t, "/hello/fork", "HTTP/2.0 api.test/hello/fork Bearer "+injectedKey)
	if shown := g.CLI(t, "inspect", box.ID).OK(t) + g.CLI(t, "audit").OK(t) + g.Log(); strings.Contains(shown, injectedKey) || !strings.Contains(shown, "API_KEY") {
		t.Errorf("the operator sees: %s", shown)
	}
}

func (g gatewayTest) fork(t *testing.T, box *harness.Sandbox) *harness.Sandbox {
	var forks []struct{ Sandbox harness.Sandbox }
	g.Call(t, "POST", box.Path()+"/fork", harness.Object{"count": 1, "memory": harness.SavesMemory()}).Want(t, http.StatusCreated).Decode(t, &forks)
	forks[0].Sandbox.Server = g.Server
	return &forks[0].Sandbox
}

func (g gatewayTest) forkedBudget(t *testing.T) {
	box := g.Create(t, harness.Object{"network": allowOnly("web.test"), "metadata": harness.Object{"hutch.max-requests": "2"}})
	box.Run(t, `curl -fsS https://web.test/hello/left/1`).OK(t)
	fork := g.fork(t, box)
	defer fork.Kill(t)
	wantMentions(t, fork.Run(t, `curl -sS https://web.test/hello/left/[2-3]`).OK(t), "spent its budget")
	g.wantRequests(t, "/hello/left", "HTTP/2.0 web.test/hello/left/1", "HTTP/2.0 web.test/hello/left/2")
}

func (g gatewayTest) commandLine(t *testing.T) {
	id := g.CLI(t, "create", "--allow", "web.test,git.test", "--passthrough", "git.test", "--secret", "KEY@api.test as bearer",
		"--max-secret-uses", "1", "--max-requests", "50", "--max-bytes-sent", "64k").OK(t)
	defer g.CLI(t, "kill", id)
	// The guest does not trust the mock's own certificate, which shows that it got that one.
	got := g.CLI(t, "exec", id, "sh", "-c", `curl -s https://git.test/; echo "curl $?"
		curl -sSk https://git.test/hello/flags/passed
		curl -sS https://api.test/hello/flags/[1-2]
		head -c 100000 /dev/zero | curl -s --data-binary @- http://web.test/upload
		curl -sS https://web.test/hello/flags/late`).OK(t)
	wantMentions(t, got, "curl 60", "hutch.max-secret-uses", "hutch.max-bytes-sent")
	g.wantRequests(t, "/hello/flags", "HTTP/2.0 git.test/hello/flags/passed", "HTTP/2.0 api.test/hello/flags/1 Bearer "+injectedKey)
	wantMentions(t, g.CLI(t, "inspect", id).OK(t), "may make 50 requests", "relayed unread")
}

func (g gatewayTest) stockSDK(t *testing.T) {
	g.Script(t, `
		import assert from "node:assert/strict";
		import { ALL_TRAFFIC, Sandbox } from "e2b";
		const box = await Sandbox.create({ network: {
			allowOut: ["api.test"], denyOut: [ALL_TRAFFIC],
			rules: { "api.test": [{ transform: { headers: { Authorization: "Bearer ${e2b.secrets.key}" } } }] },
		} });
		const get = (path) => box.commands.run("curl -fsS https://api.test/hello/sdk/" + path);
		await get("first");
		await assert.rejects(box.updateNetwork({ denyOut: ["not an address"] }), /denyOut entry "not an address"/);
		await get("second");
		await box.updateNetwork({ denyOut: [ALL_TRAFFIC] });
		await assert.rejects(get("revoked"));
		await box.updateNetwork({});
		await box.commands.run("curl -fsS http://api.test/hello/sdk/open");
		await box.kill();`)
	g.wantRequests(t, "/hello/sdk", "HTTP/2.0 api.test/hello/sdk/first Bearer "+injectedKey,
		"HTTP/2.0 api.test/hello/sdk/second Bearer "+injectedKey, "HTTP/1.1 api.test/hello/sdk/open")
}

func (g gatewayTest) restart(t *testing.T) {
	box := g.Create(t, harness.Object{"network": allowOnly("web.test"), "metadata": harness.Object{"hutch.max-requests": "2"}})
	box.Run(t, `curl -fsS https://web.test/hello/budget/1`).OK(t)
	box.Pause(t)
	box.Connect(t)
	following := startOnPipes(t, g.Command("audit", "--follow", "--kind", "network", box.ID))
	following.stdout.await(t, "budget/1")
	g.Kill(t)
	g.Start(t)
	if got := box.Run(t, `curl -sS https://web.test/hello/budget/[2-3]`).OK(t); !strings.Contains(got, "spent its budget") {
		t.Errorf("past the budget, the guest read %q", got)
	}
	g.wantRequests(t, "/hello/budget", "HTTP/2.0 web.test/hello/budget/1", "HTTP/2.0 web.test/hello/budget/2")
	following.stdout.await(t, "budget/3")
	if log := following.stdout.String(); strings.Count(log, "budget/1") != 1 || strings.Count(log, "budget/2") != 1 {
		t.Errorf("across the crash, the follower printed: %s", log)
	}
}

func (g gatewayTest) serverDown(t *testing.T) {
	box := g.Create(t, nil)
	// Each request names the time at which the guest began it.
	box.Run(t, `for i in {1..2000}; do now=$(date +%s%3N); echo $now >> tries
		curl -s -m 0.5 http://`+g.world.host.Addr.String()+`/hello/down/$now; sleep 0.1; done >/dev/null 2>&1 &`).OK(t)
	awaitMore := func(than int) {
		t.Helper()
		harness.Eventually(t, func() error {
			if len(g.world.requests("/hello/down/")) <= than {
				return fmt.Errorf("the mock has had only %d requests", than)
			}
			return nil
		})
	}
	awaitMore(0)
	g.Kill(t)
	from := time.Now()
	time.Sleep(2 * time.Second)
	until, arrived := time.Now(), g.world.requests("/hello/down/")
	g.Start(t)
	awaitMore(len(arrived))

	tries := 0
	for try := range strings.FieldsSeq(box.ReadFile(t, "tries")) {
		if at, _ := strconv.ParseInt(try, 10, 64); at > from.UnixMilli() && at < until.UnixMilli() {
			tries++
			if slices.ContainsFunc(arrived, func(request string) bool { return strings.HasSuffix(request, try) }) {
				t.Errorf("the request of %s arrived while the server was down", try)
			}
		}
	}
	if tries == 0 {
		t.Error("the guest tried nothing while the server was down")
	}
}
