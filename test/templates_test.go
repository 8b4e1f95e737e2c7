package test

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/hutchbox/hutch/test/harness"
)

// templateFact is a script, and what it prints in a template that is right.
type templateFact struct{ name, script, want string }

func checkTemplateFacts(t *testing.T, box *harness.Sandbox, facts []templateFact) {
	t.Helper()
	for _, fact := range facts {
		t.Run(fact.name, func(t *testing.T) {
			if got := box.Run(t, "set -e\n"+fact.script); got.OK(t) != fact.want || got.Stderr != "" {
				t.Errorf("want %q, got %v", fact.want, got)
			}
		})
	}
}

var factsOfEveryTemplate = []templateFact{
	{"default account", `echo "$(id -un) $(id -gn) $UID $HOME $PWD $(umask)"; [ -O ~ ]`, "user user 1000 /home/user /home/user 0022"},
	{"writable places", `touch ~/f /tmp/f /var/tmp/f /code/f && echo ok`, "ok"},
	{"tmp lies in the writable layer", `[ "$(stat -f -c %T /tmp)" = "$(stat -f -c %T /code)" ] && echo ok`, "ok"},
	{"login shell keeps PATH", `PATH=/given:/usr/bin:/bin bash -l -c 'echo $PATH'`, "/given:/usr/bin:/bin"},
	{"login shell starts no process", `bash -l -c ': & echo $(($! - $$))'`, "1"},
	{"login shell reads bashrc", `echo 'export FROM_BASHRC=yes' >>~/.bashrc; bash -l -c 'echo $FROM_BASHRC'`, "yes"},
	{"own name resolves", `getent hosts "$(uname -n)" >/dev/null && getent hosts localhost >/dev/null && echo ok`, "ok"},
}

// buildWheel makes a package with a command, which needs no network to install.
const buildWheel = `cd "$(mktemp -d)"; mkdir demo-1.dist-info
echo 'def main(): print("from pip")' >demo.py
printf 'Metadata-Version: 2.1\nName: demo\nVersion: 1\n' >demo-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >demo-1.dist-info/WHEEL
printf '[console_scripts]\ndemo = demo:main\n' >demo-1.dist-info/entry_points.txt
touch demo-1.dist-info/RECORD; zip -qr demo-1-py3-none-any.whl .
`

func TestBaseTemplateHasWhatProgramsWrittenForE2BExpect(t *testing.T) {
	checkTemplateFacts(t, harness.Shared(t).Create(t, nil), append([]templateFact{
		{"Debian 13", `. /etc/os-release; echo $ID $VERSION_ID`, "debian 13"},
		{"programs", `type python python3 pip node npm npx yarn git gh gcc g++ make curl wget jq socat ip ps pkill ssh unzip tar base64 useradd >/dev/null && echo ok`, "ok"},
		{"sudo", `sudo id -un`, "root"},
		{"Python", `python -c 'import requests, ssl, sqlite3, venv, ensurepip; print(6*7)'`, "42"},
		{"pip needs no flag", buildWheel + `pip install --quiet ./*.whl; cd; type -p demo; demo`, "/usr/local/bin/demo\nfrom pip"},
		{"npm installs globally", `cd "$(mktemp -d)"; echo '{"name":"hi","version":"1.0.0","bin":"hi.js"}' >package.json
			printf '#!/usr/bin/env node\nconsole.log("from npm")' >hi.js; npm install --global --offline --silent .; hi`, "from npm"},
		{"yarn", `cd "$(mktemp -d)"; yarn config get nodeLinker`, "node-modules"},
		{"compiler", `cd /tmp; echo 'int main() { __builtin_puts("from C"); }' | cc -x c -; ./a.out`, "from C"},
		{"git", `cd "$(mktemp -d)"; git init -q -b main; git -c user.name=a -c user.email=a@a.test commit -q --allow-empty -m first; git log --format=%s`, "first"},
		{"UTF-8 locale", `word=héllo; echo ${#word}`, "5"},
		{"small files can be mapped", `python -c 'import mmap; f = open("/etc/debian_version"); print(mmap.mmap(f.fileno(), 0, prot=mmap.PROT_READ)[:2])'`, "b'13'"},
		{"hard links", `[ /usr/bin/unzip -ef /usr/bin/zipinfo ] && echo ok`, "ok"},
		{"apt installs", `cd "$(mktemp -d)"; chmod 755 .; mkdir -p p/DEBIAN p/opt; echo 'from apt' >p/opt/note
			printf 'Package: note\nVersion: 1\nArchitecture: all\nMaintainer: a <a@a.test>\nDescription: a\n' >p/DEBIAN/control
			dpkg-deb --root-owner-group -b p >/dev/null; sudo apt-get install -y ./p.deb >log 2>&1 || cat log; cat /opt/note`, "from apt"},
		{"apt has a mirror and no login", `grep -q '^deb http.* trixie main' /etc/apt/sources.list; ls /etc/apt/auth.conf.d; ! grep -rsiE '@|proxy|netrc' /etc/apt/sources.list* /etc/apt/apt.conf.d`, ""},
	}, factsOfEveryTemplate...))
}

func TestHostTemplateShowsTheSystemAndHidesTheRest(t *testing.T) {
	for name, user := range map[string]bool{"root": false, "rootless": true} {
		t.Run(name, func(t *testing.T) {
			s := harness.Start(t, harness.Options{User: user, Flags: []string{"--allow-host-template", "--pool", "0"}})
			box := s.Create(t, harness.Object{"templateID": "host"})
			const sum = `cksum /usr/bin/env /etc/os-release`
			checkTemplateFacts(t, box, append([]templateFact{
				{"the host's programs", sum, harness.Cmd{Args: []string{"sh", "-c", sum}}.Run(t).OK(t)},
				{"alternatives", `awk 'BEGIN { print 6*7 }'`, "42"},
				{"no other home", `ls -A /home`, "user"},
				{"made-up accounts", `cut -d: -f1 /etc/passwd`, "root\nuser\nnobody"},
			}, factsOfEveryTemplate...))

			hidden := []string{s.Data, harness.Root(), "/etc/shadow", "/etc/ssh", "/etc/ssl/private", "/etc/machine-id", "/etc/apt", "/var/lib/dpkg"}
			if got := box.RunAs(t, "root", "ls -d "+strings.Join(hidden, " ")+"; ls -A /root"); got.Stdout != ".bashrc\n.profile\n" {
				t.Errorf("root in the sandbox sees: %s", got.Stdout)
			}

			private := "/usr/local/" + box.ID
			box.RunAs(t, "root", "echo mine >"+private).OK(t)
			if _, err := os.Stat(private); err == nil || box.ReadFile(t, private) != "mine\n" {
				t.Errorf("%s reached the host, or did not stay in the sandbox", private)
			}
		})
	}
}

func TestServerThatCannotBuildBaseStartsAndNamesTheFix(t *testing.T) {
	s := harness.Start(t, harness.Options{WithoutBase: true, Env: []string{"PATH=" + harness.Dir(t)}})
	const fix = "apt-get install mmdebstrap"
	s.Call(t, "POST", "/v2/sandboxes", harness.Object{"templateID": "base"}).Want(t, http.StatusServiceUnavailable, fix)
	s.Call(t, "POST", "/v2/sandboxes", harness.Object{"templateID": "host"}).Want(t, http.StatusForbidden, "--allow-host-template")
	if pull := s.CLI(t, "template", "pull", "base"); pull.Code == 0 || !strings.Contains(pull.Stderr, fix) || !strings.Contains(s.Log(), fix) {
		t.Errorf("the command or the log does not name the fix: %v", pull)
	}
}

// The real mmdebstrap runs here, against a mirror that has nothing.
func TestBuildFromABadMirrorNamesItAndLeavesNothing(t *testing.T) {
	mirror := harness.NewHost(t).Listen(t, 0)
	go http.Serve(mirror, http.NotFoundHandler()) //nolint:errcheck // it ends with the listener
	address := mirror.Addr().String()
	for name, user := range map[string]bool{"root": false, "rootless": true} {
		t.Run(name, func(t *testing.T) {
			s := harness.NewServer(t, harness.Options{User: user, WithoutBase: true, Env: []string{"HUTCH_DEBIAN_MIRROR=http://me:hunter2@" + address + "/debian"}})
			got := s.CLI(t, "template", "pull", "base")
			if got.Code == 0 || !strings.Contains(got.Stderr, address) || !strings.Contains(got.Stderr, "--debian-mirror") || strings.Contains(got.Stderr, "hunter2") {
				t.Errorf("got %v", got)
			}
			if left, _ := filepath.Glob(filepath.Join(s.Data, "images/*")); len(left) != 1 || filepath.Base(left[0]) != "base.lock" {
				t.Errorf("left: %v", left)
			}
		})
	}
}

func TestCreateDuringTheFirstBuildIsToldSoAndKillingTheServerEndsTheBuild(t *testing.T) {
	tools := harness.Dir(t)
	endless := "#!/bin/sh\necho 'I: installing remaining packages' >&2\nexec sleep 600\n"
	if err := os.WriteFile(filepath.Join(tools, "mmdebstrap"), []byte(endless), 0o755); err != nil {
		t.Fatal(err)
	}
	s := harness.NewServer(t, harness.Options{WithoutBase: true, Flags: []string{"--queue-timeout", "100ms"}, Env: []string{"PATH=" + tools + ":" + os.Getenv("PATH")}})
	s.Launch(t)
	building := func() bool {
		return slices.ContainsFunc(s.Processes(), func(p harness.Process) bool { return p.Command == "sleep 600" })
	}
	harness.Eventually(t, func() error {
		if !building() || !strings.Contains(s.Log(), "installing packages") {
			return errors.New("the build has not logged its progress")
		}
		return nil
	})
	reply := s.Call(t, "POST", "/v2/sandboxes", harness.Object{"templateID": "base"})
	if reply.Want(t, http.StatusServiceUnavailable, "base is being built", "installing packages").Header.Get("Retry-After") == "" {
		t.Error("the reply has no Retry-After")
	}

	s.Kill(t)
	harness.Eventually(t, func() error {
		if left, _ := filepath.Glob(filepath.Join(s.Data, "images/*")); building() || len(left) != 1 {
			return fmt.Errorf("the build left %v and %v", s.Processes(), left)
		}
		return nil
	})
}
