package harness

import (
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/url"
)

// Sandbox is a handle on one sandbox. It speaks the wire protocol by itself, so
// that a test does not lean on the code that it checks.
type Sandbox struct {
	ID           string  `json:"sandboxID"`
	AccessToken  string  `json:"envdAccessToken"`
	TrafficToken string  `json:"trafficAccessToken"`
	Server       *Server `json:"-"`
}

// TryCreate creates a sandbox from base that lasts ten minutes. fields, which
// may be nil, are laid over that request.
func (s *Server) TryCreate(fields Object) (*Sandbox, error) {
	body := Object{"templateID": "base", "timeout": 600}
	maps.Copy(body, fields)
	reply, err := s.Try(http.MethodPost, "/v2/sandboxes", body)
	if err != nil {
		return nil, err
	}
	if reply.Status != http.StatusCreated {
		return nil, fmt.Errorf("create: %v", reply)
	}
	box := &Sandbox{Server: s}
	return box, json.Unmarshal(reply.Body, box)
}

// Create is TryCreate for a sandbox that is killed when t ends.
func (s *Server) Create(t T, fields Object) *Sandbox {
	t.Helper()
	box, err := s.TryCreate(fields)
	must(t, err)
	t.Cleanup(func() { _, _ = s.Try(http.MethodDelete, box.Path(), nil) })
	return box
}

// Path is the sandbox's route in the control API.
func (b *Sandbox) Path() string { return "/sandboxes/" + b.ID }

// Kill ends the sandbox.
func (b *Sandbox) Kill(t T) {
	t.Helper()
	b.Server.Call(t, http.MethodDelete, b.Path(), nil).Want(t, http.StatusNoContent)
}

// Pause pauses the sandbox with its memory.
func (b *Sandbox) Pause(t T) {
	t.Helper()
	b.Server.Call(t, http.MethodPost, b.Path()+"/pause", Object{}).Want(t, http.StatusNoContent)
}

// Connect resumes the sandbox if it is paused, and reports whether it was.
func (b *Sandbox) Connect(t T) (resumed bool) {
	t.Helper()
	reply := b.Server.Call(t, http.MethodPost, "/v2"+b.Path()+"/connect", Object{"timeout": 600})
	if reply.Status != http.StatusOK {
		reply.Want(t, http.StatusCreated)
	}
	return reply.Status == http.StatusCreated
}

// Headers route a request to the sandbox's daemon. extra are appended.
func (b *Sandbox) Headers(extra ...string) []string {
	return append([]string{"X-API-Key", "", "E2b-Sandbox-Id", b.ID, "E2b-Sandbox-Port", "49983", "X-Access-Token", b.AccessToken}, extra...)
}

// Call is Server.Call, sent to the sandbox's daemon.
func (b *Sandbox) Call(t T, method, path string, body any, headers ...string) Reply {
	t.Helper()
	return b.Server.Call(t, method, path, body, b.Headers(headers...)...)
}

// WriteFile uploads contents: a string, []byte or io.Reader.
func (b *Sandbox) WriteFile(t T, path string, contents any) {
	t.Helper()
	b.Call(t, http.MethodPost, "/files?path="+url.QueryEscape(path), contents, "Content-Type", "application/octet-stream").Want(t, http.StatusOK)
}

// ReadFile downloads a file.
func (b *Sandbox) ReadFile(t T, path string) string {
	t.Helper()
	return string(b.Call(t, http.MethodGet, "/files?path="+url.QueryEscape(path), nil).Want(t, http.StatusOK).Body)
}

// Run runs script as the SDKs do: in a login shell, as the default user.
func (b *Sandbox) Run(t T, script string) Result {
	t.Helper()
	return b.RunAs(t, "", script)
}

// RunAs is Run as another user.
func (b *Sandbox) RunAs(t T, user, script string) Result {
	t.Helper()
	result, err := b.TryRun(user, script)
	must(t, err)
	return result
}

// TryRun is RunAs for goroutines, and for sandboxes that may be gone.
func (b *Sandbox) TryRun(user, script string) (Result, error) {
	start, _ := json.Marshal(Object{"process": Object{"cmd": "/bin/bash", "args": []string{"-l", "-c", script}}, "stdin": false})
	frame := append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(start))), start...)
	headers := b.Headers("Content-Type", "application/connect+json", "Connect-Protocol-Version", "1")
	if user != "" {
		headers = append(headers, "Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(user+":")))
	}
	reply, err := b.Server.Try(http.MethodPost, "/process.Process/Start", frame, headers...)
	if err != nil {
		return Result{}, err
	}
	if reply.Status != http.StatusOK {
		return Result{}, fmt.Errorf("starting %q: %v", script, reply)
	}
	return decodeEvents(reply.Body)
}

func decodeEvents(stream []byte) (Result, error) {
	const header = 5
	var stdout, stderr []byte
	for len(stream) >= header {
		end := min(len(stream), header+int(binary.BigEndian.Uint32(stream[1:])))
		var message struct {
			Error *struct{ Code, Message string }
			Event struct {
				Data struct{ Stdout, Stderr []byte }
				End  *struct{ ExitCode int }
			}
		}
		if err := json.Unmarshal(stream[header:end], &message); err != nil {
			return Result{}, err
		}
		if message.Error != nil {
			return Result{}, fmt.Errorf("%s: %s", message.Error.Code, message.Error.Message)
		}
		stdout, stderr = append(stdout, message.Event.Data.Stdout...), append(stderr, message.Event.Data.Stderr...)
		if message.Event.End != nil {
			return Result{string(stdout), string(stderr), message.Event.End.ExitCode}, nil
		}
		stream = stream[end:]
	}
	return Result{}, fmt.Errorf("the stream ended before the command did\nstdout: %s\nstderr: %s", stdout, stderr)
}
