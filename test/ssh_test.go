package test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/creack/pty"
	"github.com/pkg/sftp"
	"golang.org/x/crypto/ssh"

	"github.com/hutchbox/hutch/test/harness"
)

// sshSetup is the stanza that hutch printed, in a folder of its own.
type sshSetup struct{ dir, config string }

func newSSHSetup(t *testing.T, print harness.Cmd) sshSetup {
	t.Helper()
	dir := harness.Dir(t)
	setup := sshSetup{dir, filepath.Join(dir, "config")}
	cliMust(t, os.WriteFile(setup.config, []byte(print.Run(t).OK(t)+"\n"), 0o644))
	return setup
}

// tool runs ssh, scp or sftp, with none of hutch's variables.
func (s sshSetup) tool(name string, args ...string) harness.Cmd {
	return harness.Cmd{Args: append([]string{name, "-F", s.config}, args...), Dir: s.dir, Env: []string{"HOME=" + s.dir, "TERM=xterm-256color"}}
}

func (s sshSetup) ssh(args ...string) harness.Cmd { return s.tool("ssh", args...) }

// shell runs a script in which ssh has the stanza.
func (s sshSetup) shell(script string) harness.Cmd {
	return harness.Cmd{Args: []string{"bash", "-ec", `ssh() { command ssh -F config "$@"; }; ` + script}, Dir: s.dir, Env: []string{"HOME=" + s.dir}}
}

// sshToNewSandbox returns a sandbox on the shared server, and its host name.
func sshToNewSandbox(t *testing.T, fields harness.Object) (sshSetup, *harness.Sandbox, string) {
	t.Helper()
	s := harness.Shared(t)
	box := s.Create(t, fields)
	return newSSHSetup(t, s.Command("ssh-config")), box, box.ID + ".hutch"
}

// dialSSH connects with Go's client, for what OpenSSH's cannot be made to do.
func dialSSH(t *testing.T, box *harness.Sandbox) *ssh.Client {
	t.Helper()
	s := box.Server
	var served struct{ PublicKey string }
	s.Call(t, "GET", "/hutch/v1/ssh-host-key", nil).Want(t, 200).Decode(t, &served)
	key, _, _, _, err := ssh.ParseAuthorizedKey([]byte(served.PublicKey))
	cliMust(t, err)
	ctx, cancel := context.WithTimeout(context.Background(), harness.Patience)
	t.Cleanup(cancel)
	socket, _, err := websocket.Dial(ctx, s.URL+"/hutch/v1"+box.Path()+"/ssh", &websocket.DialOptions{HTTPHeader: http.Header{"X-Api-Key": {s.Key}}})
	cliMust(t, err)
	conn, opens, requests, err := ssh.NewClientConn(websocket.NetConn(ctx, socket, websocket.MessageBinary), "",
		&ssh.ClientConfig{User: "default", HostKeyCallback: ssh.FixedHostKey(key)})
	cliMust(t, err)
	return ssh.NewClient(conn, opens, requests)
}

func sshEvents(t *testing.T, s *harness.Server, box *harness.Sandbox) (story string) {
	t.Helper()
	for _, e := range decodeLines[auditLine](t, s.Call(t, "GET", "/hutch/v1/audit?sandboxID="+box.ID, nil)) {
		if e.Fields["credential"] == "ssh" {
			story += fmt.Sprintln(e.Key, e.Kind, e.Action, e.Fields)
		}
	}
	return story
}

func TestSSHRunsCommands(t *testing.T) {
	t.Parallel()
	setup, box, host := sshToNewSandbox(t, harness.Object{"envVars": harness.Object{"HELD": "held-by-the-sandbox"}})

	got := setup.ssh("-o", "SetEnv=SENT=yes LC_ALL=xx_XX", host, `echo $USER $PWD $HELD $SENT $LC_ALL; echo aside >&2; exit 7 # held-by-the-sandbox`).Run(t)
	if got != (harness.Result{Stdout: "user /home/user held-by-the-sandbox yes\n", Stderr: "aside\n", Code: 7}) {
		t.Errorf("got %v", got)
	}
	wantPrinted(t, setup.ssh("root@"+box.ID[:12]+".hutch", "id -u; printf %s '\xff' | od -An -tx1").Run(t), "0\n ff")
	wantOneLine(t, setup.ssh("nobody-here@"+host, "true").Run(t), 255, `"nobody-here" does not exist`)
	wantMentions(t, setup.ssh("i0.hutch", "true").Run(t).Stderr, "there is no sandbox i0")

	// More than every buffer on the way holds, and an answer after the input's end.
	noise := cliNoise(24 << 20)
	if got := withStdin(setup.ssh(host, "cat; echo end"), noise).Run(t); got.Code != 0 || got.Stdout != noise+"end\n" {
		t.Errorf("%d bytes came back as %d, with status %d: %s", len(noise), len(got.Stdout), got.Code, got.Stderr)
	}
	wantPrinted(t, setup.shell("ssh "+host+" yes | head -1").Run(t), "y")
	awaitNoGuestProcess(t, box, "yes")

	story := sshEvents(t, box.Server, box)
	wantMentions(t, story, "command connect", "command disconnect", "exit 7 # ***", "env:SENT", "user:root")
}

func TestSSHSignalsPassUnreadInput(t *testing.T) {
	t.Parallel()
	client := dialSSH(t, harness.Shared(t).Create(t, nil))
	session, err := client.NewSession()
	cliMust(t, err)
	input, err := session.StdinPipe()
	cliMust(t, err)
	cliMust(t, session.Start("exec sleep 600"))
	// This is past the channel's window, so the command's pipe is full by its end.
	_, err = input.Write(make([]byte, 2<<20+128<<10))
	cliMust(t, err)
	cliMust(t, session.Signal(ssh.SIGUSR1))
	err = session.Wait()
	if exit, ok := errors.AsType[*ssh.ExitError](err); !ok || exit.Signal() != "USR1" {
		t.Errorf("it ended with %v", err)
	}

	quiet, err := client.NewSession()
	cliMust(t, err)
	cliMust(t, quiet.RequestPty("dumb", 24, 80, ssh.TerminalModes{ssh.ECHO: 0, ssh.VERASE: 8}))
	modes, err := quiet.Output("stty -a")
	cliMust(t, err)
	wantMentions(t, string(modes), " -echo ", "erase = ^H")
}

func TestSSHShellHasATerminalAndIsHungUp(t *testing.T) {
	t.Parallel()
	setup, box, host := sshToNewSandbox(t, nil)
	shell := startOnTerminal(t, setup.ssh(host))
	shell.stdout.await(t, ":~$ ")
	shell.send(t, "echo $TERM $(stty size)\n")
	shell.stdout.await(t, "xterm-256color 24 80")

	cliMust(t, pty.Setsize(shell.terminal, &pty.Winsize{Cols: 132, Rows: 50}))
	shell.send(t, "until [ \"$(stty size)\" = '50 132' ]; do sleep .1; done; echo re''sized\n")
	shell.stdout.await(t, "resized")

	shell.send(t, "sh -c 'echo wai\"\"ting; exec sleep 600'\n")
	shell.stdout.await(t, "waiting")
	shell.send(t, "\x03")
	awaitNoGuestProcess(t, box, "sleep")
	shell.send(t, "sh -c 'echo ag\"\"ain; exec sleep 600'\n")
	shell.stdout.await(t, "again")
	shell.signal(t, syscall.SIGKILL)
	awaitNoGuestProcess(t, box, "sleep")

	wantPrinted(t, setup.ssh(host, "nohup sleep 600 >/dev/null 2>&1 &").Run(t), "")
	harness.Eventually(t, func() error {
		if box.Run(t, "pgrep -x sleep").Code != 0 {
			return errors.New("a background job ended with its session")
		}
		return nil
	})
}

func TestSCPAndSFTPCopyAsTheUser(t *testing.T) {
	t.Parallel()
	setup, box, host := sshToNewSandbox(t, nil)
	cliMust(t, os.MkdirAll(setup.dir+"/tree/a b", 0o755))
	cliMust(t, os.WriteFile(setup.dir+"/tree/a b/naïve", []byte(cliNoise(3<<20)), 0o750))
	setup.shell("touch -d 2020-02-02 tree/*/*").Run(t).OK(t)

	wantPrinted(t, setup.tool("scp", "-rp", "tree", host+":").Run(t), "")
	wantPrinted(t, box.Run(t, "stat -c '%U %a %s %.10y' tree/*/*"), "user 750 3145728 2020-02-02")
	wantPrinted(t, setup.tool("scp", "-r", host+":~/tree", "back").Run(t), "")
	wantPrinted(t, setup.tool("scp", "-O", "-r", host+":tree", "legacy").Run(t), "")
	wantPrinted(t, setup.shell("diff -r tree back; diff -r tree legacy").Run(t), "")
	wantMentions(t, setup.tool("scp", "config", host+":/etc/taken").Run(t).Stderr, "Permission denied")

	batch := withStdin(setup.tool("sftp", "-b", "-", host), "mkdir d\nput config d/one\nrename d/one d/two\nln -s two d/link\nchmod 600 d/two\nls -l d\ndf\nrm d/link\n")
	wantMentions(t, batch.Run(t).OK(t), "-rw-------", "link")
	wantPrinted(t, box.Run(t, "ls d"), "two")
	wantMentions(t, sshEvents(t, box.Server, box), "command:(sftp)", "file upload", "file download", "tree/a b/naïve")

	// As sshfs and editors do.
	files, err := sftp.NewClient(dialSSH(t, box))
	cliMust(t, err)
	file, err := files.Create("sparse")
	cliMust(t, err)
	_, late := file.WriteAt([]byte("far"), 5<<30)
	_, early := file.WriteAt([]byte("near"), 2)
	piece := make([]byte, 3)
	_, read := file.ReadAt(piece, 5<<30)
	cliMust(t, errors.Join(late, early, read, file.Truncate(6), file.Close()))
	if got := string(piece) + box.ReadFile(t, "sparse"); got != "far\x00\x00near" {
		t.Errorf("got %q", got)
	}
}

func TestRsyncReachesARunByItsName(t *testing.T) {
	harness.NeedsRoot(t, "whose data directory ssh may read")
	t.Parallel()
	// The data directory's name needs quoting for both ssh and its shell.
	s := harness.NewServer(t, harness.Options{Data: filepath.Join(harness.Dir(t), "it's 100%h")})
	setup := newSSHSetup(t, s.Command("ssh-config"))
	project := harness.Dir(t)
	cliMust(t, os.WriteFile(project+"/seen", []byte("from the workspace"), 0o644))
	command := s.Command("run", "--name", "job", "--no-toolchains", "--", "sh", "-c", "echo up; read -r _")
	command.Dir = project
	run := startOnPipes(t, command)
	run.stdout.await(t, "up")

	wantPrinted(t, setup.ssh("job.hutch", "cat seen").Run(t), "from the workspace")
	cliMust(t, os.Mkdir(setup.dir+"/tree", 0o755))
	cliMust(t, os.WriteFile(setup.dir+"/tree/big", []byte(cliNoise(4<<20)), 0o644))
	stats := setup.shell(`export RSYNC_RSH='ssh -F config'; ln -s big tree/link
		rsync -a tree/ job.hutch:/tmp/tree/
		echo more >>tree/big
		rsync -a --stats tree/ job.hutch:/tmp/tree/
		rsync -a job.hutch:/tmp/tree/ back/
		diff -r --no-dereference tree back`).Run(t).OK(t)
	wantMentions(t, stats, "Matched data: 4,194,304")

	idle := startOnPipes(t, setup.ssh("job.hutch", "echo in; cat"))
	idle.stdout.await(t, "in")
	run.send(t, "\n")
	run.wantExit(t, 0)
	idle.wantExit(t, 255)
}

func TestSSHForwardsGoOnlyWhereTheSandboxCan(t *testing.T) {
	t.Parallel()
	web := newCLIWeb(t)
	s := harness.Start(t, harness.Options{Flags: append(slices.Clone(web.flags), "--pool", "0", "--max-sandbox-requests", "12")})
	box := s.Create(t, harness.Object{"network": harness.Object{"allowOut": []string{web.at("one.test")}, "denyOut": []string{"0.0.0.0/0"}}})
	setup, host := newSSHSetup(t, s.Command("ssh-config")), box.ID+".hutch"

	// As VS Code does: a script on a shell's input starts a server and stays, and
	// the client then reaches that server through a dynamic forward.
	socks, local, socket := fmt.Sprint(harness.Port()), fmt.Sprint(harness.Port()), setup.dir+"/socket"
	editor := startOnPipes(t, setup.ssh("-T", "-D", socks, "-L", local+":localhost:7001", "-L", socket+":/tmp/socket", host, "bash"))
	editor.send(t, `socat -t 100 TCP-LISTEN:7001,bind=127.0.0.1,fork EXEC:'wc -c' &
		socat UNIX-LISTEN:/tmp/socket,fork TCP:127.0.0.1:7000 &
		echo editor >index.html; python3 -m http.server -b 127.0.0.1 7000 &>/dev/null &
		until [ -S /tmp/socket ] && (: >/dev/tcp/127.0.0.1/7000 && : >/dev/tcp/127.0.0.1/7001) 2>/dev/null; do sleep .1; done; echo listening`+"\n")
	editor.stdout.await(t, "listening")
	through := func(address string) harness.Result {
		return harness.Cmd{Args: []string{"curl", "-sf", "--noproxy", "", "--socks5-hostname", "127.0.0.1:" + socks, address}}.Run(t)
	}
	wantPrinted(t, through("http://127.0.0.1:7000/"), "editor")
	wantPrinted(t, harness.Cmd{Args: []string{"curl", "-sf", "--unix-socket", socket, "http://localhost/"}}.Run(t), "editor")
	if got := halfClosedReply(t, "127.0.0.1:"+local, cliNoise(5<<20)); got != "5242880\n" {
		t.Errorf("after a half-close: %q", got)
	}

	// Beyond the sandbox, its own policy decides. The host's loopback is not its own.
	wantPrinted(t, through("http://"+web.at("one.test")), "served")
	for _, address := range []string{web.at("two.test"), web.at("127.0.0.1"), "localhost:49983/health"} {
		if got := through("http://" + address); got.Code == 0 {
			t.Errorf("%s was reached: %v", address, got)
		}
	}
	if seen := web.seen.String(); strings.Count(seen, "\n") != 1 {
		t.Errorf("the mock saw %q", seen)
	}

	back := fmt.Sprintf("7002:127.0.0.1:%d", web.port)
	refused := setup.ssh("-R", back, host, "! (: >/dev/tcp/127.0.0.1/7002) 2>/dev/null").Run(t)
	refused.OK(t)
	wantMentions(t, refused.Stderr, "remote forwarding (-R) is refused")
	client := dialSSH(t, box)
	session, err := client.NewSession()
	cliMust(t, err)
	for _, request := range []string{"auth-agent-req@openssh.com", "x11-req"} {
		if granted, err := session.SendRequest(request, true, nil); granted || err != nil {
			t.Errorf("%s: %v, %v", request, granted, err)
		}
	}
	said, err := session.CombinedOutput("true")
	cliMust(t, err)
	wantMentions(t, string(said), "agent forwarding (-A) is refused", "X11 forwarding (-X) is refused")
	wantMentions(t, sshEvents(t, s, box), "command forward", "host:two.test", "path:/tmp/socket", "request:remote forwarding")

	var held []*ssh.Session
	for err == nil && len(held) <= 12 {
		if session, err = client.NewSession(); err == nil {
			held = append(held, session)
		}
	}
	if err == nil || !strings.Contains(err.Error(), "--max-sandbox-requests") {
		t.Fatalf("after %d channels: %v", len(held), err)
	}
	cliMust(t, held[0].Close())
	harness.Eventually(t, func() error {
		_, err := client.NewSession()
		return err
	})
}

func halfClosedReply(t *testing.T, address, request string) string {
	t.Helper()
	conn, err := net.DialTimeout("tcp", address, harness.Patience)
	cliMust(t, err)
	defer conn.Close()
	cliMust(t, conn.SetDeadline(time.Now().Add(harness.Patience)))
	_, err = io.WriteString(conn, request)
	cliMust(t, errors.Join(err, conn.(*net.TCPConn).CloseWrite()))
	reply, err := io.ReadAll(conn)
	cliMust(t, err)
	return string(reply)
}

func TestSSHFromAnotherMachineLastsAsLongAsItsKeyAndSandbox(t *testing.T) {
	t.Parallel()
	laptop, port := harness.NewHost(t), harness.Port()
	public := fmt.Sprintf("http://%s:%d", laptop.Peer, port)
	s := harness.Start(t, harness.Options{
		Listen: fmt.Sprintf("0.0.0.0:%d", port), URL: fmt.Sprintf("http://127.0.0.1:%d", port),
		Flags: []string{"--public-url", public, "--pool", "0", "--pause-when-idle", "1s"},
	})
	box := s.Create(t, nil)
	host, keyFile := box.ID+".work", filepath.Join(harness.Dir(t), "key")
	useKey := func(request harness.Object) (id string) {
		holder, id := withNewKey(t, s, request)
		cliMust(t, os.WriteFile(keyFile, []byte("\ufeff"+holder.Key+"\r\n"), 0o600))
		return id
	}
	keyID := useKey(harness.Object{"role": "use"})
	setup := newSSHSetup(t, harness.Cmd{
		Args: []string{s.Program, "ssh-config", "--suffix", "work", "--key-file", keyFile}, Env: []string{"HUTCH_URL=" + public}, Host: laptop,
	})
	fromAfar := func(script string) harness.Result {
		command := setup.ssh(host, script)
		command.Host = laptop
		return command.Run(t)
	}
	stay := func() *cliSession {
		session := startOnPipes(t, setup.ssh("-tt", host, "echo in; exec sleep 600"))
		session.stdout.await(t, "in")
		return session
	}
	wantCut := func(session *cliSession, why string) {
		t.Helper()
		session.wantExit(t, 255)
		wantMentions(t, session.stderr.String(), why)
	}

	// An idle sandbox is woken, and is not idle while it has a connection.
	awaitState(t, box, "paused")
	wantPrinted(t, fromAfar("sleep 2.5; echo awake"), "awake")

	session := stay()
	s.Call(t, "DELETE", "/hutch/v1/keys/"+keyID, nil).Want(t, 204)
	wantCut(session, "revoked")
	awaitNoGuestProcess(t, box, "sleep")
	wantMentions(t, fromAfar("true").Stderr, "revoked")
	wantMentions(t, sshEvents(t, s, box), keyID+" command start", "client:"+laptop.Addr.String())
	useKey(harness.Object{"role": "read"})
	wantMentions(t, fromAfar("true").Stderr, "needs a key with the role use")

	useKey(harness.Object{"role": "use"})
	session = stay()
	box.Pause(t)
	wantCut(session, "the sandbox was paused")
	wantMentions(t, fromAfar("true").Stderr, "hutch resume")
	box.Connect(t)
	awaitNoGuestProcess(t, box, "sleep")

	session = stay()
	s.Kill(t)
	wantCut(session, "the connection to the server was lost")
	s.Start(t)
	awaitNoGuestProcess(t, box, "sleep")

	session = stay()
	hostKey := filepath.Join(s.Data, "keys", "ssh-host-key")
	cliMust(t, os.Remove(hostKey))
	wantMentions(t, fromAfar("true").Stderr, "Host key verification failed")
	box.Kill(t)
	wantCut(session, "the sandbox has ended (killed)")
}

func TestSSHOutlastsASnapshotAndCanKeepItsSandboxAlive(t *testing.T) {
	t.Parallel()
	s := harness.Shared(t)
	box := s.Create(t, nil)
	session := startOnPipes(t, newSSHSetup(t, s.Command("ssh-config")).ssh(box.ID+".hutch", "echo in; cat"))
	session.stdout.await(t, "in")
	var snapshot struct{ SnapshotID string }
	s.Call(t, "POST", box.Path()+"/snapshots", harness.Object{"memory": harness.SavesMemory()}).Want(t, 201).Decode(t, &snapshot)
	s.Call(t, "DELETE", "/templates/"+url.PathEscape(snapshot.SnapshotID), nil).Want(t, 204)
	session.send(t, "still here\n")
	session.stdout.await(t, "still here")

	keeping := newSSHSetup(t, s.Command("ssh-config", "--keep-alive"))
	s.Call(t, "POST", box.Path()+"/timeout", harness.Object{"timeout": 55}).Want(t, 204)
	deadline := statusOf(t, box).EndAt
	startOnPipes(t, keeping.ssh(box.ID+".hutch", "cat"))
	harness.Eventually(t, func() error {
		if !statusOf(t, box).EndAt.After(deadline) {
			return errors.New("the deadline has not moved")
		}
		return nil
	})
}
