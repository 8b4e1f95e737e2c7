package test

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/hutchbox/hutch/test/harness"
)

// desk is a user's folder of projects, with a hutch that has no server.
type desk struct {
	t      *testing.T
	server *harness.Server
	// dir is where commands start.
	dir string
}

// newDesk runs setUp in an empty folder, and then works in its folder "repo".
func newDesk(t *testing.T, user bool, setUp string) *desk {
	t.Helper()
	d := &desk{t: t, server: noServer(t, user), dir: harness.Dir(t)}
	if d.server.User {
		harness.GiveToUser(t, d.dir)
	}
	d.sh(`git config --global user.name Tester; git config --global user.email tester@example.com
		git config --global init.defaultBranch main; git config --global protocol.file.allow always
		mkdir repo; cd repo; ` + setUp)
	d.dir = filepath.Join(d.dir, "repo")
	return d
}

const smallRepo = `git init -q; mkdir -p src/deep; echo one > a; echo two > src/b; echo three > src/deep/c
	printf 'node_modules\n*.log\nprivate/\n' > .gitignore; git add .; git commit -qm first
`

func (d *desk) in(dir string) *desk {
	return &desk{t: d.t, server: d.server, dir: filepath.Join(d.dir, dir)}
}

func (d *desk) command(args ...string) harness.Cmd {
	cmd := d.server.Command(args...)
	cmd.Dir = d.dir
	return cmd
}

// sh runs a script as the user, on the host.
func (d *desk) sh(script string) string {
	d.t.Helper()
	cmd := d.command()
	cmd.Args = []string{"bash", "-ec", script, d.server.Program}
	return cmd.Run(d.t).OK(d.t)
}

func (d *desk) hutch(args ...string) harness.Result {
	d.t.Helper()
	return d.command(args...).Run(d.t)
}

// agent runs a script in a sandbox, and fails the test if it does.
func (d *desk) agent(script string, flags ...string) harness.Result {
	d.t.Helper()
	result := d.hutch(append(append([]string{"run"}, flags...), "--", "bash", "-ec", script)...)
	result.OK(d.t)
	return result
}

// fingerprint covers the names, kinds, modes and contents beneath the folder.
func (d *desk) fingerprint(findOptions string) string {
	d.t.Helper()
	return d.sh(fingerprintScript(findOptions))
}

func fingerprintScript(findOptions string) string {
	return `(find . -mindepth 1 ` + findOptions + ` -printf '%p %y %m %l\0' -type f -exec sha256sum -z {} +) | LC_ALL=C sort -z | sha256sum`
}

const outsideGit = `-name .git -prune -o`

func (d *desk) want(script, want string) {
	d.t.Helper()
	if got := d.sh(script); got != want {
		d.t.Fatalf("%s\ngave %q, want %q", script, got, want)
	}
}

func wantText(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if absent, ok := strings.CutPrefix(part, "!"); ok == strings.Contains(text, absent) {
			t.Fatalf("want %q of:\n%s", part, text)
		}
	}
}

// liveRun is a shell in a sandbox that stays open.
type liveRun struct {
	t      *testing.T
	cmd    *exec.Cmd
	input  io.WriteCloser
	output *bufio.Scanner
}

func (d *desk) start(flags ...string) *liveRun {
	d.t.Helper()
	r := &liveRun{t: d.t, cmd: d.command(append(append([]string{"run"}, flags...), "--", "bash")...).Exec(d.t)}
	r.input, _ = r.cmd.StdinPipe()
	output, _ := r.cmd.StdoutPipe()
	r.output = bufio.NewScanner(output)
	if err := r.cmd.Start(); err != nil {
		d.t.Fatal(err)
	}
	r.do("true")
	return r
}

func (r *liveRun) do(script string) string {
	r.t.Helper()
	_, _ = fmt.Fprintf(r.input, "(set -e; %s\n) 2>&1; echo status $?\n", script)
	var lines []string
	for r.output.Scan() && !strings.HasPrefix(r.output.Text(), "status ") {
		lines = append(lines, r.output.Text())
	}
	if r.output.Text() != "status 0" {
		r.t.Fatalf("%s\ngave %q and %q", script, lines, r.output.Text())
	}
	return strings.Join(lines, "\n")
}

func (r *liveRun) end() {
	_ = r.input.Close()
	_ = r.cmd.Wait()
}

func asRootAndUser(t *testing.T, test func(t *testing.T, user bool)) {
	for name, user := range map[string]bool{"root": false, "ordinary user": true} {
		t.Run(name, func(t *testing.T) { test(t, user) })
	}
}

const oddChanges = `echo changed >> a; printf 'x\r\ny\r\n' > crlf; head -c 3000 /dev/urandom > binary; echo s > 'with space'
	echo n > $'new\nline'; echo j > 日本語; echo l > $'latin\xe9'; echo c > ':colon'; ln -s src/b link; chmod +x src/b; mv src/deep moved
	rm tofolder; mkdir tofolder; echo f > tofolder/f; rm -r tofile; echo f > tofile; rm tolink; ln -s a tolink
`

const beforeOddChanges = `mkdir -p src/deep tofile; echo one > a; echo two > src/b; echo three > src/deep/c; echo f | tee tofolder tolink > tofile/f
`

func TestWorkComesBackWholeAndTheRealTreeIsUntouchedUntilThen(t *testing.T) {
	asRootAndUser(t, func(t *testing.T, user bool) {
		d := newDesk(t, user, beforeOddChanges+smallRepo+`ln a ../outside; cp -a . ../copy`)
		before := d.fingerprint("")
		run := d.agent(oddChanges + fingerprintScript(outsideGit))
		wantText(t, run.Stderr, "your folder is untouched", `"new\nline"`, "hutch apply")
		wantText(t, d.hutch("diff").OK(t), "+changed", "rename to moved/c", `x\r`)
		d.sh(`"$0" diff --patch > ../patch; cd ../copy; git apply ../patch`)
		if after := d.fingerprint(""); after != before {
			t.Fatal("the folder changed before apply")
		}

		d.hutch("apply").OK(t)
		for _, place := range []*desk{d, d.in("../copy")} {
			if got := place.fingerprint(outsideGit); got != strings.TrimSpace(run.Stdout) {
				t.Fatalf("%s differs from what the sandbox had:\n%s", place.dir, place.sh("ls -lR"))
			}
		}
		d.want(`cat ../outside; "$0" diff --list --json`, "one\n[]")
	})
}

func TestFolderThatIsNoRepositoryRoundTrips(t *testing.T) {
	d := newDesk(t, true, beforeOddChanges+`echo MARKER > .env; mkdir wasempty`)
	run := d.agent(`[ ! -e .env ]; ` + oddChanges + `mkdir -p empty/inner; rmdir wasempty; chmod 600 a; ` + fingerprintScript(""))
	d.hutch("apply").OK(t)
	if got := d.fingerprint("-name .env -o"); got != strings.TrimSpace(run.Stdout) {
		t.Fatalf("the folder differs from what the sandbox had:\n%s", d.sh("ls -lAR"))
	}
	d.want("cat .env", "MARKER")
}

func TestWorkspaceHidesSecretsAndNeverReturnsThemAsDeletions(t *testing.T) {
	asRootAndUser(t, func(t *testing.T, user bool) {
		d := newDesk(t, user, smallRepo+`mkdir -p private node_modules/m; echo module > node_modules/m/index.js; echo draft > draft
			for f in .env src/.env.production src/deep/id_rsa src/server.pem debug.log private/notes node_modules/.env .git/hooks/x ../beside; do echo MARKER > $f; done
			echo shown > private/shown; echo example > .env.example; git remote add origin https://me:MARKER@example.com/r?token=MARKER
			git config http.extraHeader 'Authorization: MARKER'; git config credential.helper '!echo MARKER'`)
		cmd := d.command("run", "--no-toolchains", "--show", "private/shown", "--hide", "src/b", "--", "bash", "-c", `
			cat draft node_modules/m/index.js private/shown .env.example; git remote get-url origin; git status --short; ls src
			env; grep -rs MARKER . .. "$PWD" /.hutch/shares /var/lib/hutch; rm -rf src private; echo mine > .env`)
		cmd.Env = append(cmd.Env, "PARENT=MARKER")
		run := cmd.Run(t)
		wantText(t, run.Stdout, "draft\nmodule\nshown\nexample\nhttps://example.com/r\n", "!MARKER", "! D src/b", "!\nb\n")
		wantText(t, run.Stderr, "hid .env", "src/server.pem (likely secret)", "debug.log", "private/notes")

		uncover := `umount -l "$here"; [ ! -e "$here/draft" ]`
		if harness.OnContainers() {
			uncover = `if umount -l "$here"; then exit 1; fi`
		}
		uncovered := d.agent(`here=$PWD; cd /; `+uncover+`; grep -rs MARKER "$here" /.hutch/shares /var/lib/hutch || true`, "--user", "root", "--no-toolchains")
		wantText(t, uncovered.Stdout, "!MARKER")

		wantText(t, d.hutch("apply").Stderr, "nothing was applied", ".env", "it was hidden")
		d.hutch("apply", "--skip-conflicts")
		d.want(`cat .env src/.env.production src/deep/id_rsa src/server.pem private/notes src/b | uniq; ls src/deep`, "MARKER\ntwo\nid_rsa")
	})
}

func TestNoWorkspaceInHomeOrTheRoot(t *testing.T) {
	d := newDesk(t, false, `echo MARKER > ~/note`)
	home := d.sh("echo ~")
	for dir, reason := range map[string]string{home: "is your home directory", "/": "is a system folder"} {
		d.dir = dir
		run := d.agent(`! cat ` + home + `/note`)
		wantText(t, run.Stderr+run.Stdout, "no workspace", reason, "!MARKER")
	}
}

func TestGitWorksInSubdirectoriesWorktreesAndSubmodulesAndCommitsComeBack(t *testing.T) {
	d := newDesk(t, true, `git init -q ../lib; (cd ../lib; echo lib > l; git add .; git commit -qm lib); `+smallRepo+
		`git submodule -q add ../lib lib; git commit -qm submodule; git worktree add -q ../linked; git gc -q`)
	run := d.in("src").agent(`pwd; git status --short; echo more >> b; git commit -qam 'from the agent'; git gc -q
		git checkout -qb side; git commit -q --allow-empty -m aside; git checkout -q main
		cd ../lib; echo more >> l; git commit -qam 'in the submodule'`, "--name", "job")
	if want := d.dir + "/src\n"; run.Stdout != want {
		t.Fatalf("got %q, want %q", run.Stdout, want)
	}
	d.want(`git branch --list 'hutch/*'`, "")
	wantText(t, d.hutch("diff").OK(t), "hutch/job", "from the agent", "in the submodule")
	d.hutch("apply").OK(t)
	d.want(`git fsck --no-dangling; for b in main hutch/job hutch/job-side; do git log -1 --format=%s $b; done; git -C lib log -1 --format=%s hutch/job`,
		"submodule\nfrom the agent\naside\nin the submodule")

	linked := d.in("../linked")
	linked.agent(`[ "$(git branch --show-current)" = linked ]; git rm -q a; git commit -qm 'in the worktree'`, "--name", "other")
	linked.hutch("apply").OK(t)
	linked.want(`git log -1 --format=%s hutch/other; git status --short`, "in the worktree\n D a")
}

func TestAgentsGitMetadataNeverRunsOnTheHost(t *testing.T) {
	d := newDesk(t, false, smallRepo)
	metadata := `cat .git/config; ls .git/hooks`
	before := d.sh(metadata)
	d.agent(`printf '#!/bin/sh\ntouch ` + d.dir + `/../fired\n' > hook; chmod +x hook; echo more >> a; git commit -qam ordinary
		git init -q nested; git init -q --bare bare; mkdir .GIT; cp hook .GIT/x; cp hook nested/.git/hooks/post-checkout; echo n > nested/file
		mkdir -p .git/hooks; for h in post-checkout reference-transaction post-index-change; do cp hook .git/hooks/$h; done
		for key in core.fsmonitor core.pager diff.external filter.x.clean uploadpack.packObjectsHook; do git config $key "$PWD/hook"; done`)
	wantText(t, d.hutch("diff").OK(t), "nested/.git  (folder)  [refused", ".GIT  (folder)  [refused", "bare/HEAD  [refused")
	if applied := d.hutch("apply", "--consent", "."); applied.Code != 1 {
		t.Fatal(applied)
	}
	d.want(`git status --short; git log -1 --format=%s --branches='hutch/*'; ls ..; ls -A nested`, "M a\n?? hook\n?? nested/\nordinary\nrepo\nfile")
	d.want(metadata, before)

	d.hutch("discard").OK(t)
	d.agent(`blob=$(echo x | git hash-object -w --stdin)
		git update-ref HEAD "$(git commit-tree -m smuggled "$(printf '100644 blob %s\t.git\n' $blob | git mktree)")"`, "--name", "smuggler")
	wantText(t, d.hutch("apply").Stderr, "git refused the commits")
	d.want(`git branch --list hutch/smuggler`, "")
}

func TestFilesThatTheHostWouldRunNeedConsent(t *testing.T) {
	d := newDesk(t, false, smallRepo+`git config core.hooksPath tools/hooks`)
	flagged := []string{".github/workflows/ci.yml", "src/.VSCode/tasks.json", "src/deep/.claude/settings.json", ".envrc", "tools/hooks/pre-commit"}
	d.agent(`for f in ` + strings.Join(flagged, " ") + ` plain; do mkdir -p "$(dirname $f)"; echo x > $f; done; ln -s ../../up src/out; ln -s .git/config config`)
	applied := d.hutch("apply")
	wantText(t, applied.Stderr, append(flagged, "src/out", "config", "--consent")...)
	d.want(`git status --short`, "?? plain")
	d.hutch("apply", "--consent", ".envrc", "--", ".envrc").OK(t)
	d.want(`git status --short`, "?? .envrc\n?? plain")
}

func TestUsersOwnChangesAreSeenInsideAndNeverOverwritten(t *testing.T) {
	d := newDesk(t, true, smallRepo+`echo live > unread; git clone -q . ../upstream; (cd ../upstream; echo pulled > pulled; git add .; git commit -qm pulled)`)
	run := d.start()
	run.do(`echo agent >> a; echo agent >> src/b; echo agent > both; echo agent > only; rm src/deep/c; git log`)
	d.sh(`echo user >> a; touch -d 2001-01-01 a; rm src/b; echo user > both; echo user >> src/deep/c; echo edited > unread; echo MARKER > .env
		git pull -q --no-rebase ../upstream; git gc -q --prune=now`)
	// Files that the agent has not changed are live. Its own, and its history, are not.
	got := run.do(`cat a unread pulled; [ ! -e .env ]; git log --format=%s; git fsck --no-dangling; git commit -qam agent`)
	if got != "one\nagent\nedited\npulled\nfirst" {
		t.Fatalf("the agent sees %q", got)
	}
	run.end()

	before := d.fingerprint("")
	wantText(t, d.hutch("apply").Stderr, "a  [conflict: you changed", "both  [conflict: you changed", "src/b  [conflict: you deleted", "src/deep/c  [conflict: you changed")
	if d.fingerprint("") != before {
		t.Fatal("a conflict did not stop the apply")
	}
	d.hutch("apply", "only").OK(t)
	d.want(`cat a both only; ls src`, "one\nuser\nuser\nagent\ndeep")
}

func TestApplyDuringARunWritesOnlyWhatWasReviewed(t *testing.T) {
	d := newDesk(t, false, smallRepo)
	run, other := d.start("--name", "live"), d.start("--name", "other")
	run.do(`echo reviewed > a; printf '\033[2K\342\200\256\n' > $'\033[1Aodd'`)
	if got := other.do(`cat a; echo other > src/b`); got != "one" {
		t.Fatalf("one run sees another's work: %q", got)
	}
	wantText(t, d.hutch("diff").Stderr, "more than one run", "live", "other")
	wantText(t, d.hutch("diff", "live").OK(t), "+reviewed", "odd", "!\033", "!\u202e")
	shell := d.command("shell", "live")
	shell.Stdin = "echo late > a; echo late > added"
	shell.Run(t).OK(t)

	wantText(t, d.hutch("apply", "live").Stderr, "changed after you looked: a, added")
	d.want(`cat a src/b; [ ! -e added ]`, "reviewed\ntwo")
	wantText(t, d.hutch("discard", "live").Stderr, "in progress")
	wantText(t, d.hutch("run", "--name", "live", "true").Stderr, "in progress")
	run.end()
	other.end()
	d.sh(`"$0" diff live; "$0" apply live; "$0" discard other`)
	d.want(`cat a added src/b`, "late\nlate\ntwo")
}

func TestWorkSurvivesEveryWayThatARunEnds(t *testing.T) {
	d := newDesk(t, true, smallRepo)
	killKernel := func(run *liveRun) {
		if harness.OnContainers() { // there is no such kernel, and a keeper takes its containers with it
			d.sh(fmt.Sprintf(`kill -9 $(cat /proc/%d/task/*/children)`, run.cmd.Process.Pid))
			return
		}
		d.sh(`for exe in /proc/[0-9]*/exe; do p=${exe%/exe}; if grep -qsaP 'hutch-gvisor\0kernel' $p/cmdline && ls -l $p/fd 2>/dev/null | grep -q "$HUTCH_DATA"; then kill -9 ${p#/proc/}; fi; done`)
	}
	signal := func(s syscall.Signal) func(*liveRun) { return func(r *liveRun) { _ = r.cmd.Process.Signal(s) } }
	for name, stop := range map[string]func(*liveRun){
		"interrupt": signal(syscall.SIGINT), "hangup": signal(syscall.SIGHUP), "kill": signal(syscall.SIGKILL), "kernel": killKernel,
	} {
		run := d.start("--name", "job")
		run.do("echo " + name + " > " + name + "; touch ~/" + name)
		stop(run)
		_ = run.cmd.Wait()
		wantNoProcessOn(t, d.server.Data)
		d.hutch("apply").OK(t)
		d.want("cat "+name, name)
	}
	d.agent(`[ -e ~/interrupt ]; [ -e ~/hangup ]`, "--name", "job")
}

func TestNamedRunKeepsItsPackagesAndSeesTheUsersLaterEdits(t *testing.T) {
	asRootAndUser(t, func(t *testing.T, user bool) {
		d := newDesk(t, user, smallRepo+`mkdir ../data; echo mounted > ../data/f`)
		d.agent(`echo installed > /usr/local/bin/tool; echo taken > a; echo unapplied > src/b; mkdir node_modules; echo m > node_modules/m`,
			"--name", "job", "--user", "root", "--env", "ONCE=1")
		d.sh(`"$0" apply job a; echo later > a; git commit -qam later`)
		for range 2 {
			got := d.agent(`cat /usr/local/bin/tool a src/b node_modules/m /data/f; git log -1 --format=%s; echo "[$ONCE]"; ! touch /data/g`, "--name", "job", "--mount", "../data:/data")
			if got.Stdout != "installed\nlater\nunapplied\nm\nmounted\nlater\n[]\n" {
				t.Fatal(got)
			}
		}
		d.sh(`"$0" apply; [ ! -e node_modules ]; "$0" apply node_modules; "$0" discard`)
		d.want(`cat a src/b node_modules/m; ls "$HUTCH_DATA/work"`, "later\nunapplied\nm")
	})
}

func TestInterruptedApplyCanBeUndoneOrFinished(t *testing.T) {
	d := newDesk(t, true, beforeOddChanges+smallRepo+`mkdir zlast`)
	before := d.fingerprint(outsideGit)
	run := d.agent(oddChanges + `echo z > zlast/z; ` + fingerprintScript(outsideGit))
	interrupt := func() {
		t.Helper()
		d.sh(`chmod 555 zlast`)
		wantText(t, d.hutch("apply").Stderr, "half done", "--undo")
		d.sh(`chmod 755 zlast; [ -e binary ]`)
	}
	interrupt()
	wantText(t, d.hutch("discard").Stderr, "half done")
	d.hutch("apply", "--undo").OK(t)
	if d.fingerprint(outsideGit) != before {
		t.Fatalf("undo left:\n%s", d.sh("ls -lAR"))
	}
	interrupt()
	d.hutch("apply").OK(t)
	if d.fingerprint(outsideGit) != strings.TrimSpace(run.Stdout) {
		t.Fatalf("finishing left:\n%s", d.sh("ls -lAR"))
	}
}

func TestNamelessRunKeepsWhatItBuiltAndHugeFilesAreOnlyNamed(t *testing.T) {
	d := newDesk(t, false, smallRepo)
	wantText(t, d.agent(`mkdir node_modules; touch node_modules/m`).Stderr, "dropped caches")
	wantText(t, d.agent(`head -c 9M /dev/zero | tr '\0' x > built.log`).Stderr, "kept for its ignored paths: built.log")
	wantText(t, d.hutch("diff", "built.log").OK(t), "not shown: built.log is over 8MiB", "!xxx")
	d.want(`"$0" apply built.log > /dev/null; stat -c %s built.log`, "9437184")
}

func TestNewerWorkIsRefusedUntouched(t *testing.T) {
	d := newDesk(t, false, smallRepo)
	d.agent(`echo x > a`, "--name", "job")
	d.sh(`sed -i 's/"format":1/"format":2/' "$HUTCH_DATA"/work/*/work.json`)
	for _, args := range [][]string{{"discard", "job"}, {"run", "--name", "job", "true"}} {
		wantText(t, d.hutch(args...).Stderr, "upgrade hutch")
	}
	if left, err := os.ReadDir(filepath.Join(d.server.Data, "work")); err != nil || len(left) != 1 {
		t.Fatalf("left %v, %v", left, err)
	}
}
