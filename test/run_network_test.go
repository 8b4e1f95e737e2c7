//nolint:errcheck // tests assert on what arrives
package test

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/hutchbox/hutch/test/harness"
)

// serveOn answers on a fresh port of a loopback address, and returns that port.
func serveOn(t *testing.T, ip string, serve func(net.Listener)) string {
	port := strconv.Itoa(harness.Port())
	listener, err := net.Listen("tcp", net.JoinHostPort(ip, port))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { listener.Close() })
	go serve(listener)
	return port
}

func countingServer(t *testing.T, calls *atomic.Int32) string {
	return serveOn(t, "127.0.0.1", func(l net.Listener) {
		http.Serve(l, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			calls.Add(1)
			fmt.Fprintf(w, "%s answered%s\n", r.URL.Path, r.Header.Get("Authorization")[:min(len(r.Header.Get("Authorization")), 11)])
		}))
	})
}

func TestOneHostPortOpensAndNoOther(t *testing.T) {
	t.Parallel()
	var modelCalls, otherCalls atomic.Int32
	model, keyed, other := countingServer(t, &modelCalls), countingServer(t, &modelCalls), countingServer(t, &otherCalls)
	database := serveOn(t, "127.0.0.1", func(l net.Listener) {
		if conn, err := l.Accept(); err == nil {
			defer conn.Close()
			fmt.Fprintln(conn, "greeting")
			line, _ := bufio.NewReader(conn).ReadString('\n')
			fmt.Fprint(conn, "row for ", line)
		}
	})
	d := newDesk(t, true, "")
	d.server.Env = []string{"KEY=real-key"}
	run := d.agent(`curl -sS localhost:`+model+`/name 127.0.0.1:`+model+`/address 127.0.0.1:`+keyed+`/keyed
		exec 3<>/dev/tcp/localhost/`+database+`; read -r line <&3; echo $line >&3; cat <&3
		for host in localhost $(awk '{print $2}' /etc/resolv.conf); do curl -s $host:`+other+` || echo closed; done
		curl -s -H 'Host: localhost:`+other+`' localhost:`+model+`/elsewhere | grep -c -e blocked -e '/elsewhere answered'
		curl -s unlisted.test > /dev/null`,
		"--allow", "localhost:"+model+",127.0.0.1:"+database, "--secret", "KEY@http://127.0.0.1:"+keyed+" as bearer")
	if want := "/name answered\n/address answered\n/keyed answeredBearer real\nrow for greeting\nclosed\nclosed\n1\n"; run.Stdout != want || otherCalls.Load() > 0 {
		t.Errorf("%d calls to the other port; %v", otherCalls.Load(), run)
	}
	wantText(t, run.Stderr, "denied unlisted.test", "run again with: --allow unlisted.test")

	for flags, want := range map[string]string{
		"--allow localhost": "localhost:5432", "--allow @package": "@packages", "-p 70000": "8080:3000", "-p 49983": "hutch itself",
		"-p " + other: "-p 0:" + other, "-p 0:" + model + " --allow localhost:" + model: "leads to this machine",
	} {
		wantText(t, d.hutch(strings.Fields("run "+flags+" -- true")...).Stderr, want)
	}
}

func TestAPublishedPortReachesAServerOnTheGuestsLoopback(t *testing.T) {
	t.Parallel()
	d := newDesk(t, true, `head -c 3M /dev/urandom > page`)
	port, unserved := strconv.Itoa(harness.Port()), strconv.Itoa(harness.Port())
	run := d.start("-p", port+":3000", "-p", unserved)
	run.do(`/usr/bin/python3 -m http.server --bind 127.0.0.1 3000 > /dev/null 2>&1 &`)
	harness.Eventually(t, func() error {
		reply, err := http.Get("http://127.0.0.1:" + port + "/page")
		if err != nil {
			return err
		}
		defer reply.Body.Close()
		_, err = io.Copy(io.Discard, reply.Body)
		return err
	})
	d.want(`curl -sS localhost:`+port+`/page | cmp - page; curl -s localhost:`+unserved+` || echo nobody
		ss -Hltn 'sport = `+port+`' | awk '{print $4}'`, "nobody\n127.0.0.1:"+port)
	run.end()
	d.want(`ss -Hltn 'sport = `+port+`'`, "")
}

func TestApprovalsComeFromASecondTerminalAndLeaveTheFirstAlone(t *testing.T) {
	t.Parallel()
	var calls atomic.Int32
	port := countingServer(t, &calls)
	d := newDesk(t, false, `cat > agent <<'END'
		printf '\033[?1049h\033[2J\033[3;5HTOP\033[20;5HBOTTOM'; read -rs
		for host in yes no yes; do curl -s $host.test:$1/page | head -c 60 >> /tmp/got; done
		printf '\033[?1049l'; cat /tmp/got; echo
END`)
	tmux := "tmux -f /dev/null -S " + filepath.Join(harness.Dir(t), "tmux") + " "
	t.Cleanup(func() { d.sh(tmux + "kill-server") })
	screen := func(name string, parts ...string) (text string) {
		t.Helper()
		harness.Eventually(t, func() error {
			text = d.sh(tmux + "capture-pane -pJ -S - -t " + name)
			for _, part := range parts {
				if !strings.Contains(text, part) {
					return fmt.Errorf("no %q on the screen:\n%s", part, text)
				}
			}
			return nil
		})
		return text
	}
	d.sh(tmux + `new -d -s person "$0 approve --watch; sleep 60"`)
	d.sh(tmux + `new -d -s agent "$0 run --egress ask --egress-host yes.test=127.0.0.1,no.test=127.0.0.1 --egress-allow-private 127.0.0.1:` + port + ` -- bash agent ` + port + `; sleep 60"`)
	drawn := screen("agent", "TOP", "BOTTOM")
	d.sh(tmux + "send-keys -t agent Enter")
	screen("person", "wants GET yes.test:"+port+"/page", "[a]lways")
	d.sh(tmux + "send-keys -t person a Enter")
	screen("person", "wants GET no.test:"+port+"/page\n  allow it?")
	if now := screen("agent"); now != drawn {
		t.Errorf("the agent's screen went from\n%s\nto\n%s", drawn, now)
	}
	d.sh(tmux + "send-keys -t person n Enter")
	screen("agent", "hutch approve --watch", "/page answered\nhutch: no.test:"+port+" is blocked", "run again with: --allow no.test:"+port)
	if calls.Load() != 2 {
		t.Errorf("the server got %d requests, not 2", calls.Load())
	}
}
