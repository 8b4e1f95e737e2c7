package interpreter

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hutchbox/hutch/internal/guest/account"
	"github.com/hutchbox/hutch/internal/guest/process"
	"github.com/hutchbox/hutch/internal/guestapi/processpb"
)

// startTries bounds the wait for a new kernel to about two minutes. Tries are
// counted, not timed, as the guest's clocks jump over a pause.
const (
	startTries = 6000
	startPoll  = 20 * time.Millisecond
)

// The numbers that end the names of a kernel's sockets.
const (
	shellPort = iota + 1
	iopubPort
	stdinPort
	controlPort
	heartbeatPort
)

// kernel is one Jupyter kernel, from its start to its death. Only stop, dead and
// the command may be used without its context's turn.
type kernel struct {
	language string
	user     account.User
	command  *process.Command
	// dir holds its connection file and sockets.
	dir, key string
	shell    *socket
	// listener receives the messages about one request. Others are dropped.
	listener atomic.Pointer[listener]
	// stopped is why hutch ended the kernel, if it did.
	stopped atomic.Pointer[failure]
	cleanUp sync.Once

	// env holds the sandbox's variables as the kernel last heard them, at claim
	// number claims.
	env    map[string]string
	claims uint64
	cells  int
}

type listener struct {
	request  string
	messages chan message
	gone     chan struct{}
}

// spawnKernel starts a kernel's process. Call connect next.
func spawnKernel(table *process.Table, root account.Caller, home, language, cwd string) (*kernel, error) {
	dir, err := os.MkdirTemp(home, "kernel-")
	if err != nil {
		return nil, err
	}
	k := &kernel{language: language, user: root.User, dir: dir, key: newID(), env: root.Env(nil)}
	file := filepath.Join(dir, "connection.json")
	text, err := json.Marshal(map[string]any{
		"transport": "ipc", "ip": filepath.Join(dir, "socket"), "key": k.key, "signature_scheme": "hmac-sha256",
		"shell_port": shellPort, "iopub_port": iopubPort, "stdin_port": stdinPort, "control_port": controlPort, "hb_port": heartbeatPort,
	})
	if err == nil {
		err = os.WriteFile(file, text, 0o600)
	}
	if err == nil {
		argv := commandLine(language, home, file)
		k.command, err = table.StartUnlisted(root, &processpb.StartRequest{
			Process: &processpb.ProcessConfig{Cmd: argv[0], Args: argv[1:], Cwd: &cwd},
			Stdin:   new(false), EndWithLeader: true,
		})
	}
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(dir))
	}
	return k, nil
}

// connect returns once the kernel answers.
func (k *kernel) connect() (err error) {
	if k.shell, err = k.dial(shellPort, "DEALER"); err != nil {
		return err
	}
	// All that a reply says is also published.
	go func() { _, _ = io.Copy(io.Discard, k.shell.in) }()
	iopub, err := k.dial(iopubPort, "SUB")
	if err != nil {
		return err
	}
	go k.receive(iopub)
	const subscribeToAll = 1
	if err := iopub.send([]byte{subscribeToAll}); err != nil {
		return err
	}

	// What is published before the subscription arrives is lost, so ask until an
	// answer is heard.
	l := k.listen()
	defer k.forget(l)
	const patience = 10
	for try := range startTries / patience {
		if try < 5 || try%5 == 0 {
			if err := k.request(l.request, "kernel_info_request", struct{}{}, struct{}{}); err != nil {
				return err
			}
		}
		select {
		case <-l.messages:
			return nil
		case <-k.command.Done():
			return k.death()
		case <-time.After(patience * startPoll):
		}
	}
	return errors.New("it does not answer")
}

// dial waits for one of the kernel's sockets, and closes it when the kernel dies.
func (k *kernel) dial(port int, kind string) (*socket, error) {
	for range startTries {
		if conn, err := net.Dial("unix", fmt.Sprintf("%s/socket-%d", k.dir, port)); err == nil {
			go func() {
				<-k.command.Done()
				_ = conn.Close()
			}()
			return handshake(conn, kind)
		}
		select {
		case <-k.command.Done():
			return nil, k.death()
		case <-time.After(startPoll):
		}
	}
	return nil, errors.New("it opened no socket")
}

// receive hands messages to the listener, and so reads no faster than the client.
func (k *kernel) receive(iopub *socket) {
	for {
		frames, err := iopub.receive()
		if err != nil {
			// A kernel that lives on without its socket is of no use.
			select {
			case <-k.command.Done():
			case <-time.After(2 * time.Second):
			}
			k.stop(nil)
			return
		}
		m, ok := decodeMessage(frames)
		if l := k.listener.Load(); ok && l != nil && l.request == m.parent {
			select {
			case l.messages <- m:
			case <-l.gone:
			}
		}
	}
}

func (k *kernel) listen() *listener {
	l := &listener{request: newID(), messages: make(chan message), gone: make(chan struct{})}
	k.listener.Store(l)
	return l
}

func (k *kernel) forget(l *listener) {
	k.listener.Store(nil)
	close(l.gone)
}

func (k *kernel) request(id, kind string, metadata, content any) error {
	frames, err := encodeRequest(k.key, id, kind, metadata, content)
	if err != nil {
		return err
	}
	return k.shell.send(frames...)
}

// stop ends the kernel and all that it started. A cell that is running gets
// reason as its error, unless that is nil.
func (k *kernel) stop(reason *failure) {
	k.cleanUp.Do(func() {
		if !k.dead() {
			k.stopped.Store(reason)
		}
		k.command.Kill()
		_ = os.RemoveAll(k.dir)
	})
}

func (k *kernel) dead() bool {
	select {
	case <-k.command.Done():
		return true
	default:
		return k.stopped.Load() != nil
	}
}

// death says why a dead kernel ended.
func (k *kernel) death() *failure {
	if reason := k.stopped.Load(); reason != nil {
		return reason
	}
	cause := k.command.Failure()
	if cause == nil {
		cause = errors.New("exit status 0")
	}
	return &failure{Name: unexpectedEnd, Value: fmt.Sprintf("the %s kernel ended, and its variables are lost: %v", k.language, cause)}
}
