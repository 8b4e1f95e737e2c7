package test

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/hutchbox/hutch/test/harness"
)

func TestEnvWorksRightAfterServeStarts(t *testing.T) {
	s := harness.NewServer(t, harness.Options{})
	// As Notepad saves it.
	file := harness.Dir(t) + "/config.toml"
	cliMust(t, os.WriteFile(file, []byte("\ufefflisten = \"127.0.0.1:0\"\r\npool = 0\r\n"), 0o644))
	server := startOnPipes(t, s.Command("serve", "--config", file))
	command := s.Command()
	command.Args = []string{"sh", "-c", `eval "$("$0" env)" && curl -fsS -H "X-API-Key: $E2B_API_KEY" "$E2B_API_URL/v2/sandboxes"`, s.Program}
	wantPrinted(t, command.Run(t), "[]")

	wantOneLine(t, s.CLI(t, "serve", "--listen", "127.0.0.1:0"), 1, "another hutch server", "--data")
	server.signal(t, syscall.SIGINT)
	server.wantExit(t, 0)
}

func TestServeRefusesBadSettingsInOneLine(t *testing.T) {
	s := noServer(t, false)
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	cliMust(t, err)
	defer taken.Close()
	wantOneLine(t, s.CLI(t, "serve", "--listen", taken.Addr().String()), 1, "in use", "--listen")

	file := harness.Dir(t) + "/config.toml"
	cliMust(t, os.WriteFile(file, []byte("pol = 2\n"), 0o644))
	wantOneLine(t, s.CLI(t, "serve", "--config", file), 1, file, `did you mean "pool"`)
	wantOneLine(t, withVariables(s.Command("serve"), "HUTCH_MAX_MEMORY=lots").Run(t), 1, "HUTCH_MAX_MEMORY", "2g")
	wantOneLine(t, s.CLI(t, "serve", "--pool", "-1", "--overcommit", "0"), 1, "--pool", "; --overcommit")
	wantOneLine(t, s.CLI(t, "serve", "--lisen", "x"), 2, "did you mean --listen")
	wantOneLine(t, s.CLI(t, "ls"), 1, "hutch serve")
}

func TestTheAdminKeyIsNotSentToWhoeverTookADeadServersPort(t *testing.T) {
	s := harness.Start(t, harness.Options{Flags: []string{"--pool", "0"}})
	s.Kill(t)
	listener, err := net.Listen("tcp", s.Listen)
	cliMust(t, err)
	defer listener.Close()
	var calls atomic.Int32
	go http.Serve(listener, http.HandlerFunc(func(http.ResponseWriter, *http.Request) { calls.Add(1) })) //nolint:errcheck // it ends with the listener
	wantOneLine(t, s.CLI(t, "ls"), 1, "no server is running")
	wantOneLine(t, withVariables(s.Command("ls"), "HUTCH_URL="+s.URL).Run(t), 1, "HUTCH_API_KEY")
	if calls.Load() > 0 {
		t.Error("the mock was called")
	}
}

func TestListAndKillSelectByMetadata(t *testing.T) {
	s := harness.Shared(t)
	const odd = "a b&c=%,\x1b[2J\n\u202e"
	label := "case=" + t.Name()
	first := s.CLI(t, "create", "-m", label, "-m", "odd="+odd, "--memory", "256m", "--cpus", "1").OK(t)
	second := s.CLI(t, "create", "-m", label).OK(t)

	wantPrinted(t, s.CLI(t, "ls", "-q", "-m", label), second+"\n"+first)
	table := s.CLI(t, "ls", "-m", "odd="+odd).OK(t)
	wantMentions(t, table, first, "256MiB", `odd="a b&c=%,\x1b[2J\n\u202e"`)
	if strings.Count(table, "\n") != 1 {
		t.Errorf("want a heading and one row:\n%s", table)
	}
	var listed []struct{ Metadata map[string]string }
	text := s.CLI(t, "ls", "--json", "-m", "odd="+odd).OK(t)
	cliMust(t, json.Unmarshal([]byte(text), &listed))
	if len(listed) != 1 || listed[0].Metadata["odd"] != odd || strings.Contains(text, "\u202e") {
		t.Errorf("got %s", text)
	}
	wantMentions(t, s.CLI(t, "__complete", "exec", first[:8]).OK(t), first)

	wantPrinted(t, s.CLI(t, "kill", "-m", label, "-m", "odd="+odd), first)
	wantPrinted(t, s.CLI(t, "ls", "-q", "-m", label), second)
	got := s.CLI(t, "kill", "inosuchsandbox", second)
	wantOneLine(t, got, 1, "inosuchsandbox")
	wantMentions(t, got.Stdout, second)
	wantPrinted(t, s.CLI(t, "ls", "--json", "-m", label), "[]")
	wantMentions(t, s.CLI(t, "ls", "--all", "-m", label).OK(t), "ended (killed)")
	wantOneLine(t, s.CLI(t, "kill"), 2, "--all")
}

func TestLogsAndAuditShowGuestTextOnOneLine(t *testing.T) {
	s := harness.Shared(t)
	b := s.Create(t, nil)
	following := startOnPipes(t, s.Command("audit", "--follow", "--kind", "command", b.ID))
	s.CLI(t, "exec", b.ID, "true", "one\ntwo\x1b[2J").OK(t)
	following.stdout.await(t, "two")
	toTheEnd := startOnPipes(t, s.Command("logs", "--follow", b.ID))
	toTheEnd.stdout.await(t, "two")
	b.Kill(t)
	toTheEnd.wantExit(t, 0)
	logs := s.CLI(t, "logs", b.ID).OK(t)
	wantMentions(t, logs, "create", "two")
	for line := range strings.Lines(logs + "\n" + following.stdout.String()) {
		if !strings.HasPrefix(line, "20") || strings.Contains(line, "\x1b") {
			t.Errorf("a line is not one escaped event: %q", line)
		}
	}
	for line := range strings.Lines(s.CLI(t, "logs", "--json", b.ID).OK(t)) {
		var event struct{ Sandbox string }
		if err := json.Unmarshal([]byte(line), &event); err != nil || event.Sandbox != b.ID {
			t.Errorf("%q: %v", line, err)
		}
	}
}

func TestSavedStateFromTheCommandLine(t *testing.T) {
	harness.NeedsGVisor(t, "memory snapshots")
	s := harness.Start(t, harness.Options{Flags: []string{"--pool", "0"}})
	sh := func(id, script string) harness.Result { return s.CLI(t, "exec", id, "sh", "-c", script) }
	wantPrinted(t, s.CLI(t, "volume", "create", "cache"), "cache")
	id := s.CLI(t, "create", "--volume", "cache:/cache").OK(t)
	sh(id, "echo 1 > n; echo kept > /cache/f").OK(t)
	s.CLI(t, "exec", "-d", id, "sleep", "300").OK(t)

	snapshot := s.CLI(t, "snapshot", "create", id, "one").OK(t)
	wantMentions(t, s.CLI(t, "snapshot", "ls", id).OK(t), snapshot, "memory")
	sh(id, "echo 2 > n").OK(t)
	children := strings.Fields(s.CLI(t, "fork", "-n", "2", id).OK(t))
	wantPrinted(t, s.CLI(t, "rollback", id, "one"), id)
	wantPrinted(t, sh(id, "cat n; pgrep -c sleep"), "1\n1")
	wantPrinted(t, sh(children[1], "cat n /cache/f"), "2\nkept")

	wantPrinted(t, s.CLI(t, "pause", "--files-only", id), id)
	wantOneLine(t, s.CLI(t, "timeout", id, "1h"), 1, "hutch resume")
	wantOneLine(t, sh(id, "true"), 125, "hutch resume")
	wantPrinted(t, s.CLI(t, "resume", id), id)
	wantPrinted(t, sh(id, "cat n; pgrep -c sleep; true"), "1\n0")
	wantPrinted(t, s.CLI(t, "timeout", id, "3d"), "")
	wantMentions(t, s.CLI(t, "ls").OK(t), "in 3 days")

	wantPrinted(t, s.CLI(t, "drain"), "paused 3")
	wantPrinted(t, sh(children[0], "pgrep -c sleep"), "1")
	var runtimes []struct{ Build string }
	cliMust(t, json.Unmarshal([]byte(s.CLI(t, "runtime", "ls", "--json").OK(t)), &runtimes))
	wantOneLine(t, s.CLI(t, "runtime", "retire", runtimes[0].Build), 1, runtimes[0].Build)

	s.CLI(t, "kill", "--all").OK(t)
	wantOneLine(t, s.CLI(t, "snapshot", "rm", "base"), 1, "no snapshot")
	wantPrinted(t, s.CLI(t, "snapshot", "rm", snapshot), snapshot)
	wantPrinted(t, s.CLI(t, "volume", "rm", "cache"), "cache")
	wantPrinted(t, s.CLI(t, "volume", "ls", "--json"), "[]")
	wantMentions(t, s.CLI(t, "disk", "--collect").OK(t), "images", "reserve")
	wantMentions(t, s.CLI(t, "usage", "--since", "1h").OK(t), id, children[0])
	wantMentions(t, s.CLI(t, "template", "ls").OK(t), "base", "ready")
	wantPrinted(t, s.CLI(t, "template", "pull", "base"), "base")
	s.Stop(t)
	wantPrinted(t, s.CLI(t, "template", "pull", "base"), "base")
	wantOneLine(t, s.CLI(t, "template", "pull", "nope"), 1, "nope")
}

func TestProjectsKeysAndQuotasFromTheCommandLine(t *testing.T) {
	s := harness.Shared(t)
	mine := s.Create(t, nil).ID
	wantPrinted(t, s.CLI(t, "project", "create", "cli-guests"), "cli-guests")
	var key struct{ Key, KeyID string }
	cliMust(t, json.Unmarshal([]byte(s.CLI(t, "key", "create", "--project", "cli-guests", "--json").OK(t)), &key))
	remote := func(args ...string) harness.Result {
		return withVariables(noServer(t, true).Command(args...), "HUTCH_URL="+s.URL+"/", "HUTCH_API_KEY="+key.Key+"\r").Run(t)
	}
	s.CLI(t, "project", "quota", "cli-guests", "--sandboxes", "1").OK(t)
	s.CLI(t, "project", "quota", "cli-guests", "--memory", "8g").OK(t)

	theirs := remote("create").OK(t)
	wantOneLine(t, remote("create"), 1, "quota")
	wantMentions(t, strings.Join(strings.Fields(remote("project", "quota").OK(t)), " "), "sandboxes 1 1", "memory 8GiB")
	wantPrinted(t, remote("ls", "-q"), theirs)
	wantOneLine(t, remote("kill", mine), 1, "no sandbox")
	wantMentions(t, remote("env", "--format", "dotenv").OK(t), "E2B_API_KEY="+key.Key+"\n", "E2B_API_URL="+s.URL+"\n")
	wantPrinted(t, remote("kill", "--all"), theirs)

	if listed := s.CLI(t, "key", "ls", "--project", "*").OK(t); !strings.Contains(listed, key.KeyID) || strings.Contains(listed, key.Key) {
		t.Errorf("got:\n%s", listed)
	}
	wantPrinted(t, s.CLI(t, "key", "revoke", key.KeyID), key.KeyID)
	wantOneLine(t, remote("ls"), 1, "HUTCH_API_KEY")
	wantPrinted(t, s.CLI(t, "project", "rm", "cli-guests"), "cli-guests")
}

func TestAStoredSecretActsForCreateAndRun(t *testing.T) {
	web := newCLIWeb(t)
	s := harness.Start(t, harness.Options{Flags: append([]string{"--pool", "0"}, web.flags...)})
	const value = "stored-marker-0123456789"
	wantOneLine(t, s.CLI(t, "secret", "set", "TOKEN", value), 2, "never an argument")
	wantPrinted(t, withStdin(s.Command("secret", "set", "TOKEN"), "\ufeffolder-value\r\n").Run(t), "token")
	asked := startOnTerminal(t, s.Command("secret", "set", "TOKEN"))
	asked.stdout.await(t, "Value")
	asked.awaitHidden(t)
	asked.send(t, value+"\r")
	asked.wantExit(t, 0)

	secret := "TOKEN@http://" + web.at("one.test")
	id := s.CLI(t, "create", "--secret", secret).OK(t)
	shown := asked.stdout.String() + s.CLI(t, "secret", "ls").OK(t) + s.CLI(t, "inspect", id).OK(t) +
		s.CLI(t, "exec", id, "sh", "-c", fmt.Sprintf(`curl -s -H "Authorization: Bearer $TOKEN" %s; env`, web.at("one.test"))).OK(t) +
		web.run(s, "--secret", secret).Run(t).String() + s.CLI(t, "audit").OK(t)
	if seen := web.seen.String(); strings.Count(seen, "Bearer "+value) != 2 || strings.Contains(shown, value) {
		t.Errorf("the mock saw %q, and the user saw:\n%s", seen, shown)
	}
	wantPrinted(t, s.CLI(t, "secret", "rm", "token"), "token")
}
