package sshserver

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/audit"
	"github.com/hutchbox/hutch/internal/guestclient"
	"github.com/hutchbox/hutch/internal/sandbox"
)

const (
	// OpenSSH's client says that its output has closed, as in `ssh HOST yes |
	// head`, only to a server whose version begins like this.
	version = "SSH-2.0-OpenSSH_compatible_hutch"

	handshakeLimit = 30 * time.Second
	// outcomeWait is how long a connection that was cut waits to learn why.
	outcomeWait = time.Minute
	// drainWait is how long the guest has to take what a client sent before it
	// closed a channel.
	drainWait = 10 * time.Second
)

const noRemoteForwards = "remote forwarding (-R) is refused: it would be a way out of the sandbox past the gateway"

var errSandboxStopped = errors.New("the sandbox stopped running")

// Connection is one client's way into one running sandbox, which does not count
// as idle meanwhile.
type Connection struct {
	server *Server
	signer ssh.Signer
	box    sandbox.Sandbox
	caller Caller
	visit  *sandbox.Visit

	// user is the account that the client named, or empty for the template's.
	user     string
	channels sync.WaitGroup
	// askedForRemote is set until a session has explained the refusal.
	askedForRemote atomic.Bool
}

// Close leaves the sandbox.
func (c *Connection) Close() {
	c.visit.Leave()
	c.server.release(c.box.ID)
}

// Serve speaks SSH on conn until the client leaves, the sandbox stops running or
// ctx ends. In the last two cases it calls cut, which must close conn, with
// words for the client.
func (c *Connection) Serve(ctx context.Context, conn net.Conn, cut func(reason string)) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	served, why := make(chan struct{}), make(chan string)
	go func() {
		var reason string
		select {
		case <-served:
			why <- ""
			return
		case <-c.visit.Done:
			cancel(errSandboxStopped)
			reason = c.whyStopped(ctx)
		case <-ctx.Done():
			reason = context.Cause(ctx).Error()
		}
		cut(reason)
		why <- reason
	}()
	connected := c.serve(ctx, conn)
	close(served)
	if reason := <-why; connected {
		c.record(ctx, audit.Command, "disconnect", "reason", reason)
	}
}

// whyStopped leaves first, since the change that it waits out waits for visitors.
func (c *Connection) whyStopped(ctx context.Context) string {
	c.visit.Leave()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), outcomeWait)
	defer cancel()
	switch now, live := c.server.Sandboxes.Await(ctx, c.box.ID); {
	case !live:
		if ended, err := c.server.Sandboxes.Get(ctx, c.box.Project, c.box.ID); err == nil {
			return fmt.Sprintf("the sandbox has ended (%s)", ended.EndReason)
		}
		return "the sandbox has ended"
	case now.State == sandbox.Paused:
		return "the sandbox was paused"
	}
	return "the sandbox was interrupted, as by a rollback or a restart of the server; connect again"
}

// serve returns once every channel has ended, and reports whether the client
// finished its handshake.
func (c *Connection) serve(ctx context.Context, conn net.Conn) bool {
	config := &ssh.ServerConfig{NoClientAuth: true, ServerVersion: version}
	config.AddHostKey(c.signer)
	slow := time.AfterFunc(handshakeLimit, func() { _ = conn.Close() })
	client, opens, requests, err := ssh.NewServerConn(conn, config)
	slow.Stop()
	if err != nil {
		return false
	}
	if c.user = client.User(); c.user == apiv1.SSHDefaultUser {
		c.user = ""
	}
	c.record(ctx, audit.Command, "connect")

	// dialling ends with the client, whereas what it has sent is still delivered.
	dialling, stopDialling := context.WithCancel(ctx)
	for opens != nil || requests != nil {
		select {
		case request, ok := <-requests:
			if !ok {
				requests = nil
				continue
			}
			c.answer(ctx, request)
		case open, ok := <-opens:
			if !ok {
				opens = nil
				continue
			}
			// What the client asked for first is answered first.
			for len(requests) > 0 {
				c.answer(ctx, <-requests)
			}
			c.open(ctx, dialling, open)
		}
	}
	stopDialling()
	c.channels.Wait()
	return true
}

// answer refuses a request about the whole connection, which is also all that a
// keepalive needs.
func (c *Connection) answer(ctx context.Context, request *ssh.Request) {
	if request.Type == "tcpip-forward" || request.Type == "streamlocal-forward@openssh.com" {
		c.askedForRemote.Store(true)
		c.record(ctx, audit.Command, "refuse", "request", "remote forwarding")
	}
	_ = request.Reply(false, nil)
}

func (c *Connection) open(ctx, dialling context.Context, open ssh.NewChannel) {
	kind := open.ChannelType()
	if kind != "session" && kind != tcpForward && kind != socketForward {
		_ = open.Reject(ssh.UnknownChannelType, "hutch serves only sessions and local forwards")
		return
	}
	if err := c.server.take(c.box.ID); err != nil {
		_ = open.Reject(ssh.ResourceShortage, err.Error())
		return
	}
	c.channels.Go(func() {
		defer c.server.release(c.box.ID)
		switch {
		case c.isCut(ctx):
		case kind == "session":
			c.session(ctx, open)
		default:
			c.forward(ctx, dialling, open)
		}
	})
}

// isCut is true once the connection is being ended for a reason of its own. A
// channel then stays open, or the client would exit before it heard the reason.
func (c *Connection) isCut(ctx context.Context) bool {
	select {
	case <-c.visit.Done:
		return true
	default:
		return ctx.Err() != nil
	}
}

// record adds an event, with pairs of field names and values.
func (c *Connection) record(ctx context.Context, kind audit.Kind, action string, pairs ...string) {
	fields := map[string]string{"credential": "ssh", "client": c.caller.Client, "user": c.user}
	for pair := range slices.Chunk(pairs, 2) {
		fields[pair[0]] = pair[1]
	}
	maps.DeleteFunc(fields, func(_, value string) bool { return value == "" })
	c.server.Audit.Record(ctx, audit.Event{Project: c.box.Project, Sandbox: c.box.ID, Kind: kind, Action: action, Fields: fields})
}

// explain words the failure of a call to the guest. The result is printable.
func explain(err error) string {
	if refusal, ok := errors.AsType[*guestclient.Refusal](err); ok {
		return refusal.Reason
	}
	return "the sandbox did not answer"
}

// awaitDrain waits for a channel's last data to have been passed on.
func awaitDrain(drained <-chan struct{}) {
	select {
	case <-drained:
	case <-time.After(drainWait):
	}
}
