package test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hutchbox/hutch/internal/ids"
	"github.com/hutchbox/hutch/test/harness"
)

// tenant returns the server as a new project's admin sees it, so that a test can
// count that project's objects while other tests run.
func tenant(t *testing.T, operator *harness.Server) (admin *harness.Server, project string) {
	t.Helper()
	project = ids.New("p")
	operator.Call(t, "POST", "/hutch/v1/projects", harness.Object{"name": project}).Want(t, 201)
	admin, _ = withNewKey(t, operator, harness.Object{"project": project, "role": "admin"})
	t.Cleanup(func() {
		var left []harness.Sandbox
		if reply, err := admin.Try("GET", "/v2/sandboxes", nil); err == nil && json.Unmarshal(reply.Body, &left) == nil {
			for _, box := range left {
				_, _ = admin.Try("DELETE", box.Path(), nil)
			}
		}
	})
	return admin, project
}

// withNewKey returns the server as a new key sees it, and that key's id.
func withNewKey(t *testing.T, s *harness.Server, request harness.Object) (*harness.Server, string) {
	t.Helper()
	var made struct{ Key, KeyID string }
	s.Call(t, "POST", "/hutch/v1/keys", request).Want(t, 201).Decode(t, &made)
	view := &harness.Server{URL: s.URL, Client: s.Client, Key: made.Key}
	view.SDKEnv = append(slices.Clone(s.SDKEnv), "E2B_API_KEY="+made.Key)
	return view, made.KeyID
}

func decodeLines[T any](t *testing.T, reply harness.Reply) (items []T) {
	t.Helper()
	for line := range bytes.Lines(reply.Want(t, 200).Body) {
		var item T
		if err := json.Unmarshal(line, &item); err != nil {
			t.Fatalf("%v in %q", err, line)
		}
		items = append(items, item)
	}
	return items
}

func wantSandboxCount(t *testing.T, s *harness.Server, want int) {
	t.Helper()
	var all []harness.Object
	s.Call(t, "GET", "/hutch/v1/sandboxes?state=running,paused,ended", nil).Want(t, 200).Decode(t, &all)
	if len(all) != want {
		t.Fatalf("want %d sandboxes, got %v", want, all)
	}
}

func TestControlAPIThroughTheStockSDKs(t *testing.T) {
	s, _ := tenant(t, harness.Shared(t))
	s.NodeTest(t, "test/sdk/api.test.mjs")
}

func TestBadCreateIsRefusedAndMakesNothing(t *testing.T) {
	s, _ := tenant(t, harness.Shared(t))
	with := func(fields string) string { return `{"templateID":"base",` + fields + `}` }
	for _, c := range []struct {
		body   string
		status int
		cause  string
	}{
		{`{"templateID":`, 400, "JSON"},
		{`{"templateID":"absent"}`, 404, "absent"},
		{with(`"timeout":0`), 400, "timeout"},
		{with(`"timeout":-1`), 400, "timeout"},
		{with(`"timeout":999999999999999999`), 400, "timeout"},
		{with(`"iam":{"tokens":{"a":{"audience":"b","tokenType":"JWT-SVID"}}}`), 400, "iam"},
		{with(`"mcp":{}`), 400, "mcp"},
		{with(`"autoPauseMemory":false`), 400, "autoPause"},
		{with(`"network":{"blockAll":true}`), 400, "network.blockAll"},
		{with(`"network":{"denyOut":["a.test"]}`), 400, "a.test"},
		{with(`"network":{"httpsPorts":[49983]}`), 400, "49983"},
		{with(`"metadata":{"hutch.gpu":"1"}`), 400, "hutch.gpu"},
		{with(`"metadata":{"hutch.cpus":"9999"}`), 400, "max-cpus"},
		{with(`"metadata":{"hutch.isolation":"none"}`), 400, "isolation"},
		{with(`"envVars":{"A=B":""}`), 400, "envVars"},
		{with(`"envVars":{"A":"` + strings.Repeat("x", 2<<20) + `"}`), 413, "2MiB"},
	} {
		for _, route := range []string{"/sandboxes", "/v2/sandboxes"} {
			s.Call(t, "POST", route, c.body).Want(t, c.status, c.cause, fmt.Sprintf(`"code":%d`, c.status))
		}
	}
	wantSandboxCount(t, s, 0)

	box := s.Create(t, nil)
	for _, body := range []string{`{"timeout":0}`, `{"timeout":-1}`, `{"count":0}`, `{"count":101}`} {
		s.Call(t, "POST", box.Path()+"/fork", body).Want(t, 400)
	}
	wantSandboxCount(t, s, 1)

	for _, query := range []string{"limit=0", "limit=101", "state=ended", "order=up", "startedAfter=now", "metadata=a", "nextToken=%00", "metdata=a%3Db"} {
		s.Call(t, "GET", "/v2/sandboxes?"+query, nil).Want(t, 400)
	}
	s.Call(t, "PATCH", box.Path(), nil).Want(t, 405, `"code":405`)
	s.Call(t, "POST", "/v9/sandboxes", nil).Want(t, 404, `"code":404`)
}

func TestInspectStatesTheContractAsItStands(t *testing.T) {
	s, _ := tenant(t, harness.Shared(t))
	s.Call(t, "POST", "/secrets", `{"name":"token","value":"v"}`).Want(t, 201)
	box := s.Create(t, harness.Object{
		"autoPause": true, "envVars": harness.Object{"PLAIN": "1"},
		"metadata": harness.Object{"hutch.memory": "512m", "hutch.secrets": "TOKEN@api.test", "hutch.max-requests": "7"},
		"network":  harness.Object{"allowOut": []string{"api.test"}, "denyOut": []string{"0.0.0.0/0"}, "allowPublicTraffic": false},
	})
	states := func(texts ...string) { s.Call(t, "GET", "/hutch/v1"+box.Path(), nil).Want(t, 200, texts...) }
	states(harness.Tier()+":", "512MiB of memory", "The template base", "Allowed: api.test.", "no rule lists is denied", "may make 7 requests",
		"need its traffic token", "TOKEN holds a placeholder", "its variables: PLAIN.", "it is paused, unless")

	s.Call(t, "PUT", box.Path()+"/network", `{}`).Want(t, 204)
	s.Call(t, "POST", box.Path()+"/pause", `{"memory":false}`).Want(t, 204)
	states("no rule lists is allowed", "may make 7 requests", "will boot afresh", "no deadline", `"pauseMode":"filesystem"`)
}

func TestEmptyListsAreArrays(t *testing.T) {
	s, _ := tenant(t, harness.Shared(t))
	for _, route := range []string{"/sandboxes", "/v2/sandboxes", "/snapshots", "/secrets", "/volumes", "/hutch/v1/approvals"} {
		if reply := s.Call(t, "GET", route, nil).Want(t, 200); string(reply.Body) != "[]\n" {
			t.Errorf("%s: %v", route, reply)
		}
	}
}

func TestEachRouteMovesTheDeadlineItsOwnWay(t *testing.T) {
	s := harness.Shared(t)
	box := s.Create(t, harness.Object{"timeout": 1000})
	deadline := func() time.Time {
		var info struct{ EndAt time.Time }
		s.Call(t, "GET", box.Path(), nil).Want(t, 200).Decode(t, &info)
		return info.EndAt
	}
	for _, step := range []struct {
		route, body string
		status      int
		// left is zero if the deadline must stay.
		left time.Duration
	}{
		{"/connect", `{"timeout":100}`, 200, 0},
		{"/refreshes", `{"duration":100}`, 204, 0},
		{"/resume", ``, 409, 0},
		{"/timeout", `{}`, 400, 0},
		{"/timeout", `{"timeout":100}`, 204, 100 * time.Second},
		{"/connect", ``, 200, 300 * time.Second},
		{"/refreshes", `{"duration":400}`, 204, 400 * time.Second},
		{"/pause", ``, 204, time.Nanosecond},
		{"/pause", `{}`, 409, 0},
		{"/timeout", `{"timeout":100}`, 404, 0},
		{"/refreshes", ``, 404, 0},
		{"/resume", `{"timeout":200}`, 201, 200 * time.Second},
	} {
		was, before := deadline(), time.Now()
		s.Call(t, "POST", box.Path()+step.route, step.body).Want(t, step.status)
		now := deadline()
		if from := now.Add(-step.left + time.Microsecond); step.left == 0 && !now.Equal(was) || step.left > 0 && (from.Before(before) || from.After(time.Now())) {
			t.Errorf("%+v moved the deadline from %v to %v", step, was, now)
		}
	}

	box.Kill(t)
	s.Call(t, "GET", box.Path(), nil).Want(t, 404, "killed")
	s.Call(t, "POST", box.Path()+"/connect", nil).Want(t, 404, "killed")
	s.Call(t, "GET", "/hutch/v1"+box.Path(), nil).Want(t, 200, `"state":"ended"`, `"endReason":"killed"`)
	s.Call(t, "GET", box.Path()+"/logs", nil).Want(t, 200, "lifecycle end reason=killed")
	if reply := s.Call(t, "GET", "/v2"+box.Path()+"/logs?direction=backward&limit=1", nil).Want(t, 200, "killed"); bytes.Count(reply.Body, []byte("timestamp")) != 1 {
		t.Errorf("want one entry, got %v", reply)
	}
}

func TestIdempotencyKeyMakesOneSandboxThroughRacesAndACrash(t *testing.T) {
	operator := harness.Start(t, harness.Options{Flags: []string{"--pool", "0"}})
	s, _ := tenant(t, operator)
	const body = `{"templateID":"base"}`
	key := []string{"Idempotency-Key", "once-1"}
	replies := make(chan harness.Reply)
	for range 8 {
		go func() {
			reply, _ := s.Try("POST", "/v2/sandboxes", body, key...)
			replies <- reply
		}()
	}
	var first harness.Reply
	for range 8 {
		if reply := <-replies; reply.Status == 201 {
			first = reply
		} else {
			reply.Want(t, 409, "idempotency_in_progress")
		}
	}
	operator.Kill(t)
	operator.Start(t)
	s.Call(t, "POST", "/v2/sandboxes", body, key...).Want(t, 201, string(first.Want(t, 201).Body))
	s.Call(t, "POST", "/v2/sandboxes", `{"templateID":"base","timeout":9}`, key...).Want(t, 409, "idempotency_request_mismatch")
	s.Call(t, "POST", "/v2/sandboxes", body, "Idempotency-Key", "Not Valid").Want(t, 400, "Idempotency-Key")
	wantSandboxCount(t, s, 1)
	// Another project's use of the same key is its own.
	operator.Call(t, "POST", "/v2/sandboxes", `{"templateID":"absent"}`, key...).Want(t, 404)
}

func TestQuotaHoldsAtCreateForkAndResume(t *testing.T) {
	operator := harness.Shared(t)
	s, project := tenant(t, operator)
	quota := "/hutch/v1/projects/" + project + "/quota"
	operator.Call(t, "PUT", quota, `{"sandboxes":-1}`).Want(t, 400)
	operator.Call(t, "PUT", quota, `{"sandboxes":2}`).Want(t, 200)

	paused := s.Create(t, nil)
	paused.Pause(t)
	parent := s.Create(t, nil)
	forked := s.Call(t, "POST", parent.Path()+"/fork", harness.Object{"count": 2, "timeout": 600, "memory": harness.SavesMemory()}).Want(t, 201, `"code":429`, "sandboxID")
	s.Call(t, "GET", quota, nil).Want(t, 200, `"used":{"cpus":4`)
	s.Call(t, "POST", paused.Path()+"/connect", nil).Want(t, 429, "2 sandboxes")
	if reply := s.Call(t, "POST", "/v2/sandboxes", `{"templateID":"base"}`).Want(t, 429); reply.Header.Get("Should-Retry") != "false" {
		t.Errorf("headers %v after %v", reply.Header, forked)
	}
	parent.Kill(t)
	paused.Connect(t)

	if runs := decodeLines[harness.Object](t, s.Call(t, "GET", "/hutch/v1/usage", nil)); len(runs) != 4 || runs[0]["sandboxID"] != paused.ID {
		t.Errorf("want four runs, got %v", runs)
	}
	operator.Call(t, "GET", "/hutch/v1/usage?format=csv&project=*", nil).Want(t, 200, "project,sandboxID,", project+","+parent.ID)
	operator.Call(t, "DELETE", "/hutch/v1/projects/"+project, nil).Want(t, 409, "sandboxes")

	operator.Call(t, "PUT", quota, `{"requestsPerSecond":1}`).Want(t, 200)
	defer operator.Call(t, "PUT", quota, `{}`)
	for range 100 {
		if reply := s.Call(t, "GET", quota, nil); reply.Status == 429 && reply.Header.Get("Retry-After") == "1" {
			operator.Call(t, "GET", quota, nil).Want(t, 200)
			s.Call(t, "GET", "/hutch/v1/keys", nil).Want(t, 200)
			return
		}
	}
	t.Error("the rate limit never answered")
}
