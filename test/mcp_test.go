package test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/hutchbox/hutch/internal/template"
	"github.com/hutchbox/hutch/test/harness"
)

// mcpSession speaks streamable HTTP by hand, so that a test sees each status.
type mcpSession struct {
	server   *harness.Server
	path, id string
	calls    atomic.Int64
}

const mcpHello = `{"jsonrpc":"2.0","id":0,"method":"initialize","params":{"protocolVersion":"2025-06-18","capabilities":{},"clientInfo":{"name":"test","version":"1"}}}`

func (m *mcpSession) send(t *testing.T, method string, body any, headers ...string) harness.Reply {
	t.Helper()
	usual := []string{"Accept", "application/json, text/event-stream", "Mcp-Session-Id", m.id}
	return m.server.Call(t, method, m.path, body, append(usual, headers...)...)
}

func openMCP(t *testing.T, s *harness.Server, query string) *mcpSession {
	t.Helper()
	m := &mcpSession{server: s, path: "/mcp" + query}
	m.id = m.send(t, "POST", mcpHello).Want(t, 200).Header.Get("Mcp-Session-Id")
	m.send(t, "POST", `{"jsonrpc":"2.0","method":"notifications/initialized"}`).Want(t, 202)
	return m
}

func (m *mcpSession) post(t *testing.T, tool string, arguments harness.Object) harness.Reply {
	t.Helper()
	return m.send(t, "POST", harness.Object{"jsonrpc": "2.0", "id": m.calls.Add(1), "method": "tools/call", "params": harness.Object{"name": tool, "arguments": arguments}})
}

// mcpText returns a result's text, after "error: " if it is one.
func mcpText(result *sdk.CallToolResult) (text string) {
	if result.IsError {
		text = "error: "
	}
	return text + strings.TrimSpace(result.Content[0].(*sdk.TextContent).Text)
}

func (m *mcpSession) call(t *testing.T, tool string, arguments harness.Object) string {
	t.Helper()
	reply := m.post(t, tool, arguments).Want(t, 200, `"result"`)
	_, data, _ := bytes.Cut(reply.Body, []byte("data: "))
	var message struct{ Result sdk.CallToolResult }
	mustSucceed(t, json.NewDecoder(bytes.NewReader(data)).Decode(&message))
	return mcpText(&message.Result)
}

func (m *mcpSession) sh(t *testing.T, command string) string {
	t.Helper()
	return m.call(t, "run_command", harness.Object{"command": command})
}

// begin gives the session a sandbox with a snapshot, and returns the sandbox's id.
func (m *mcpSession) begin(t *testing.T) string {
	t.Helper()
	id := m.sh(t, "echo kept >note; echo $E2B_SANDBOX_ID")
	wantMentions(t, m.call(t, "snapshot", harness.Object{}), "Saved")
	m.server.Call(t, "GET", "/snapshots", nil).Want(t, 200, "mcp-"+id+":latest")
	return id
}

// sleep returns once a long command is running. stopped is closed when its call is over.
func (m *mcpSession) sleep(t *testing.T) (stopped chan struct{}) {
	t.Helper()
	stopped = make(chan struct{})
	go func() {
		defer close(stopped)
		call := `{"jsonrpc":"2.0","id":"long","method":"tools/call","params":{"name":"run_command","arguments":{"command":"sleep 600","timeout_seconds":600}}}`
		_, _ = m.server.Try("POST", m.path, call, "Accept", "*/*", "Mcp-Session-Id", m.id)
	}()
	wantMentions(t, m.sh(t, "until pgrep -x sleep; do :; done; echo running"), "running")
	return stopped
}

// awaitNothingOf waits until neither a sandbox nor a snapshot of it is left.
func awaitNothingOf(t *testing.T, s *harness.Server, id string) {
	t.Helper()
	harness.Eventually(t, func() error {
		for _, path := range []string{"/v2/sandboxes", "/snapshots"} {
			if reply := s.Call(t, "GET", path, nil).Want(t, 200); bytes.Contains(reply.Body, []byte(id)) {
				return fmt.Errorf("%s still has %s", path, id)
			}
		}
		return nil
	})
}

func TestMCPWorksWithTheOfficialClients(t *testing.T) {
	harness.NeedsRoot(t, "as the clients start hutch themselves")
	t.Parallel()
	s := harness.Start(t, harness.Options{Templates: []string{template.Interpreter}, Flags: []string{"--pool", "0"}})
	local := s.Command().Env

	t.Run("the SDK", func(t *testing.T) {
		cell, err := os.ReadFile(harness.Root("internal/mcp/cell.py"))
		mustSucceed(t, err)
		s.NodeTest(t, "test/sdk/mcp.test.mjs", append(local, "HUTCH="+s.Program, "CELL_PY="+string(cell))...)
		awaitNothingOf(t, s, "mcp")
	})
	for name, target := range map[string][]string{
		"stdio": {s.Program, "mcp", "--template", "base"},
		"HTTP":  {s.URL + "/mcp?template=base", "--transport", "http", "--header", "Authorization: Bearer " + s.Key},
	} {
		t.Run("the inspector on "+name, func(t *testing.T) {
			args := append([]string{harness.Root("node_modules/.bin/mcp-inspector-cli"), "--cli"}, target...)
			args = append(args, "--method", "tools/call", "--tool-name", "run_command", "--tool-arg", "command=echo $((6*7))", "timeout_seconds=100")
			// It looks for its package.json beside the directory that it runs in.
			inspector := harness.Cmd{Args: args, Env: local, Dir: harness.Root("test")}
			wantMentions(t, inspector.Run(t).OK(t), `"text": "42\n"`)
		})
	}
}

func TestMCPOverHTTPHoldsToKeysProjectsAndQuotas(t *testing.T) {
	t.Parallel()
	operator := harness.Shared(t)
	admin, project := tenant(t, operator)
	user, userID := withNewKey(t, admin, harness.Object{"role": "use"})
	reader, _ := withNewKey(t, admin, harness.Object{"role": "read"})

	door := &mcpSession{server: user, path: "/mcp"}
	door.send(t, "POST", mcpHello, "X-API-Key", "").Want(t, 401, "Bearer")
	door.send(t, "POST", mcpHello, "X-API-Key", "", "Authorization", "Bearer e2b_00").Want(t, 401)
	door.send(t, "POST", mcpHello, "X-API-Key", reader.Key).Want(t, 403, "role")
	door.send(t, "POST", mcpHello, "Origin", "http://other.test").Want(t, 403, "origin")
	door.send(t, "POST", mcpHello, "Host", "other.test").Want(t, 403, "host name")
	door.send(t, "POST", "{").Want(t, 400)
	door.send(t, "POST", strings.Repeat(" ", 16<<20+1)).Want(t, 413)
	door.send(t, "GET", nil).Want(t, 405)
	(&mcpSession{server: user, path: "/mcp?alow=one.test"}).send(t, "POST", mcpHello).Want(t, 400, "alow")

	m := openMCP(t, user, "")
	wantNoneListed(t, admin, "/v2/sandboxes")
	id := m.begin(t)
	for _, other := range []*harness.Server{admin, operator} {
		intruder := &mcpSession{server: other, path: m.path, id: m.id}
		intruder.post(t, "end_sandbox", harness.Object{}).Want(t, 404)
		intruder.send(t, "DELETE", nil).Want(t, 404)
	}
	operator.Call(t, "GET", "/sandboxes/"+id, nil).Want(t, 404)
	if described := admin.Call(t, "GET", "/sandboxes/"+id, nil).Want(t, 200, "mcp.session"); bytes.Contains(described.Body, []byte(m.id)) {
		t.Errorf("the session's id is in %v", described)
	}
	admin.Call(t, "GET", "/hutch/v1/audit?kind=command", nil).Want(t, 200, "echo kept", userID, `"client":"127.0.0.1"`)
	admin.Call(t, "GET", "/hutch/v1/audit?kind=admin", nil).Want(t, 200, "refuse", "/mcp")

	operator.Call(t, "PUT", "/hutch/v1/projects/"+project+"/quota", harness.Object{"sandboxes": 1}).Want(t, 200)
	second := openMCP(t, user, "")
	wantMentions(t, second.sh(t, "true"), "error: no sandbox could be made", "quota")

	// What a person does to the sandbox stands, and the model is told.
	admin.Call(t, "POST", "/sandboxes/"+id+"/snapshots", `{"name":"mine","memory":false}`).Want(t, 201)
	wantMentions(t, m.call(t, "rollback", harness.Object{"name": "default"}), "error: this sandbox has no snapshot named")
	admin.Call(t, "POST", "/sandboxes/"+id+"/pause", "{}").Want(t, 204)
	wantMentions(t, m.sh(t, "true"), "error: ", "paused")
	wantMentions(t, m.call(t, "end_sandbox", harness.Object{}), "error: ", "paused")
	admin.Call(t, "DELETE", "/sandboxes/"+id, nil).Want(t, 204)
	wantMentions(t, m.sh(t, "true"), "error: ", "has ended (killed)")
	// Nothing but trying tells whether a template of one's own has an interpreter.
	own := openMCP(t, user, "?template=mine")
	wantMentions(t, own.call(t, "run_code", harness.Object{"code": "open('note').read()"}), "'kept", "no code interpreter")
	own.send(t, "DELETE", nil).Want(t, 204)
	admin.Call(t, "DELETE", "/templates/mine", nil).Want(t, 204)
	awaitNothingOf(t, admin, id)

	id = m.begin(t)
	stopped := m.sleep(t)
	m.send(t, "DELETE", nil).Want(t, 204)
	<-stopped
	awaitNothingOf(t, admin, id)
	m.post(t, "list_files", harness.Object{}).Want(t, 404)

	id = second.begin(t)
	admin.Call(t, "DELETE", "/hutch/v1/keys/"+userID, nil).Want(t, 204)
	awaitNothingOf(t, admin, id)
	second.post(t, "list_files", harness.Object{}).Want(t, 401)
}

func TestSigningOutEndsWhatASessionOpened(t *testing.T) {
	t.Parallel()
	admin, _ := tenant(t, harness.Shared(t))
	var link struct{ Code string }
	admin.Call(t, "POST", "/hutch/v1/sign-in-codes", nil).Want(t, 201).Decode(t, &link)
	var session struct{ Token string }
	admin.Call(t, "POST", "/hutch/v1/session", harness.Object{"code": link.Code}).Want(t, 201).Decode(t, &session)
	browser := &harness.Server{URL: admin.URL, Client: admin.Client, Key: session.Token}

	m := openMCP(t, browser, "")
	id := m.sh(t, "echo $E2B_SANDBOX_ID")
	shell := dialSSH(t, &harness.Sandbox{Server: browser, ID: admin.Create(t, nil).ID})
	browser.Call(t, "DELETE", "/hutch/v1/session", nil).Want(t, 204)
	wantMentions(t, fmt.Sprint(shell.Wait()), "revoked")
	awaitNothingOf(t, admin, id)
	m.post(t, "list_files", harness.Object{}).Want(t, 401)
}

func TestMCPSessionsAreBoundedOutliveTheServerAndExpire(t *testing.T) {
	t.Parallel()
	web := newCLIWeb(t)
	s := harness.Start(t, harness.Options{Flags: append([]string{"--mcp-max-sessions", "2", "--pool", "0"}, web.flags...)})
	unused := openMCP(t, s, "")
	m, abandoned := openMCP(t, s, "?allow="+web.at("one.test")), openMCP(t, s, "")
	unused.post(t, "list_files", harness.Object{}).Want(t, 404)
	id, abandonedID := m.begin(t), abandoned.begin(t)
	(&mcpSession{server: s, path: "/mcp"}).send(t, "POST", mcpHello).Want(t, 429, "--mcp-max-sessions")

	// The snapshot is from before a person took the host away.
	fetch := "curl -sf http://" + web.at("one.test")
	wantMentions(t, m.sh(t, fetch), "served")
	s.Call(t, "PUT", "/sandboxes/"+id+"/network", harness.Object{"denyOut": []string{"0.0.0.0/0"}}).Want(t, 204)
	wantMentions(t, m.call(t, "rollback", harness.Object{}), "Rolled back")
	wantMentions(t, m.sh(t, fetch), "error: ", "has denied one.test")
	wantMentions(t, m.call(t, "end_sandbox", harness.Object{}), "has ended")
	awaitNothingOf(t, s, id)
	wantMentions(t, m.sh(t, fetch), "error: ", "only the user can start another")

	m.send(t, "DELETE", nil).Want(t, 204)
	m = openMCP(t, s, "")
	id = m.begin(t)
	stopped := m.sleep(t)
	for _, stop := range []func(harness.T){s.Stop, s.Kill} {
		stop(t)
		s.Start(t)
		if got := m.sh(t, "cat note; pgrep -x sleep || true"); got != "kept" {
			t.Fatalf("after a restart: %s", got)
		}
	}
	<-stopped
	wantMentions(t, m.call(t, "rollback", harness.Object{}), "Rolled back")

	// No session is left to see this one time out.
	s.Call(t, "POST", "/sandboxes/"+abandonedID+"/timeout", harness.Object{"timeout": 0}).Want(t, 204)
	harness.Eventually(t, func() error {
		s.Call(t, "POST", "/hutch/v1/collect", nil).Want(t, 200)
		if left := s.Call(t, "GET", "/snapshots", nil).Want(t, 200, id); bytes.Contains(left.Body, []byte(abandonedID)) {
			return fmt.Errorf("left: %v", left)
		}
		return nil
	})

	s.Kill(t)
	s.Flags = append(s.Flags, "--mcp-idle-timeout", "1s")
	s.Start(t)
	wantMentions(t, m.sh(t, "sleep 1.5; cat note"), "kept")
	awaitNothingOf(t, s, id)
	m.post(t, "list_files", harness.Object{}).Want(t, 404)
}

func TestMCPOnStdioGivesOnlyWhatItsFlagsGive(t *testing.T) {
	t.Parallel()
	s, web, shared := noServer(t, true), newCLIWeb(t), harness.Dir(t)
	mustSucceed(t, os.WriteFile(filepath.Join(shared, "given"), []byte("from the host"), 0o644))
	const value = "marker-value-0123456789"
	flags := []string{"mcp", "--secret", "TOKEN@http://" + web.at("one.test"), "--mount", shared + ":/data", "--max-requests", "1"}
	command := withVariables(s.Command(append(flags, web.flags...)...), "TOKEN="+value).Exec(t)
	session, err := sdk.NewClient(&sdk.Implementation{Name: "test"}, nil).Connect(t.Context(), &sdk.CommandTransport{Command: command, TerminateDuration: harness.Patience}, nil)
	mustSucceed(t, err)
	call := func(tool string, arguments harness.Object) string {
		t.Helper()
		result, err := session.CallTool(t.Context(), &sdk.CallToolParams{Name: tool, Arguments: arguments})
		mustSucceed(t, err)
		return mcpText(result)
	}
	fetch := func(host string) string {
		return call("run_command", harness.Object{"command": `curl -s --fail-with-body -H "Authorization: Bearer $TOKEN" http://` + web.at(host)})
	}

	if env := call("run_command", harness.Object{"command": "env"}); !strings.Contains(env, "TOKEN=") || strings.Contains(env+session.InitializeResult().Instructions, value) {
		t.Errorf("its variables: %s", env)
	}
	wantMentions(t, call("read_file", harness.Object{"path": "/data/given"}), "from the host")
	wantMentions(t, call("write_file", harness.Object{"path": "/data/given", "content": "changed"}), "error: ")
	wantMentions(t, s.CLI(t, "ls").OK(t), "host")
	wantMentions(t, fetch("two.test"), "error: ", "restart hutch mcp with --allow", "has denied two.test")

	// Neither a rollback nor a new sandbox gives the budget back.
	wantMentions(t, call("snapshot", harness.Object{}), "Saved")
	wantMentions(t, fetch("one.test"), "served")
	wantMentions(t, call("rollback", harness.Object{}), "Rolled back")
	wantMentions(t, fetch("one.test"), "error: ", "budget")
	wantMentions(t, call("end_sandbox", harness.Object{}), "has ended")
	wantMentions(t, fetch("one.test"), "error: ", "only the user can start another")
	if seen := web.seen.String(); seen != web.at("one.test")+" Bearer "+value+"\n" {
		t.Errorf("the mock saw %q", seen)
	}
	mustSucceed(t, session.Close())
	wantNoRunLeft(t, s)
}

func TestMCPOnStdioLeavesNothingWhenStoppedDuringACall(t *testing.T) {
	t.Parallel()
	s := noServer(t, false)
	wantOneLine(t, s.CLI(t, "mcp", "--allow", "not a host!"), 2, "--allow")
	wantOneLine(t, withStdin(s.Command("mcp"), "hello\n").Run(t), 1, "JSON-RPC")

	inRepository := s.Command("mcp")
	inRepository.Dir = harness.Dir(t)
	harness.Cmd{Args: []string{"sh", "-c", "git init -q && echo unread >hutch.toml"}, Dir: inRepository.Dir}.Run(t).OK(t)
	run := startOnPipes(t, inRepository)
	run.send(t, mcpHello+"\n"+`{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"run_command","arguments":{"command":"sleep 600","timeout_seconds":600}}}`+"\n")
	harness.Eventually(t, func() error {
		if log := s.CLI(t, "audit"); !strings.Contains(log.Stdout, "sleep 600") {
			return fmt.Errorf("the command has not started: %v", log)
		}
		return nil
	})
	run.signal(t, syscall.SIGTERM)
	run.wantExit(t, 0)
	if said := run.stderr.String(); said != "" {
		t.Errorf("it said %q", said)
	}
	wantNoRunLeft(t, s)
}

func wantNoneListed(t *testing.T, s *harness.Server, path string) {
	t.Helper()
	if got := s.Call(t, "GET", path, nil).Want(t, 200); string(bytes.TrimSpace(got.Body)) != "[]" {
		t.Errorf("%s: %v", path, got)
	}
}
