package mcp

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/audit"
	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/ids"
)

const (
	// sessionLabel is the metadata key by which a restarted server finds a session's sandbox.
	sessionLabel = "mcp.session"
	// idBytes is the randomness in a session's id.
	idBytes = 16
	// bodyPatience bounds the arrival of a request's body.
	bodyPatience = time.Minute
)

// labelOf names a session without giving its id away, and binds it to a key.
func labelOf(keyID, sessionID string) string {
	return fmt.Sprintf("%.16x", sha256.Sum256([]byte(keyID+" "+sessionID)))
}

// hosted is a session over HTTP.
type hosted struct {
	*session
	who      caller
	label    string
	end      context.CancelCauseFunc
	protocol *sdk.Server
	// transport knows this session alone.
	transport *sdk.StreamableHTTPHandler
	pipes     *pipes

	// begun is closed once unusable is set, and gone once nothing is left.
	begun, gone chan struct{}
	unusable    error

	// Handler.mu guards these.
	requests int
	lastUsed time.Time
}

// host returns a session with that id, or a new one. It starts nothing.
func (h *Handler) host(r *http.Request, who caller, id string) (*hosted, error) {
	request, err := requestFrom(r.URL.RawQuery)
	if err != nil {
		return nil, refuse(http.StatusBadRequest, "%v", err)
	}
	if id = cmp.Or(id, ids.Token(idBytes)); len(id) != 2*idBytes {
		return nil, errNoSession
	}
	s := &hosted{who: who, label: labelOf(who.ID, id), pipes: newPipes(r.RemoteAddr), begun: make(chan struct{}), gone: make(chan struct{})}
	request.Metadata[sessionLabel] = s.label
	api, err := client.New(client.Target{URL: "http://localhost", Key: who.text, Dial: s.pipes.dial})
	if err != nil {
		return nil, err
	}
	secure := r.TLS != nil || r.Header.Get("X-Forwarded-Proto") == "https"
	var life context.Context
	life, s.end = context.WithCancelCause(h.open)
	s.session = newSession(life, Options{
		API: api, Request: request, Idle: h.IdleTimeout, MaxTimeout: h.MaxTimeout,
		PreviewURL: func(port int, sandboxID, domain string) (string, error) {
			// A domain has no port only if callers use 443.
			if secure && !strings.HasPrefix(domain, "localhost:") || !strings.Contains(domain, ":") {
				return fmt.Sprintf("https://%d-%s.%s/", port, sandboxID, domain), nil
			}
			return fmt.Sprintf("http://%d-%s.%s/", port, sandboxID, domain), nil
		},
		Discard: func(ctx context.Context, sandboxID string) error {
			return h.Discard(audit.WithKey(ctx, who.ID), who.Project, sandboxID)
		},
	})
	s.protocol = s.server(func() string { return id })
	s.transport = sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server { return s.protocol }, &sdk.StreamableHTTPOptions{
		MaxRequestBodyBytes: maxMessage,
		// Package ingress checks Host, and knows the names of a proxy on loopback.
		DisableLocalhostProtection: true,
	})
	return s, nil
}

// serveAPI answers the session's own calls until stop is called.
func (s *hosted) serveAPI(handler http.Handler) (stop func()) {
	server := &http.Server{Handler: handler, IdleTimeout: time.Minute}
	go func() { _ = server.Serve(s.pipes) }()
	return func() {
		_ = server.Close()
		_ = s.pipes.Close()
	}
}

func (s *hosted) post(w http.ResponseWriter, r *http.Request) {
	control := http.NewResponseController(w)
	if r.ContentLength != 0 {
		_ = control.SetReadDeadline(time.Now().Add(bodyPatience))
		r.Body = &timedBody{ReadCloser: r.Body, control: control}
	}
	// A client that reads nothing must not hold up the session's end.
	cutOff := make(chan struct{})
	spare := context.AfterFunc(s.life, func() {
		defer close(cutOff)
		_ = control.SetWriteDeadline(time.Now().Add(2 * grace))
	})
	s.transport.ServeHTTP(w, r)
	if !spare() {
		<-cutOff
	}
}

// timedBody lifts the read deadline at its end, so that the call may take its time.
type timedBody struct {
	io.ReadCloser
	control *http.ResponseController
}

func (b *timedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if errors.Is(err, io.EOF) {
		_ = b.control.SetReadDeadline(time.Time{})
	}
	return n, err
}

func (s *hosted) connected() bool {
	for range s.protocol.Sessions() {
		return true
	}
	return false
}

// unused reports that the session has never had a sandbox.
func (s *hosted) unused() bool {
	select {
	case s.turn <- struct{}{}:
		defer func() { <-s.turn }()
		return !s.made
	default:
		return false
	}
}

// recall takes up a session that an earlier server left, if its sandbox lives.
func (s *hosted) recall(r *http.Request) error {
	found, err := client.Pages[apiv1.SandboxDetail](func(token *string) (*http.Response, error) {
		return s.API.ListAllSandboxes(s.life, &apiv1.ListAllSandboxesParams{
			Metadata: new(sessionLabel + "=" + s.label), State: new("running,paused,ended"), NextToken: token,
		})
	})
	if err != nil {
		return err
	}
	bearers := map[string]int{}
	for _, box := range found {
		bearers[box.Metadata[madeLabel]]++
	}
	// A person's fork has its parent's labels, and must not be taken for it.
	at := slices.IndexFunc(found, func(box apiv1.SandboxDetail) bool {
		return box.State != "ended" && bearers[box.Metadata[madeLabel]] == 1
	})
	if at < 0 {
		return errNoSession
	}
	box, err := client.Decode[apiv1.SandboxDetail](s.API.GetSandbox(s.life, found[at].SandboxID))
	if err != nil {
		return err
	}
	if err := s.greet(r.Header.Get("Mcp-Protocol-Version")); err != nil {
		return err
	}
	return s.inTurn(context.Background(), func() error {
		s.adopt(box.SandboxID, box.EnvdAccessToken, box.Domain)
		return nil
	})
}

// greet repeats the handshake that the client had with the earlier server.
func (s *hosted) greet(version string) error {
	hello := fmt.Sprintf(`{"jsonrpc":"2.0","id":0,"method":"initialize","params":{"protocolVersion":%.20q,"capabilities":{},"clientInfo":{"name":"recalled","version":"0"}}}`,
		cmp.Or(version, "2025-03-26"))
	request, err := http.NewRequestWithContext(s.life, http.MethodPost, Path, strings.NewReader(hello))
	if err != nil {
		return err
	}
	request.Header = http.Header{"Content-Type": {"application/json"}, "Accept": {"application/json, text/event-stream"}}
	if s.transport.ServeHTTP(unheard{}, request); !s.connected() {
		return errNoSession
	}
	return nil
}

// unheard is a reply that nobody reads.
type unheard http.Header

func (u unheard) Header() http.Header       { return http.Header(u) }
func (unheard) Write(p []byte) (int, error) { return len(p), nil }
func (unheard) WriteHeader(int)             {}

// disconnect waits for the session's calls, which its end has stopped.
func (s *hosted) disconnect() {
	for connection := range s.protocol.Sessions() {
		_ = connection.Close()
	}
}

// close follows the session's end.
func (s *hosted) close() error {
	s.disconnect()
	if errors.Is(context.Cause(s.life), errStopping) {
		return nil
	}
	ctx := context.Background()
	return s.inTurn(ctx, func() error { return s.discard(ctx) })
}
