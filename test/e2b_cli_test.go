package test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hutchbox/hutch/test/harness"
)

// e2bCLI is E2B's own command line, with nothing but the variables of hutch env.
type e2bCLI struct {
	t      *testing.T
	server *harness.Server
	dir    string
}

func (c e2bCLI) command(args ...string) harness.Cmd {
	cmd := c.server.Node(append([]string{harness.Root("node_modules/@e2b/cli/dist/index.js")}, args...)...)
	cmd.Dir, cmd.Env = c.dir, append(cmd.Env, "HOME="+c.dir, "NO_UPDATE_NOTIFIER=1", "NO_COLOR=1")
	return cmd
}

// prints runs a command that must succeed and mention each of the words.
func (c e2bCLI) prints(line string, words ...string) string {
	c.t.Helper()
	got := c.command(strings.Fields(line)...).Run(c.t).OK(c.t)
	wantMentions(c.t, got, words...)
	return got
}

func TestE2BCLIManagesSandboxes(t *testing.T) {
	t.Parallel()
	s, _ := tenant(t, harness.Shared(t))
	e2b := e2bCLI{t, s, harness.Dir(t)}

	lines := strings.Split(e2b.prints("sandbox create --detach --timeout 600"), "\n")
	id := lines[len(lines)-1]
	e2b.prints("sandbox list", id, "base")
	e2b.prints("sandbox info "+id, id, "running")

	script := `cat >note; echo "$WORD $(id -un) $PWD"; exit 3`
	got := withStdin(e2b.command("sandbox", "exec", "-u", "root", "-c", "/tmp", "-e", "WORD=hello", id, "--", "sh", "-c", script), "piped").Run(t)
	if got.Code != 3 || got.Stdout != "hello root /tmp\n" {
		t.Errorf("exec: %v", got)
	}
	e2b.prints("sandbox logs "+id, "INFO", "cat >note")
	harness.Eventually(t, func() error {
		if got := e2b.prints("sandbox metrics " + id); !strings.Contains(got, "/ 1024") {
			return fmt.Errorf("no sample yet: %s", got)
		}
		return nil
	})

	if harness.SavesMemory() {
		e2b.prints("sandbox snapshot create --name saved "+id, "saved")
		e2b.prints("sandbox snapshot list "+id, "saved")
		e2b.prints("sandbox snapshot delete saved", "deleted")
	}
	e2b.prints("sandbox pause "+id, "paused")
	e2b.prints("sandbox list --state paused", id)
	e2b.prints("sandbox resume "+id, "resumed")

	terminal := startOnTerminal(t, e2b.command("sandbox", "connect", id))
	terminal.stdout.await(t, "$ ")
	terminal.send(t, "echo $(cat /tmp/note)-$((6*7))\r")
	terminal.stdout.await(t, "piped-42")
	terminal.send(t, "exit\r")
	terminal.wantExit(t, 0)

	e2b.prints("sandbox kill --all", "killed")
	wantNoneListed(t, s, "/v2/sandboxes")
	wantMentions(t, e2b.command("sandbox", "info", id).Run(t).Stderr, "wasn't found")
}

func TestE2BCLIManagesTemplates(t *testing.T) {
	t.Parallel()
	s := harness.Start(t, buildOptions(t))
	e2b := e2bCLI{t, s, harness.Dir(t)}
	for name, text := range map[string]string{"Dockerfile": "FROM small:1\nCOPY word /word\nRUN cat /word /word >/twice\n", "word": "ha"} {
		mustSucceed(t, os.WriteFile(filepath.Join(e2b.dir, name), []byte(text), 0o644))
	}
	e2b.prints("template create app --memory-mb 512 --cpu-count 1")
	e2b.prints("template list", "app", "512")

	// Without --detach it opens a terminal, and the sandbox ends a second after that.
	terminal := startOnTerminal(t, e2b.command("sandbox", "create", "app"))
	terminal.awaitRaw(t, true)
	terminal.send(t, "cat /twice\r")
	terminal.stdout.await(t, "haha")
	terminal.send(t, "exit\r")
	terminal.wantExit(t, 0)
	harness.Eventually(t, func() error {
		if left := s.Call(t, "GET", "/v2/sandboxes", nil); len(left.Body) > len("[]\n") {
			return fmt.Errorf("left: %v", left)
		}
		return nil
	})

	if got := e2b.command("template", "publish", "--yes", "app").Run(t); got.Code == 0 || !strings.Contains(got.Stderr, "public") {
		t.Errorf("publish must be refused, with the reason: %v", got)
	}
	e2b.prints("template unpublish --yes app")
	e2b.prints("template delete --yes app")
	wantNoneListed(t, s, "/templates")
}
