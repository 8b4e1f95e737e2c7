package test

import (
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"testing"

	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/test/harness"
)

func TestTheDaemonSurvivesSignalsFromGuestRoot(t *testing.T) {
	box := harness.Shared(t).Create(t, nil)
	// One of these reads as the memory guard's and ends the sender, so it goes last.
	box.RunAs(t, "root", "for s in {1..29} {31..64}; do kill -$s 1; done; kill -9 -1; kill -STOP -1; kill -30 1")
	harness.Eventually(t, func() error {
		if result := box.Run(t, "grep SigIgn /proc/self/status"); strings.Trim(result.Stdout, "SigIn:\t0\n") != "" || result.Code != 0 {
			return fmt.Errorf("a command must start with no signal ignored: %+v", result)
		}
		return nil
	})
}

func TestARepeatedMemorySignalSparesTheVictimsSmallNeighbours(t *testing.T) {
	box := harness.Shared(t).Create(t, nil)
	result := box.RunAs(t, "root", fmt.Sprintf(`perl -e '$x = "x" x (64 << 20); kill %d, 1; sleep 60'; sleep 0.2; kill -%[1]d 1; sleep 0.3; echo spared`, guestapi.MemorySignal))
	if result.Stdout != "spared\n" || strings.Count(result.Stderr, "out of memory") != 1 || !strings.Contains(result.Stderr, `killed "perl"`) {
		t.Errorf("got %+v", result)
	}
}

func TestProcessesInTheSandboxCannotUseTheDaemon(t *testing.T) {
	box := harness.Shared(t).Create(t, nil)
	got := box.Run(t, `for host in 127.0.0.1 198.19.255.254; do curl -s -o /dev/null -w '%{http_code} ' http://$host:49983/envs; done; true`).OK(t)
	if strings.TrimSpace(got) != "000 000" {
		t.Errorf("the daemon answered %s", got)
	}
	box.Call(t, http.MethodGet, "/envs", nil).Want(t, http.StatusOK, box.ID)
}

func TestAForkLoopCostsOnlyItsOwnCommand(t *testing.T) {
	box := harness.Start(t, harness.Options{Flags: []string{"--max-processes", "64"}}).Create(t, nil)
	signal := func(s *commandStream, name string) {
		box.Call(t, http.MethodPost, "/process.Process/SendSignal", harness.Object{"process": harness.Object{"pid": s.pid}, "signal": name}).Want(t, http.StatusOK)
	}
	prints := func(s *commandStream, text string) {
		t.Helper()
		if event, err := s.next(); !strings.HasPrefix(string(event.Data.Stdout), text) {
			t.Fatalf("wanted %q, got %+v, %v", text, event, err)
		}
	}
	loop := func() *commandStream {
		s := startCommandStream(t, box, `exec perl -e '$| = 1; for (1..600) { $pid = fork; if (!defined $pid) { print "full\n"; sleep 1 } elsif (!$pid) { sleep 600; exit } }'`)
		prints(s, "full")
		return s
	}
	neighbour := startCommandStream(t, box, `exec perl -e '$| = 1; $SIG{INT} = sub { system "echo forked | cat" }; print "up\n"; sleep 600'`)
	prints(neighbour, "up")

	first := loop()
	if !harness.OnContainers() { // which count tasks for each user, not for each command
		signal(neighbour, "SIGNAL_SIGINT")
		prints(neighbour, "forked")
	}
	// With the sandbox full to the last process, commands still start.
	second := neighbour
	if !harness.OnContainers() {
		second = loop()
	}
	count, _ := strconv.Atoi(strings.TrimSpace(box.Run(t, "pgrep perl | wc -l").OK(t)))
	if count < 56 || count > 64+32 {
		t.Errorf("the loops have %d processes", count)
	}
	signal(first, "SIGNAL_SIGKILL")
	signal(second, "SIGNAL_SIGKILL")
	if got := box.Run(t, "pgrep -c perl").Stdout; got != "0\n" {
		t.Errorf("%s processes outlived the kill", got)
	}
}

func TestTheGatewayStaysTrustedUnderSudoAndAfterTheRootsAreRebuilt(t *testing.T) {
	box := harness.Shared(t).Create(t, nil)
	box.Run(t, `set -ex
		trusted() { sudo openssl verify -no-CApath -no-CAstore -CAfile $1/ca-certificates.crt "$NODE_EXTRA_CA_CERTS"; }
		trusted /etc/ssl/certs
		[ "$(sudo printenv REQUESTS_CA_BUNDLE)" = /etc/ssl/certs/ca-certificates.crt ]
		[ "$(sudo printenv NODE_EXTRA_CA_CERTS)" = "$NODE_EXTRA_CA_CERTS" ]
		# Leaving out the public roots keeps this quick.
		sudo truncate -s 0 /etc/ca-certificates.conf; mkdir /tmp/certs
		sudo update-ca-certificates --etccertsdir /tmp/certs
		trusted /tmp/certs`).OK(t)
}

func TestAnImageWithoutBashOrTheUsualAccountStillRunsCommands(t *testing.T) {
	box := harness.Shared(t).Create(t, nil)
	box.RunAs(t, "root", "sed -i '/^user:/d' /etc/passwd /etc/group /etc/shadow; rm -r /home/user /usr/bin/bash").OK(t)
	if got := box.Run(t, `echo $0 $(id -un) $(stat -c %U .) $PWD`).OK(t); strings.TrimSpace(got) != "/bin/sh user user /home/user" {
		t.Errorf("got %q", got)
	}
}
