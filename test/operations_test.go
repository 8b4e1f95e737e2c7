package test

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil/promlint"

	"github.com/hutchbox/hutch/test/harness"
)

func TestMetricsAndLogTellWhatHappenedAndNoSecret(t *testing.T) {
	t.Parallel()
	web, port := newCLIWeb(t), harness.Port()
	address, byName := fmt.Sprintf("127.0.0.1:%d", port), fmt.Sprintf("one.test:%d", port)
	s := harness.Start(t, harness.Options{Flags: append(slices.Clone(web.flags),
		"--egress-allow-private", "127.0.0.1/32", "--pool", "1", "--metrics-listen", address, "--log-format", "json", "--log-level", "debug")})
	scraper := &harness.Server{URL: "http://" + address, Client: s.Client}
	const marker = "marker-0123456789"

	box := s.Create(t, harness.Object{
		"envVars": harness.Object{"HELD": marker},
		"network": harness.Object{"allowOut": []string{web.at("one.test"), byName}, "denyOut": []string{"0.0.0.0/0"}},
	})
	box.Run(t, fmt.Sprintf("curl -s %s/%s %s; true", web.at("one.test"), marker, web.at("two.test"))).OK(t)
	if got := box.Run(t, "curl -sf "+byName+"/metrics"); got.Code == 0 {
		t.Errorf("a sandbox read the metrics")
	}
	box.WriteFile(t, "/tmp/"+marker, marker)
	box.Call(t, "GET", "/"+marker, nil).Want(t, 404)
	s.Call(t, "GET", "/"+marker+"?q="+marker, nil).Want(t, 404)
	s.Call(t, "PUT", "/hutch/v1/uploads/"+marker, marker)
	s.Call(t, "GET", "/sandboxes/"+url.PathEscape(s.Key), nil).Want(t, 404)
	s.Call(t, "POST", "/secrets", harness.Object{"name": "kept", "value": marker}).Want(t, 201)
	s.Create(t, harness.Object{"metadata": harness.Object{"hutch.memory": "256m"}}).Kill(t)
	box.Pause(t)

	text := string(scraper.Call(t, "GET", "/metrics", nil).Want(t, 200).Body)
	wantMentions(t, text,
		`hutch_sandboxes{state="paused",tier="`+harness.Tier()+`"} 1`, `hutch_sandboxes{state="running",tier="`+harness.Tier()+`"} 0`,
		`hutch_sandboxes_created_total{source="template",tier="`+harness.Tier()+`"} 2`, `hutch_sandbox_changes_total{action="pause"} 1`,
		`hutch_pool_takes_total{result="hit"} 1`, `hutch_pool_takes_total{result="miss"} 1`,
		`hutch_sandboxes_ended_total{reason="killed"} 1`, `hutch_sandboxes_ended_total{reason="crash"} 0`,
		`hutch_egress_decisions_total{decision="allow",reason="listed"}`, `hutch_egress_decisions_total{decision="deny",reason="own-service"}`,
		`hutch_requests_total{code="201",route="POST /v2/sandboxes"} 2`,
		`hutch_request_duration_seconds_count{route="daemon /process.Process/Start"} 2`,
		"hutch_ready 1", "go_goroutines ", "process_open_fds ")
	if problems, err := promlint.New(strings.NewReader(text)).Lint(); err != nil || len(problems) > 0 {
		t.Errorf("%v %v", problems, err)
	}
	manual, err := os.ReadFile(harness.Root("docs", "operations.md"))
	cliMust(t, err)
	for line := range strings.Lines(text) {
		if name, ok := strings.CutPrefix(line, "# TYPE hutch_"); ok && !strings.Contains(string(manual), "`hutch_"+strings.Fields(name)[0]+"`") {
			t.Errorf("docs/operations.md leaves out hutch_%s", name)
		}
	}
	s.Call(t, "GET", "/hutch/v1/metrics", nil).Want(t, 200, "hutch_pool_ready", "hutch_disk_free_bytes", "hutch_memory_available_bytes")
	scraper.Call(t, "GET", "/v2/sandboxes", nil, "X-API-Key", s.Key).Want(t, 404)

	if id := s.Call(t, "GET", "/health", nil, "X-Request-Id", `not "an" id`).Header.Get("X-Request-Id"); len(id) != 12 {
		t.Errorf("the reply has the id %q", id)
	}
	s.Call(t, "GET", box.Path(), nil, "X-Request-Id", "from-the-proxy")
	harness.Eventually(t, func() error {
		for line := range strings.Lines(s.Log()) {
			var entry struct {
				ID, Route, Sandbox, Key string
				Status                  int
			}
			if err := json.Unmarshal([]byte(line), &entry); err != nil {
				return fmt.Errorf("%w in %q", err, line)
			}
			if entry.ID == "from-the-proxy" && entry.Route == "GET /sandboxes/{sandboxID}" && entry.Status == 200 && entry.Sandbox == box.ID && entry.Key != "" {
				return nil
			}
		}
		return errors.New("the request is not in the log")
	})
	for _, secret := range []string{marker, s.Key[:16], box.AccessToken, box.TrafficToken} {
		if strings.Contains(s.Log()+text, secret) {
			t.Errorf("%s is in the log or the metrics", secret)
		}
	}
	if strings.Contains(text, box.ID) || strings.Contains(text, ".test") {
		t.Errorf("a label names a sandbox or a host:\n%s", text)
	}

	s.Signal(t, syscall.SIGHUP)
	harness.Eventually(t, func() error {
		reply, err := scraper.Try("GET", "/metrics", nil)
		if err == nil && !strings.Contains(string(reply.Body), `hutch_sandboxes_ended_total{reason="killed"} 0`) {
			err = errors.New("these are the old server's metrics")
		}
		return err
	})
}

func TestOpenAPIDocumentIsServedWithNoKey(t *testing.T) {
	t.Parallel()
	reply := harness.Shared(t).Call(t, "GET", "/hutch/v1/openapi.yaml", nil, "X-API-Key", "").Want(t, 200, "\nservers: [{url: /}]\n")
	source, err := os.ReadFile(harness.Root("api", "openapi.yaml"))
	cliMust(t, err)
	_, served, _ := strings.Cut(string(reply.Body), "\npaths:")
	if len(served) < len(source)/2 || !strings.HasSuffix(string(source), served) {
		t.Errorf("%d bytes of %d are served", len(served), len(source))
	}
}
