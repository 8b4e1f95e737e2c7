package test

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/hutchbox/hutch/test/harness"
	"github.com/hutchbox/hutch/test/registry"
)

func TestSWEExampleTellsFailedTestsFromFaults(t *testing.T) {
	r := registry.Start(t)
	s := imageServer(t, r)
	task := registry.Layer(t,
		registry.Text("testbed/add.sh", "add() { echo $(($1 - $2)); }\n"),
		registry.Text("testbed/test.sh", ". ./add.sh\n[ $(id -u) = 0 ] && [ $(add 2 3) = 5 ]\n"))
	id := r.Push(t, "swe/task:1", registry.Image(t, v1.Config{}, registry.System(t, "git", "id", "sleep"), task))
	rollout := func(image, operator, tests string) harness.Cmd {
		patch := filepath.Join(harness.Dir(t), "fix.patch")
		text := "--- a/add.sh\n+++ b/add.sh\n@@ -1 +1 @@\n-add() { echo $(($1 - $2)); }\n+add() { echo $(($1 " + operator + " $2)); }\n"
		mustSucceed(t, os.WriteFile(patch, []byte(text), 0o644))
		return harness.Cmd{Env: s.SDKEnv, Args: []string{harness.Root("node_modules/.bin/tsx"), harness.Root("examples/swe/main.ts"), image, patch, tests}}
	}
	want := func(got harness.Result, code int, verdict string) {
		t.Helper()
		if got.Code != code || !strings.HasPrefix(got.Stdout, verdict) {
			t.Errorf("want %d and %q, got %v", code, verdict, got)
		}
	}
	want(rollout(id, "+", "sh test.sh").Run(t), 0, "resolved")
	want(rollout(id, "*", "sh test.sh").Run(t), 1, "unresolved: the tests failed")

	ended := make(chan harness.Result)
	go func() { ended <- rollout(id, "+", ": > /started; sleep 100").Run(t) }()
	harness.Eventually(t, func() error {
		var running []harness.Sandbox
		s.Call(t, "GET", "/v2/sandboxes", nil).Decode(t, &running)
		if len(running) != 1 {
			return fmt.Errorf("%d sandboxes are running", len(running))
		}
		if got := s.CLI(t, "exec", running[0].ID, "--", "sh", "-c", "[ -e /started ]"); got.Code != 0 {
			return fmt.Errorf("the tests have not started: %v", got)
		}
		s.Call(t, "GET", running[0].Path(), nil).Want(t, http.StatusOK, `"allowInternetAccess":false`)
		s.CLI(t, "kill", running[0].ID).OK(t)
		return nil
	})
	want(<-ended, 3, "sandbox fault")
}
