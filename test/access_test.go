package test

import (
	"bytes"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hutchbox/hutch/test/harness"
)

// operation is one route of api/openapi.yaml that needs a key.
type operation struct{ method, path, role string }

func specifiedOperations(t *testing.T) (all []operation) {
	t.Helper()
	spec, err := os.ReadFile(filepath.Join(harness.Root(), "api", "openapi.yaml"))
	if err != nil {
		t.Fatal(err)
	}
	var op operation
	for _, m := range regexp.MustCompile(`(?m)^  (/\S+):$|^    (get|post|put|patch|delete):$|^      x-role: (\w+)$`).FindAllStringSubmatch(string(spec), -1) {
		switch {
		case m[1] != "":
			op.path = m[1]
		case m[2] != "":
			op.method = strings.ToUpper(m[2])
		default:
			op.role = m[3]
			all = append(all, op)
		}
	}
	if len(all) < 50 {
		t.Fatalf("found only %d operations", len(all))
	}
	return all
}

var pathParameter = regexp.MustCompile(`\{\w+\}`)

// call sends a request that would be valid if id named something.
func (op operation) call(t *testing.T, s *harness.Server, id string) harness.Reply {
	t.Helper()
	body := map[string]string{
		"timeout": `{"timeout":1}`, "rollback": `{"snapshotID":"kept"}`,
		"{secret}": `{"value":"new"}`, "{approvalID}": `{"decision":"allow"}`,
	}[filepath.Base(op.path)]
	return s.Call(t, op.method, pathParameter.ReplaceAllLiteralString(op.path, id), body)
}

// possessions makes one of each thing that a project can own, and returns their
// ids by path parameter, and the tokens that come with them.
func possessions(t *testing.T, s *harness.Server, project string) (owned map[string]string, tokens []string) {
	t.Helper()
	box := s.Create(t, nil)
	var made struct{ SecretID, VolumeID, Token string }
	s.Call(t, "POST", box.Path()+"/snapshots", `{"name":"kept","memory":false}`).Want(t, 201)
	s.Call(t, "POST", "/secrets", `{"name":"kept","value":"old"}`).Want(t, 201).Decode(t, &made)
	s.Call(t, "POST", "/volumes", `{"name":"kept"}`).Want(t, 201).Decode(t, &made)
	_, keyID := withNewKey(t, s, nil)
	return map[string]string{
		"{sandboxID}": box.ID, "{templateID}": project + "%2Fkept%3Adefault", "{secret}": made.SecretID,
		"{volumeID}": made.VolumeID, "{keyID}": keyID, "{project}": project,
		// Approvals have a test of their own. A build belongs to no project.
		"{approvalID}": "a1", "{build}": "b1",
	}, []string{box.AccessToken, box.TrafficToken, made.Token}
}

func TestEveryRouteNeedsAKeyWithItsRole(t *testing.T) {
	admin, _ := tenant(t, harness.Shared(t))
	use, _ := withNewKey(t, admin, harness.Object{"role": "use"})
	read, _ := withNewKey(t, admin, harness.Object{"role": "read"})
	revoked, id := withNewKey(t, admin, harness.Object{"role": "admin"})
	admin.Call(t, "DELETE", "/hutch/v1/keys/"+id, nil).Want(t, 204)
	keyless := &harness.Server{URL: admin.URL, Client: admin.Client}
	keyless.Call(t, "GET", "/health", nil).Want(t, 200)

	roles := []string{"read", "use", "admin", "operator"}
	for _, op := range specifiedOperations(t) {
		op.call(t, keyless, "x").Want(t, 401, `"code":401`)
		op.call(t, revoked, "x").Want(t, 401)
		for rank, s := range []*harness.Server{read, use, admin} {
			if reply := op.call(t, s, "x"); (reply.Status == 403) != (rank < slices.Index(roles, op.role)) || reply.Status >= 500 {
				t.Errorf("%v with a %s key: %v", op, roles[rank], reply)
			}
		}
	}
}

func TestAnotherProjectsObjectsLookMissing(t *testing.T) {
	owner, project := tenant(t, harness.Shared(t))
	stranger, _ := tenant(t, harness.Shared(t))
	reader, _ := withNewKey(t, owner, harness.Object{"role": "read"})
	owned, tokens := possessions(t, owner, project)

	for _, op := range specifiedOperations(t) {
		parameter := pathParameter.FindString(op.path)
		id, known := owned[parameter]
		if parameter != "" && !known {
			t.Fatalf("%v: possessions makes no %s", op, parameter)
		}
		reply := op.call(t, stranger, id)
		if parameter == "" {
			if bytes.Contains(reply.Body, []byte(project)) || bytes.Contains(reply.Body, []byte(`"kept`)) || bytes.Contains(reply.Body, []byte(owned["{sandboxID}"])) {
				t.Errorf("%v shows another project's object: %v", op, reply)
			}
			continue
		}
		// Generated ids never end in 0.
		genuine, _, _ := strings.Cut(id, "%")
		fake := genuine[:len(genuine)-1] + "0"
		missing := op.call(t, stranger, strings.Replace(id, genuine, fake, 1))
		if reply.Status < 403 || reply.Status != missing.Status || string(reply.Body) != strings.ReplaceAll(string(missing.Body), fake, genuine) {
			t.Errorf("%v: %v, but a missing one gets %v", op, reply, missing)
		}
	}
	for _, route := range []string{"/hutch/v1/audit", "/hutch/v1/usage", "/hutch/v1/keys"} {
		stranger.Call(t, "GET", route+"?project="+project, nil).Want(t, 404)
		stranger.Call(t, "GET", route+"?project=*", nil).Want(t, 403)
	}
	stranger.Call(t, "POST", "/hutch/v1/keys", harness.Object{"project": project}).Want(t, 404)
	stranger.Call(t, "POST", "/v2/sandboxes", harness.Object{"templateID": project + "/kept"}).Want(t, 404)
	for _, route := range []string{"/hutch/v1/audit", "/snapshots", "/hutch/v1/approvals"} {
		if reply := stranger.Call(t, "GET", route+"?sandboxID="+owned["{sandboxID}"], nil).Want(t, 200); len(reply.Body) > len("[]\n") {
			t.Errorf("%s: %v", route, reply)
		}
	}

	// The owner's reader finds it all still there, and is given no token.
	for _, op := range specifiedOperations(t) {
		// The owner's template is a snapshot, which has no builds to tell of.
		if op.role != "read" || op.method != "GET" || strings.HasPrefix(op.path, "/templates/{templateID}/") {
			continue
		}
		reply := op.call(t, reader, owned[pathParameter.FindString(op.path)]).Want(t, 200)
		if slices.ContainsFunc(tokens, func(token string) bool { return bytes.Contains(reply.Body, []byte(token)) }) {
			t.Errorf("%v gives a read key a token: %v", op, reply)
		}
	}
	owner.Call(t, "GET", "/sandboxes/"+owned["{sandboxID}"], nil).Want(t, 200, tokens[0], `"state":"running"`)
	owner.Call(t, "DELETE", "/templates/"+owned["{templateID}"], nil).Want(t, 204)
	owner.Call(t, "DELETE", "/volumes/"+owned["{volumeID}"], nil).Want(t, 204)
}

func TestOnlyTheProjectsAdminDecidesAnApproval(t *testing.T) {
	host := harness.NewHost(t)
	var received atomic.Int32
	mock := &http.Server{Handler: http.HandlerFunc(func(http.ResponseWriter, *http.Request) { received.Add(1) })}
	listener := host.Listen(t, 80)
	go func() { _ = mock.Serve(listener) }()
	defer mock.Close()
	operator := harness.Start(t, harness.Options{Flags: []string{
		"--pool", "0", "--egress-allow-private", host.Addr.String() + "/32", "--egress-host", "mock.test=" + host.Addr.String(),
	}})
	admin, _ := tenant(t, operator)
	agent, _ := withNewKey(t, admin, nil)
	box := agent.Create(t, harness.Object{"metadata": harness.Object{"hutch.egress": "ask"}})
	outcome := make(chan string, 1)
	go func() {
		result, _ := box.TryRun("", "curl -s -w '%{http_code}' http://mock.test/")
		outcome <- result.Stdout
	}()

	var waiting []struct{ ApprovalID string }
	for deadline := time.Now().Add(harness.Patience); len(waiting) == 0; time.Sleep(20 * time.Millisecond) {
		if agent.Call(t, "GET", "/hutch/v1/approvals", nil).Want(t, 200).Decode(t, &waiting); time.Now().After(deadline) {
			t.Fatal("no request is waiting")
		}
	}
	route, allow := "/hutch/v1/approvals/"+waiting[0].ApprovalID, `{"decision":"allow"}`
	agent.Call(t, "POST", route, allow).Want(t, 403)
	operator.Call(t, "GET", "/hutch/v1/approvals", nil).Want(t, 200, "[]")
	operator.Call(t, "POST", route, allow).Want(t, 404)
	admin.Call(t, "POST", route, `{"decision":"yes"}`).Want(t, 400)
	if received.Load() != 0 {
		t.Fatal("the request left before it was approved")
	}
	admin.Call(t, "POST", route, allow).Want(t, 204)
	if status := <-outcome; status != "200" || received.Load() != 1 {
		t.Errorf("the guest saw %q, and the mock %d requests", status, received.Load())
	}
	admin.Call(t, "GET", "/hutch/v1/audit?kind=approval,network", nil).Want(t, 200, `"action":"approve"`, `"action":"allow"`)
}

func TestCredentialsStayOutOfRepliesLogsAndTheDatabase(t *testing.T) {
	const marker = "marker-8d41c7e2"
	operator := harness.Start(t, harness.Options{Flags: []string{"--pool", "0"}})
	s, keyID := withNewKey(t, operator, harness.Object{"role": "admin"})
	var seen bytes.Buffer
	note := func(reply harness.Reply) { seen.Write(reply.Body) }

	note(s.Call(t, "POST", "/secrets", harness.Object{"name": "token", "value": marker}).Want(t, 201))
	note(s.Call(t, "POST", "/secrets", harness.Object{"name": "token", "value": marker}).Want(t, 409))
	note(s.Call(t, "POST", "/secrets/token", harness.Object{"value": marker + "\n"}).Want(t, 400))
	note(s.Call(t, "POST", "/secrets/token", `{"value":"`+marker).Want(t, 400))
	network := func(value string) harness.Object {
		return harness.Object{"rules": harness.Object{"api.test": []any{harness.Object{"transform": harness.Object{"headers": harness.Object{"X-Token": value}}}}}}
	}
	var box harness.Sandbox
	request := harness.Object{"templateID": "base", "network": network(marker), "envVars": harness.Object{"A": marker}}
	s.Call(t, "POST", "/v2/sandboxes", request, "Idempotency-Key", "k").Want(t, 201).Decode(t, &box)
	for _, bad := range []string{marker + "\r\n", marker + "${e2b.secrets.", strings.Repeat(marker, 500)} {
		note(s.Call(t, "PUT", box.Path()+"/network", network(bad)).Want(t, 400))
	}
	note(s.Call(t, "GET", box.Path(), nil).Want(t, 200, `"X-Token":"[redacted]"`))
	for _, op := range specifiedOperations(t) {
		if op.method == "GET" {
			note(op.call(t, s, map[string]string{"{sandboxID}": box.ID, "{secret}": "token", "{project}": "default", "{volumeID}": "x"}[pathParameter.FindString(op.path)]))
		}
	}
	note(s.Call(t, "GET", "/hutch/v1/audit?kind=secret", nil).Want(t, 200, keyID, `"secret":"token"`))
	if bytes.Contains(seen.Bytes(), []byte(marker)) || bytes.Contains(seen.Bytes(), []byte(s.Key)) {
		t.Errorf("a reply holds a credential:\n%s", &seen)
	}

	stored := []byte(operator.Log())
	files, _ := fs.Glob(os.DirFS(operator.Data), "hutch.db*")
	for _, name := range files {
		text, _ := os.ReadFile(filepath.Join(operator.Data, name))
		stored = append(stored, text...)
	}
	if !bytes.Contains(stored, []byte(keyID)) {
		t.Fatal("the database was not searched")
	}
	for _, credential := range []string{marker, s.Key, operator.Key, box.AccessToken, box.TrafficToken} {
		if bytes.Contains(stored, []byte(credential)) {
			t.Errorf("the log or the database holds %s", credential)
		}
	}
}
