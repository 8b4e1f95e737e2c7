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

func TestGateway(t *testing.T) {
	world := newOutsideWorld(t)
	addr := world.host.Addr.String()
	flags := []string{"--pool", "0", "--egress-allow-private", addr, "--egress-allow-private", "127.0.0.1"}
	for _, name := range []string{"web.test", "git.test", "packages.test", "api.test", "denied.test"} {
		flags = append(flags, "--egress-host", name+"="+addr)
	}
	flags = append(flags, "--egress-host", "self.test=127.0.0.1")
	g := gatewayTest{harness.Start(t, harness.Options{Flags: flags, Env: []string{"SSL_CERT_FILE=" + world.roots}}), world}
	g.Call(t, "POST", "/secrets", harness.Object{"name": "key", "value": injectedKey}).Want(t, http.StatusCreated)

	t.Run("RealClientsWorkWithNoSetUp", g.realClients)
	t.Run("ADenialExplainsItself", g.denials)
	t.Run("InjectedSecretsNeverEnterTheGuestOrItsSnapshots", g.secrets)
	t.Run("TheStockSDKSetsAndTightensPolicy", g.stockSDK)
	t.Run("PolicyAndBudgetsOutlastAPauseAndACrash", g.restart)
	t.Run("NothingLeavesWhileTheServerIsDown", g.serverDown)
	if got := world.requests("denied.test"); len(got) != 0 {
		t.Errorf("the denied host got %q", got)
	}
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

func (g gatewayTest) realClients(t *testing.T) {
	box := g.Create(t, harness.Object{
		"network":  allowOnly("web.test", "git.test", "git.test:22", "GET packages.test/*"),
		"metadata": harness.Object{"hutch.secrets": "TOKEN=key@git.test as basic:git"},
	})
	program, err := os.Open(harness.Program("hutch"))
	if err != nil {
		t.Fatal(err)
	}
	defer program.Close()
	box.WriteFile(t, "/tmp/go-client", program)
	for _, client := range []struct{ name, script, prints string }{
		{"curl", `curl -fsS https://web.test/hello/curl`, "hello"},
		{"requests", `python3 -c 'import requests; print(requests.get("https://web.test/hello/requests").text)'`, "hello"},
		{"Node", `node -e 'fetch("https://web.test/hello/node").then(r => r.text()).then(console.log)'`, "hello"},
		{"Go", `chmod +x /tmp/go-client; HUTCH_URL=https://web.test/hello/go HUTCH_API_KEY=none /tmp/go-client ls 2>/dev/null; true`, ""},
		{"git by HTTPS", `git clone -q https://git.test/repo https && cat https/file`, "cloned"},
		{"git by SSH", `GIT_SSH_COMMAND='ssh -o StrictHostKeyChecking=no' git clone -q git@git.test:repo ssh && cat ssh/file`, "cloned"},
		{"pip", `pip install -q --index-url https://packages.test/simple tiny && python3 -m tiny`, "pip"},
		{"npm", `npm install --silent --no-audit --no-update-notifier --registry https://packages.test/npm @scope/tiny && node -e 'require("@scope/tiny")'`, "npm"},
		{"apt", `echo 'deb [trusted=yes] https://packages.test/apt /' >/tmp/tiny.list
			only='-qq -o Dir::Etc::SourceList=/tmp/tiny.list -o Dir::Etc::SourceParts=-'
			sudo apt-get $only update >&2 && sudo apt-get $only install tiny >&2 && cat /opt/tiny`, "apt"},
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
		`curl -sS -w '%{http_code}' http://denied.test/`:                                   fix + ".\n403",
		`curl -sS https://denied.test/`:                                                    fix,
		`git ls-remote https://denied.test/repo`:                                           "blocked by network policy",
		`node -e 'fetch("https://denied.test/").catch(e => console.log(e.cause.message))'`: fix,
		`curl -sS -H 'Host: denied.test' https://web.test/hello/`:                          "Host differs",
		`curl -sS http://` + g.world.host.Addr.String() + `/hello/ -H 'Host: denied.test'`: fix,
		`curl -sS ` + strings.Replace(g.URL, "127.0.0.1", "self.test", 1) + `/health`:      "hutch itself",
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
	var forks []struct{ Sandbox harness.Sandbox }
	g.Call(t, "POST", box.Path()+"/fork", harness.Object{"count": 1}).Want(t, http.StatusCreated).Decode(t, &forks)
	fork := &forks[0].Sandbox
	fork.Server = g.Server
	defer fork.Kill(t)
	if own := fork.Run(t, `curl -fsS -o /dev/null -H "Authorization: Bearer $(cat held)" https://api.test/hello/fork; echo "$API_KEY"`).OK(t); strings.Contains(own, placeholder) {
		t.Error("the fork was given its parent's placeholder")
	}
	g.wantRequests(t, "/hello/fork", "HTTP/2.0 api.test/hello/fork Bearer "+injectedKey)
	if shown := g.CLI(t, "inspect", box.ID).OK(t) + g.CLI(t, "audit").OK(t) + g.Log(); strings.Contains(shown, injectedKey) || !strings.Contains(shown, "API_KEY") {
		t.Errorf("the operator sees: %s", shown)
	}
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
	g.Kill(t)
	g.Start(t)
	if got := box.Run(t, `curl -sS https://web.test/hello/budget/[2-3]`).OK(t); !strings.Contains(got, "spent its budget") {
		t.Errorf("past the budget, the guest read %q", got)
	}
	g.wantRequests(t, "/hello/budget", "HTTP/2.0 web.test/hello/budget/1", "HTTP/2.0 web.test/hello/budget/2")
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
