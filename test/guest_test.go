package test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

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

func TestProcessesInTheSandboxCannotUseTheDaemon(t *testing.T) {
	box := harness.Shared(t).Create(t, nil)
	got := box.Run(t, `for host in 127.0.0.1 198.19.255.254; do curl -s -o /dev/null -w '%{http_code} ' http://$host:49983/envs; done; true`).OK(t)
	if strings.TrimSpace(got) != "000 000" {
		t.Errorf("the daemon answered %s", got)
	}
	box.Call(t, http.MethodGet, "/envs", nil).Want(t, http.StatusOK, box.ID)
}

func TestAForkLoopCostsOnlyItsOwnCommand(t *testing.T) {
	box := harness.Shared(t).Create(t, nil)
	// The real limit would take long to fill, so it is lowered for the groups in use.
	box.RunAs(t, "root", `cd /sys/fs/cgroup/$(cut -d: -f3 /proc/self/cgroup); [ $(<pids.max) -lt $(<../pids.max) ]`).OK(t)
	loop := startCommandStream(t, box, `sudo sh -c 'echo 60 > /sys/fs/cgroup/$(cut -d: -f3 /proc/self/cgroup)/pids.max'
		exec perl -e '$| = 1; for (1..3000) { $full++ or print "full\n" unless defined fork; select undef, undef, undef, 0.05 }'`)
	if event, err := loop.next(); !strings.HasPrefix(string(event.Data.Stdout), "full") {
		t.Fatalf("the loop never reached its limit: %+v, %v", event, err)
	}
	if got := box.Run(t, "echo ok | cat | cat").OK(t); strings.TrimSpace(got) != "ok" {
		t.Errorf("a neighbour printed %q", got)
	}
	box.Call(t, http.MethodPost, "/process.Process/SendSignal", harness.Object{"process": harness.Object{"pid": loop.pid}, "signal": "SIGNAL_SIGKILL"}).Want(t, http.StatusOK)
	if got := box.Run(t, "pgrep -c perl").Stdout; got != "0\n" {
		t.Errorf("%s processes outlived the kill", got)
	}
}

func TestTheGatewayStaysTrustedUnderSudoAndAfterTheRootsAreRebuilt(t *testing.T) {
	box := harness.Shared(t).Create(t, nil)
	box.Run(t, `set -ex
		trusted() { sudo openssl verify -no-CApath -no-CAstore -CAfile /etc/ssl/certs/ca-certificates.crt "$NODE_EXTRA_CA_CERTS"; }
		trusted
		[ "$(sudo printenv REQUESTS_CA_BUNDLE)" = /etc/ssl/certs/ca-certificates.crt ]
		[ "$(sudo printenv NODE_EXTRA_CA_CERTS)" = "$NODE_EXTRA_CA_CERTS" ]
		# Leaving out the public roots keeps this quick.
		sudo truncate -s 0 /etc/ca-certificates.conf /etc/ssl/certs/ca-certificates.crt
		sudo update-ca-certificates --etccertsdir "$(mktemp -d)" --certbundle /etc/ssl/certs/ca-certificates.crt
		trusted`).OK(t)
}

func TestAnImageWithoutBashOrTheUsualAccountStillRunsCommands(t *testing.T) {
	box := harness.Shared(t).Create(t, nil)
	box.RunAs(t, "root", "sed -i '/^user:/d' /etc/passwd /etc/group /etc/shadow; rm -r /home/user /usr/bin/bash").OK(t)
	if got := box.Run(t, `echo $0 $(id -un) $(stat -c %U .) $PWD`).OK(t); strings.TrimSpace(got) != "/bin/sh user user /home/user" {
		t.Errorf("got %q", got)
	}
}
