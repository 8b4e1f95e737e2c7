package test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hutchbox/hutch/test/harness"
)

// These tests do not run in parallel with any other: Chromium aborts its
// requests whenever a network interface changes, as one does in harness.NewHost.

// dashboardServer returns a server whose sandboxes can reach a mock at *.mock.test.
func dashboardServer(t *testing.T) *harness.Server {
	host := harness.NewHost(t)
	mock := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "from the mock") })}
	listener := host.Listen(t, 80)
	go func() { _ = mock.Serve(listener) }()
	t.Cleanup(func() { _ = mock.Close() })
	return harness.Start(t, harness.Options{Flags: []string{
		"--pool", "0", "--egress-allow-private", host.Addr.String() + "/32", "--egress-host", "mock.test=" + host.Addr.String(),
	}})
}

func TestDashboardInABrowser(t *testing.T) {
	s := dashboardServer(t)
	s.NodeTest(t, "test/dashboard/pages.test.mjs", "LINK="+s.CLI(t, "dashboard").OK(t))
	logs := s.Log() + string(s.Call(t, "GET", "/hutch/v1/audit", nil).Want(t, 200, `"sign in"`).Body)
	for _, secret := range []string{s.Key, "hsc_", "hss_"} {
		if strings.Contains(logs, secret) {
			t.Errorf("a log holds %.8s", secret)
		}
	}
	if !strings.Contains(s.Log(), s.URL+"/dashboard/") {
		t.Error("the server did not say where its dashboard is")
	}
}

func TestDashboardKeepsGuestsOut(t *testing.T) {
	dashboardServer(t).NodeTest(t, "test/dashboard/guests.test.mjs")
}

func TestDashboardWorksWhenBuiltWithGoAlone(t *testing.T) {
	dir := harness.Dir(t)
	fetched, _ := filepath.Glob(harness.Root("internal", "web", "xterm", "[^.]*"))
	absent := map[string]string{}
	for _, file := range fetched {
		absent[file] = ""
	}
	overlay, _ := json.Marshal(harness.Object{"Replace": absent})
	if err := os.WriteFile(filepath.Join(dir, "overlay.json"), overlay, 0o644); err != nil {
		t.Fatal(err)
	}
	program := filepath.Join(dir, "hutch")
	harness.Cmd{
		Args: []string{"go", "build", "-trimpath", "-ldflags=-s -w", "-overlay", filepath.Join(dir, "overlay.json"), "-o", program, "./cmd/hutch"},
		Env:  []string{"CGO_ENABLED=0", "GOPROXY=off"}, Dir: harness.Root(), Timeout: 3 * harness.Patience,
	}.Run(t).OK(t)
	s := harness.Start(t, harness.Options{Program: program, Flags: []string{"--pool", "0", "--runtime-programs", filepath.Dir(harness.Program("hutch"))}})
	s.NodeTest(t, "test/dashboard/plain.test.mjs")
}
