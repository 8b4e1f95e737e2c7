// Package mcp offers a model one sandbox as Model Context Protocol tools, on
// standard input and output or over streamable HTTP.
//
// It is a client of the API and holds its caller's key, so roles, projects,
// quotas and the audit log apply to it as to any other. What a sandbox is made
// of, its network policy included, is fixed before a session begins: no tool
// takes an argument that reaches it.
package mcp

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"strings"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/version"
)

const (
	// maxMessage bounds one message from a client.
	maxMessage = sdk.DefaultMaxLineLength
	// maxCalls bounds a session's tool calls that are under way.
	maxCalls = 16
	// progressEvery is how often a client that asked hears that a call goes on.
	progressEvery = 5 * time.Second
)

// Options say what a session's sandboxes are.
type Options struct {
	API *client.Client
	// Request makes each sandbox. With no TemplateID it gets the code
	// interpreter's if that is built, or else base.
	Request apiv1.NewSandbox
	// Prepare, if set, finishes a sandbox each time it has booted.
	Prepare func(context.Context, *client.Sandbox) error
	// Idle, if set, is how long a sandbox outlives the session's last tool call.
	// MaxTimeout is the longest timeout that the server grants.
	Idle, MaxTimeout time.Duration
	// PreviewURL returns where a person finds a port of a sandbox in that domain.
	PreviewURL func(port int, sandboxID, domain string) (string, error)
	// Discard ends a sandbox and deletes the session's snapshots of it. It must
	// work when the key no longer does.
	Discard func(ctx context.Context, sandboxID string) error
	// Explain, if set, rewords the reason that a sandbox could not be made.
	Explain func(error) error
}

// ServeStdio serves one session on standard input and output, until the client
// closes the input or ctx ends. It leaves the last sandbox to its caller.
func ServeStdio(ctx context.Context, o Options) error {
	err := newSession(ctx, o).server(nil).Run(ctx, &sdk.StdioTransport{MaxLineLength: maxMessage})
	if err != nil && ctx.Err() == nil {
		return fmt.Errorf("the MCP session failed: %w; the client must send one JSON-RPC message of up to %d MiB on each line", err, maxMessage>>20)
	}
	return nil
}

// schemas spares each new session the work of deriving the tools' schemas.
var schemas = sdk.NewSchemaCache()

// server returns the protocol's server for this session alone.
func (s *session) server(id func() string) *sdk.Server {
	server := sdk.NewServer(&sdk.Implementation{Name: "hutch", Version: version.Current().Version}, &sdk.ServerOptions{
		Instructions: instructions(s.Request),
		Capabilities: &sdk.ServerCapabilities{Tools: &sdk.ToolCapabilities{}},
		SchemaCache:  schemas,
		GetSessionID: id,
	})
	s.addTools(server)
	return server
}

// instructions tell a model what it has. They name secrets' variables and hosts, never values.
func instructions(request apiv1.NewSandbox) string {
	lines := []string{"These tools work in one disposable Linux sandbox, which the first call makes. " +
		"Its files and processes last between calls, and are deleted when the session ends. It is not the user's machine."}
	say := func(format string, args ...any) { lines = append(lines, fmt.Sprintf(format, args...)) }
	allowed := "no host"
	if request.Network != nil && len(request.Network.AllowOut) > 0 {
		allowed = "only " + shorten(strings.Join(request.Network.AllowOut, ", "), 2000)
	}
	switch request.Metadata["hutch.egress"] {
	case "closed":
		say("It can reach %s. No tool changes that; if you need another host, tell the user.", allowed)
	case "ask":
		say("It can reach %s by itself. A request to another waits for a person's approval.", allowed)
	default:
		say("It can reach public hosts.")
	}
	if secrets := request.Metadata["hutch.secrets"]; secrets != "" {
		say("Each of these variables holds a placeholder, which works as the credential for its host: %s.", strings.ReplaceAll(secrets, "\n", ", "))
	}
	if mounts := request.Metadata["hutch.mounts"]; mounts != "" {
		say("These folders of the host are mounted, as HOST:SANDBOX:ACCESS: %s. Writes to an rw one change the user's real files, and no rollback undoes them.", mounts)
	}
	return strings.Join(lines, "\n")
}

// add registers a tool. Its call ends with the session, and its error is cut
// like any output, since it may hold a guest's text.
func add[In any](s *session, server *sdk.Server, tool *sdk.Tool, run func(context.Context, In) (*reply, error)) {
	sdk.AddTool(server, tool, func(ctx context.Context, request *sdk.CallToolRequest, in In) (*sdk.CallToolResult, any, error) {
		select {
		case s.calls <- struct{}{}:
			defer func() { <-s.calls }()
		default:
			return nil, nil, fmt.Errorf("%d calls are already under way; wait for one to finish", maxCalls)
		}
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(s.life, cancel)()
		if token := request.Params.GetProgressToken(); token != nil {
			go reportProgress(ctx, request.Session, token)
		}
		answer, err := guarded(func() (*reply, error) { return run(ctx, in) })
		if err != nil && s.life.Err() != nil {
			err = errors.New("the call was stopped, because the session is ending or the server is stopping")
		}
		if err != nil {
			return nil, nil, errors.New(shorten(plain([]byte(err.Error())), maxError))
		}
		return answer.result(), nil, nil
	})
}

// guarded does for a tool what net/http does for a handler. The SDK gives each
// call a goroutine, where a panic would end the server.
func guarded(run func() (*reply, error)) (answer *reply, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			slog.Error("an MCP tool panicked", "cause", cause, "stack", string(debug.Stack()))
			err = errors.New("hutch failed; its log has the cause")
		}
	}()
	return run()
}

func reportProgress(ctx context.Context, to *sdk.ServerSession, token any) {
	for began := time.Now(); ; {
		select {
		case <-ctx.Done():
			return
		case <-time.After(progressEvery):
			_ = to.NotifyProgress(ctx, &sdk.ProgressNotificationParams{ProgressToken: token, Progress: time.Since(began).Seconds(), Message: "running"})
		}
	}
}
