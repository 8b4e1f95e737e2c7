package test

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/hutchbox/hutch/test/harness"
)

// noServer is a fresh data directory on which nothing has run.
func noServer(t *testing.T, user bool) *harness.Server {
	return harness.NewServer(t, harness.Options{WithoutBase: true, User: user})
}

func wantNoRunLeft(t *testing.T, s *harness.Server) {
	t.Helper()
	if left, _ := os.ReadDir(s.Data + "/runs"); len(left) > 0 {
		t.Errorf("these runs' folders are left: %v", left)
	}
	wantNoProcessOn(t, s.Data)
}

// wantNoProcessOn waits until no process runs a program kept in, or holds a
// file of, the data directory.
func wantNoProcessOn(t *testing.T, data string) {
	t.Helper()
	harness.Eventually(t, func() error {
		if left := processesOn(t, data); left != "" {
			return fmt.Errorf("still open: %s", left)
		}
		return nil
	})
}

func processesOn(t *testing.T, data string) string {
	return harness.Cmd{Args: []string{"sh", "-c", `find /proc/[0-9]*/exe /proc/[0-9]*/fd -lname "$0/*"`, data}}.Run(t).Stdout
}

func TestRunNeedsNoServerDownloadOrRoot(t *testing.T) {
	for name, user := range map[string]bool{"root": false, "ordinary user": true} {
		t.Run(name, func(t *testing.T) {
			s := noServer(t, user)
			inProject := s.Command("run", "--", "python3", "-c", "print(6*7)")
			inProject.Dir = harness.Dir(t)
			got := inProject.Run(t)
			if got.Code != 0 || got.Stdout != "42\n" {
				t.Fatal(got)
			}
			wantNoRunLeft(t, s)

			// It says nothing of its own, except about the limits that doctor warns of.
			var findings []struct{ Check, Status, Detail string }
			cliMust(t, json.Unmarshal([]byte(s.CLI(t, "doctor", "--json").OK(t)), &findings))
			limited, said := s.CLI(t, "run", "--no-workspace", "--memory", "256m", "true"), ""
			for _, f := range findings {
				if f.Check == "limits" && f.Status == "warning" {
					wantMentions(t, limited.Stderr, f.Detail)
					said = "hutch: some resource limits cannot be enforced here; `hutch doctor` says which, and the fix\n"
				}
			}
			if got.Stderr != said {
				t.Errorf("doctor found %+v, and run said: %s", findings, got.Stderr)
			}
			if last := findings[len(findings)-1]; last.Check != "sandbox" || last.Status != "ok" {
				t.Errorf("doctor booted no sandbox: %+v", findings)
			}
			wantNoRunLeft(t, s)
		})
	}
}

func TestRunGivesTheCommandOnlyWhatItIsGiven(t *testing.T) {
	s := noServer(t, false)
	marker := harness.Dir(t) + "/marker"
	cliMust(t, os.WriteFile(marker, nil, 0o644))
	script := `cat; echo "$GIVEN,$KEPT_OUT"; nproc; grep MemTotal /proc/meminfo | tr -dc 0-9; ls "$0" 2>/dev/null; sleep 300 & exit 9`
	command := s.Command("run", "--cpus", "2", "--memory", "256m", "-e", "GIVEN", "sh", "-c", script, marker)
	got := withVariables(withStdin(command, "input\n"), "GIVEN=yes", "KEPT_OUT=no").Run(t)
	if got.Code != 9 || got.Stdout != "input\nyes,\n2\n262144" {
		t.Error(got)
	}
	wantOneLine(t, s.CLI(t, "run", "-q", "--timeout", "0.5", "sleep", "300"), 124, "--timeout")
	wantOneLine(t, s.CLI(t, "run", "-q", "no-such-program"), 127, "no-such-program")
	wantOneLine(t, s.CLI(t, "run", "--template", "nope", "true"), 125, "nope")
	wantOneLine(t, s.CLI(t, "run", "--isolation", "none", "true"), 125, "gvisor")
	wantOneLine(t, s.CLI(t, "run", "--memory", "512", "true"), 125, "512m")
	wantOneLine(t, s.CLI(t, "run", "--secret", "UNSET_KEY@api.test", "true"), 125, "UNSET_KEY", "export it")
	wantNoRunLeft(t, s)
}

func TestRunLeavesNothingEvenIfKilled(t *testing.T) {
	s := noServer(t, false)
	for signal, status := range map[syscall.Signal]int{syscall.SIGTERM: 128 + 15, syscall.SIGKILL: -1} {
		run := startOnPipes(t, s.Command("run", "sh", "-c", "echo ready; exec sleep 300"))
		run.stdout.await(t, "ready")
		// A container cannot outlive its keeper, which holds its log open.
		if strings.Count(processesOn(t, s.Data), map[string]string{harness.GVisor: "/exe", harness.Container: "/fd/2\n"}[s.Tier]) == 0 {
			t.Fatal("the test cannot see the sandbox's processes")
		}
		run.signal(t, signal)
		run.wantExit(t, status)
		wantNoProcessOn(t, s.Data)
	}
	s.CLI(t, "run", "true").OK(t)
	wantNoRunLeft(t, s)
}

func TestRunOnATerminalIsReachedFromAnother(t *testing.T) {
	s := noServer(t, false)
	run := startOnTerminal(t, s.Command("run", "sh", "-c", "echo mine > ~/note; stty size; read line"))
	run.stdout.await(t, "24 80")
	id := s.CLI(t, "ls", "-q").OK(t)
	wantPrinted(t, withStdin(s.Command("shell", id), "cat ~/note").Run(t), "mine")
	wantMentions(t, s.CLI(t, "inspect", id).OK(t), harness.Tier(), "host")
	wantMentions(t, s.CLI(t, "audit").OK(t), "sandbox="+id, "stty size")
	run.send(t, "\x03")
	run.wantExit(t, 128+2)
	run.awaitRaw(t, false)
}

// cliWeb is a mock on loopback that answers for one.test and two.test.
type cliWeb struct {
	seen  cliTranscript
	port  int
	flags []string
}

func newCLIWeb(t *testing.T) *cliWeb {
	web := &cliWeb{}
	mock := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(&web.seen, r.Host, r.Header.Get("Authorization"))
		fmt.Fprint(w, "served ")
	}))
	t.Cleanup(mock.Close)
	web.port = mock.Listener.Addr().(*net.TCPAddr).Port
	web.flags = []string{"--egress-host", "one.test=127.0.0.1,two.test=127.0.0.1", "--egress-allow-private", web.at("127.0.0.1/32")}
	return web
}

func (w *cliWeb) at(host string) string { return fmt.Sprintf("%s:%d", host, w.port) }

// run has the sandbox call both hosts.
func (w *cliWeb) run(s *harness.Server, flags ...string) harness.Cmd {
	script := `for host; do curl -s -H "Authorization: Bearer $TOKEN" "http://$host/"; done; echo "holds $TOKEN"`
	args := append(append([]string{"run"}, w.flags...), flags...)
	return s.Command(append(args, "--", "sh", "-c", script, "sh", w.at("one.test"), w.at("two.test"))...)
}

func TestRunStartsClosedAndSaysHowToOpen(t *testing.T) {
	s, web := noServer(t, false), newCLIWeb(t)
	got := web.run(s).Run(t)
	wantMentions(t, got.Stderr, "denied one.test", "--allow one.test", "--allow two.test")
	if seen := web.seen.String(); seen != "" {
		t.Fatalf("a closed sandbox reached %s", seen)
	}

	got = web.run(s, "--allow", web.at("ONE.test.")).Run(t)
	if seen := web.seen.String(); !strings.Contains(seen, "one.test") || strings.Contains(seen, "two.test") || strings.Contains(got.Stderr, "one.test") {
		t.Errorf("the mock saw %q; %v", seen, got)
	}
}

func TestRunLearnsFlagsThatAllowIt(t *testing.T) {
	s, web := noServer(t, false), newCLIWeb(t)
	_, learned, _ := strings.Cut(web.run(s, "--egress", "learn").Run(t).Stderr, "allows this run: ")
	got := web.run(s, strings.Fields(learned)...).Run(t)
	if strings.Count(got.Stdout, "served") != 2 || strings.Contains(got.Stderr, "denied") {
		t.Errorf("with %q: %v", learned, got)
	}
}

func TestRunKeepsASecretOutOfTheSandbox(t *testing.T) {
	s, web := noServer(t, false), newCLIWeb(t)
	const value = "marker-value-0123456789"
	got := withVariables(web.run(s, "--secret", "TOKEN@http://"+web.at("one.test"), "--allow", web.at("two.test")), "TOKEN="+value).Run(t)
	seen := web.seen.String()
	wantMentions(t, seen, web.at("one.test")+" Bearer "+value, web.at("two.test"))
	if strings.Count(seen, value) != 1 || strings.Contains(got.String(), value) || strings.HasSuffix(got.Stdout, "holds \n") {
		t.Errorf("the mock saw %q; %v", seen, got)
	}
}

func TestRunWaitsForApprovalFromAnotherTerminal(t *testing.T) {
	s, web := noServer(t, false), newCLIWeb(t)
	run := startOnPipes(t, web.run(s, "--egress", "ask"))
	for _, step := range [][2]string{{"approve", "one.test"}, {"deny", "two.test"}} {
		harness.Eventually(t, func() error {
			if waiting := s.CLI(t, "approve"); !strings.Contains(waiting.Stdout, web.at(step[1])) {
				return fmt.Errorf("%s does not wait: %v", step[1], waiting)
			}
			return nil
		})
		if strings.Contains(web.seen.String(), step[1]) {
			t.Fatalf("%s was reached before anybody decided", step[1])
		}
		s.CLI(t, step[0], step[1]).OK(t)
	}
	run.wantExit(t, 0)
	if seen := web.seen.String(); !strings.Contains(seen, "one.test") || strings.Contains(seen, "two.test") {
		t.Errorf("the mock saw %q", seen)
	}
}

func TestDoctorNamesWhatIsMissingAndItsFix(t *testing.T) {
	harness.NeedsGVisor(t, "hutch-gvisor")
	got := withVariables(noServer(t, false).Command("doctor"), "HUTCH_RUNTIME_PROGRAMS="+harness.Dir(t), "HUTCH_DISK_RESERVE=900t").Run(t)
	wantMentions(t, got.Stdout, "hutch-gvisor", "kept in reserve", "fix: ", "not checked")
	if got.Code != 1 {
		t.Error(got)
	}
}
