package client

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"

	"connectrpc.com/connect"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/guestapi/processpb"
)

// maxMessage bounds each message about a process, at twice the guest's largest
// piece of output. An error's JSON can decode to a hundred times its size.
const maxMessage = 512 << 10

// Sandbox reaches the daemon inside one sandbox.
type Sandbox struct {
	ID        string
	client    *Client
	token     string
	processes processpb.ProcessClient
}

// Sandbox returns the sandbox that has this id and access token.
func (c *Client) Sandbox(id, token string) *Sandbox {
	s := &Sandbox{ID: id, client: c, token: token}
	s.processes = s.processesAs("")
	return s
}

// EndedError reports that a sandbox is gone.
type EndedError struct{ ID, Reason string }

// Ended returns the error for a sandbox in the state "ended".
func Ended(detail apiv1.SandboxDetail) *EndedError {
	return &EndedError{ID: detail.SandboxID, Reason: detail.EndReason}
}

func (e *EndedError) Error() string {
	text := fmt.Sprintf("sandbox %s has ended (%s)", e.ID, e.Reason)
	switch e.Reason {
	case "timeout":
		return text + "; give the next a longer --timeout"
	case "out of memory":
		return text + "; give the next more --memory"
	default:
		return text
	}
}

func (s *Sandbox) route(req *http.Request) {
	req.Header.Set("E2b-Sandbox-Id", s.ID)
	req.Header.Set("E2b-Sandbox-Port", strconv.Itoa(guestapi.DaemonPort))
	req.Header.Set("X-Access-Token", s.token)
}

func (s *Sandbox) processesAs(user string) processpb.ProcessClient {
	send := doer(func(req *http.Request) (*http.Response, error) {
		s.route(req)
		if user != "" {
			req.SetBasicAuth(user, "")
		}
		return s.client.http.Do(req)
	})
	return processpb.NewProcessClient(send, s.client.url,
		connect.WithReadMaxBytes(maxMessage), connect.WithAcceptCompression("gzip", nil, nil))
}

// Path names a file or directory in a sandbox. User, if set, is who owns what is
// written, and whose home a relative name starts from.
type Path struct{ Name, User string }

const archiveRoute = "/hutch/v1/archive"

// ReadFile streams one file's content.
func (s *Sandbox) ReadFile(ctx context.Context, path Path) (io.ReadCloser, error) {
	return s.read(ctx, "/files", path)
}

// WriteFile replaces one file's content.
func (s *Sandbox) WriteFile(ctx context.Context, path Path, content io.Reader) error {
	return Done(s.transfer(ctx, http.MethodPost, "/files", path, content))
}

// ReadArchive streams a file or tree in the form of package tarcopy.
func (s *Sandbox) ReadArchive(ctx context.Context, path Path) (io.ReadCloser, error) {
	return s.read(ctx, archiveRoute, path)
}

// WriteArchive unpacks a stream of package tarcopy at path.
func (s *Sandbox) WriteArchive(ctx context.Context, path Path, archive io.Reader) error {
	return Done(s.transfer(ctx, http.MethodPut, archiveRoute, path, archive))
}

func (s *Sandbox) read(ctx context.Context, route string, path Path) (io.ReadCloser, error) {
	resp, err := s.transfer(ctx, http.MethodGet, route, path, nil) //nolint:bodyclose // the caller closes it
	if err != nil {
		return nil, err
	}
	return &download{ReadCloser: resp.Body, resp: resp}, nil
}

func (s *Sandbox) transfer(ctx context.Context, method, route string, path Path, body io.Reader) (*http.Response, error) {
	query := url.Values{"path": {path.Name}}
	if path.User != "" {
		query.Set("username", path.User)
	}
	if body != nil {
		body = io.NopCloser(body)
	}
	req, err := http.NewRequestWithContext(ctx, method, s.client.url+route+"?"+query.Encode(), body)
	if err != nil {
		return nil, err
	}
	s.route(req)
	if body != nil {
		req.Header.Set("Content-Type", "application/octet-stream")
	}
	return s.client.do(req)
}

// download turns a failure that the guest reports after the body into an error.
type download struct {
	io.ReadCloser
	resp *http.Response
}

func (d *download) Read(p []byte) (int, error) {
	n, err := d.ReadCloser.Read(p)
	if errors.Is(err, io.EOF) {
		if failure := d.resp.Trailer.Get("Hutch-Error"); failure != "" {
			err = errors.New(failure)
		}
	}
	return n, err
}
