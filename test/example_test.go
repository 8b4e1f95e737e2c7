package test

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hutchbox/hutch/test/harness"
)

// runCSVExample runs the example as its README says, from another machine if
// host is not nil.
func runCSVExample(t *testing.T, s *harness.Server, host *harness.Host) {
	t.Helper()
	cmd := harness.Cmd{Dir: harness.Dir(t), Host: host, Args: []string{
		"sh", "-c", `eval "$1" && exec "$2" "$3"`, "sh",
		s.CLI(t, "env").OK(t), harness.Root("node_modules/.bin/tsx"), harness.Root("examples/csv/main.ts"),
	}}
	printed := cmd.Run(t).OK(t)

	const want = "region,revenue\nnorth,960.00\nsouth,505.00\nwest,502.50"
	if saved, _ := os.ReadFile(filepath.Join(cmd.Dir, "totals.csv")); printed != want || string(saved) != want+"\n" {
		t.Errorf("it printed %q and saved %q", printed, saved)
	}
	var left []harness.Object
	s.Call(t, "GET", "/v2/sandboxes", nil).Want(t, http.StatusOK).Decode(t, &left)
	if len(left) > 0 {
		t.Errorf("it left %v", left)
	}
}

func TestCSVExampleRunsOnTheStockSDK(t *testing.T) {
	for name, user := range map[string]bool{"root": false, "rootless": true} {
		t.Run(name, func(t *testing.T) {
			runCSVExample(t, harness.Start(t, harness.Options{User: user}), nil)
		})
	}
}

func TestAppOnAnotherMachineWorksThroughThePublicURL(t *testing.T) {
	host, port := harness.NewHost(t), harness.Port()
	public := fmt.Sprintf("http://%s:%d", host.Peer, port)
	local := fmt.Sprintf("http://127.0.0.1:%d", port)
	s := harness.Start(t, harness.Options{Listen: fmt.Sprintf("0.0.0.0:%d", port), URL: local, Flags: []string{"--public-url", public}})

	if got := (harness.Cmd{Args: []string{"curl", "--silent", local + "/health"}, Host: host}).Run(t); got.Code == 0 {
		t.Fatal("the other machine shares the server's loopback")
	}
	runCSVExample(t, s, host)

	signed := s.Node("--input-type=module", "--eval", `
		import { Sandbox } from "e2b";
		const sandbox = await Sandbox.create();
		await sandbox.files.write("note", "from afar");
		const url = await sandbox.downloadUrl("note");
		console.log(url, await (await fetch(url)).text());
		await sandbox.kill();`)
	signed.Host = host
	if got := signed.Run(t).OK(t); !strings.HasPrefix(got, public+"/") || !strings.HasSuffix(got, " from afar") {
		t.Errorf("a signed URL and its contents: %s", got)
	}
}
