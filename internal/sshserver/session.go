package sshserver

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"strings"

	"golang.org/x/crypto/ssh"
	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/audit"
	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/guestclient"
)

const (
	// maxEnv bounds the bytes of the variables that a client sets for one session.
	maxEnv = 256 << 10
	// inputBuffer joins a client's packets, since each frame wakes the guest.
	inputBuffer = 128 << 10
	// statusOwnFailure is what ssh itself exits with when it fails.
	statusOwnFailure = 255
)

// session is one channel that runs a shell, a command or SFTP. Its fields belong
// to the goroutine that reads its requests.
type session struct {
	*Connection
	channel ssh.Channel
	start   guestapi.Session
	envSize int
	// refused are the notices to print before the command's output.
	refused map[string]string

	// begun is set by the first request to start, and command if that succeeded.
	begun   bool
	command *guestclient.Session
	// fed is closed when the client's input has been passed on, and finished
	// when the client has been told how the command ended.
	fed, finished chan struct{}
}

func (c *Connection) session(ctx context.Context, open ssh.NewChannel) {
	channel, requests, err := open.Accept()
	if err != nil {
		return
	}
	s := &session{
		Connection: c, channel: channel, refused: map[string]string{}, fed: make(chan struct{}), finished: make(chan struct{}),
		start: guestapi.Session{User: c.user, Dir: c.caller.Dir, Env: map[string]string{}},
	}
	for request := range requests {
		if s.asksToStart(request) {
			s.begin(ctx, request)
		} else {
			_ = request.Reply(s.obey(ctx, request), nil)
		}
	}
	if s.command != nil {
		if s.start.Terminal == nil {
			awaitDrain(s.fed)
		}
		s.command.Close()
		<-s.fed
	}
	if s.begun {
		<-s.finished
	}
}

// asksToStart reports whether request is the first to say what to run, and notes that.
func (s *session) asksToStart(request *ssh.Request) bool {
	var named struct{ Text []byte }
	switch {
	case s.begun:
		return false
	case request.Type == "shell":
	case request.Type == "exec" && ssh.Unmarshal(request.Payload, &named) == nil:
		s.start.Command = append([]byte{}, named.Text...)
	case request.Type == "subsystem" && ssh.Unmarshal(request.Payload, &named) == nil && string(named.Text) == "sftp":
		s.start.SFTP, s.start.Terminal = true, nil
	default:
		return false
	}
	s.begun = true
	return true
}

// obey carries out any other request, and reports whether it did.
func (s *session) obey(ctx context.Context, request *ssh.Request) bool {
	switch request.Type {
	case "pty-req":
		var pty struct {
			Term                      string
			Cols, Rows, Width, Height uint32
			Modes                     []byte
		}
		if s.begun || ssh.Unmarshal(request.Payload, &pty) != nil {
			return false
		}
		s.start.Terminal = &guestapi.Terminal{Cols: dimension(pty.Cols, 80), Rows: dimension(pty.Rows, 24), Modes: pty.Modes}
		return pty.Term == "" || s.setEnv("TERM", pty.Term)
	case "window-change":
		var size struct{ Cols, Rows, Width, Height uint32 }
		terminal := s.start.Terminal
		if terminal == nil || ssh.Unmarshal(request.Payload, &size) != nil {
			return false
		}
		terminal.Cols, terminal.Rows = dimension(size.Cols, terminal.Cols), dimension(size.Rows, terminal.Rows)
		return s.command == nil || s.command.Resize(terminal.Cols, terminal.Rows) == nil
	case "env":
		var variable struct{ Name, Value string }
		return !s.begun && ssh.Unmarshal(request.Payload, &variable) == nil && !isLocale(variable.Name) && s.setEnv(variable.Name, variable.Value)
	case "signal":
		var signal struct{ Name string }
		if s.command == nil || ssh.Unmarshal(request.Payload, &signal) != nil {
			return false
		}
		number := unix.SignalNum("SIG" + signal.Name)
		return number != 0 && s.command.Signal(number) == nil
	case "eow@openssh.com":
		return s.command != nil && s.command.CloseOutput() == nil
	case "auth-agent-req@openssh.com", "agent-req":
		s.refuse(ctx, "agent forwarding", "agent forwarding (-A) is refused: the sandbox could sign with your keys")
	case "x11-req":
		s.refuse(ctx, "X11 forwarding", "X11 forwarding (-X) is refused: the sandbox could watch and drive your desktop")
	}
	return false
}

func dimension(asked uint32, otherwise uint16) uint16 {
	return cmp.Or(uint16(min(asked, math.MaxUint16)), otherwise)
}

// isLocale is true of the variables that clients send unasked, and that name a
// locale which the sandbox seldom has.
func isLocale(name string) bool { return name == "LANG" || strings.HasPrefix(name, "LC_") }

func (s *session) setEnv(name, value string) bool {
	size := s.envSize + len(name) + len(value)
	if size > maxEnv || name == "" || strings.ContainsAny(name, "=\x00") || strings.ContainsRune(value, 0) {
		return false
	}
	s.start.Env[name], s.envSize = value, size
	return true
}

func (s *session) refuse(ctx context.Context, what, notice string) {
	s.refused[what] = notice
	s.record(ctx, audit.Command, "refuse", "request", what)
}

// begin records the command and then starts it. One that cannot start is still
// accepted, since a refusal has no room for the reason.
func (s *session) begin(ctx context.Context, request *ssh.Request) {
	if s.isCut(ctx) {
		close(s.finished)
		return
	}
	s.recordStart(ctx)
	// Shells and editors tell a remote login by these.
	s.start.Env["SSH_CLIENT"] = fmt.Sprintf("%s 0 22", guestapi.GatewayAddr)
	s.start.Env["SSH_CONNECTION"] = fmt.Sprintf("%s 0 %s 22", guestapi.GatewayAddr, guestapi.GuestAddr)
	notices := slices.Sorted(maps.Values(s.refused))
	if s.askedForRemote.Swap(false) {
		notices = append(notices, noRemoteForwards)
	}

	var err error
	s.command, err = s.visit.Guest.StartSession(ctx, s.start)
	_ = request.Reply(true, nil)
	if err == nil {
		go s.feed(ctx)
	}
	go func() {
		defer close(s.finished)
		if err != nil {
			s.fail(ctx, explain(err))
			return
		}
		defer s.command.Close()
		defer context.AfterFunc(ctx, s.command.Close)()
		for _, notice := range notices {
			s.say(notice)
		}
		if exit, err := s.command.Wait(s.channel, s.channel.Stderr()); err != nil {
			s.fail(ctx, "the connection to the sandbox was lost")
		} else {
			s.finish(exit)
		}
	}()
}

func (s *session) recordStart(ctx context.Context) {
	command, terminal := "(login shell)", ""
	switch {
	case s.start.SFTP:
		command = "(sftp)"
	case s.start.Command != nil:
		secrets := []string{s.box.AccessToken, s.box.TrafficToken}
		secrets = slices.AppendSeq(slices.AppendSeq(secrets, maps.Values(s.box.Env)), maps.Values(s.start.Env))
		command = audit.MaskSecrets(string(s.start.Command), secrets)
	}
	if s.start.Terminal != nil {
		terminal = "true"
	}
	s.record(ctx, audit.Command, "start", "command", command, "cwd", s.start.Dir, "terminal", terminal,
		"env", strings.Join(slices.Sorted(maps.Keys(s.start.Env)), ","))
}

// feed passes the client's input on.
func (s *session) feed(ctx context.Context) {
	defer close(s.fed)
	var to io.Writer = s.command
	if s.start.SFTP {
		to = io.MultiWriter(&sftpWatcher{opened: func(action, path string) {
			s.record(ctx, audit.File, action, "path", path)
		}}, to)
	}
	_, _ = io.CopyBuffer(to, s.channel, make([]byte, inputBuffer))
	_ = s.command.CloseInput()
}

func (s *session) say(notice string) {
	end := "\n"
	if s.start.Terminal != nil {
		end = "\r\n"
	}
	_, _ = io.WriteString(s.channel.Stderr(), "hutch: "+notice+end)
}

func (s *session) fail(ctx context.Context, why string) {
	if !s.isCut(ctx) {
		s.say(why)
		s.finish(guestclient.Exit{Status: statusOwnFailure})
	}
}

// finish tells the client how the command ended, and closes the channel.
func (s *session) finish(exit guestclient.Exit) {
	_ = s.channel.CloseWrite()
	if exit.Signal == 0 {
		_, _ = s.channel.SendRequest("exit-status", false, ssh.Marshal(struct{ Status uint32 }{uint32(exit.Status)}))
	} else {
		_, _ = s.channel.SendRequest("exit-signal", false, ssh.Marshal(struct {
			Name              string
			CoreDumped        bool
			Message, Language string
		}{Name: cmp.Or(strings.TrimPrefix(unix.SignalName(exit.Signal), "SIG"), "SIG@openssh.com")}))
	}
	_ = s.channel.Close()
}
