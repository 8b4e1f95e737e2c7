package harness

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
)

// Object is a JSON object.
type Object = map[string]any

// Reply is a whole HTTP response.
type Reply struct {
	Status int
	Header http.Header
	Body   []byte
}

func (r Reply) String() string { return fmt.Sprintf("%d %.2000s", r.Status, r.Body) }

// Want fails t unless the reply has that status and holds each of the texts.
func (r Reply) Want(t T, status int, texts ...string) Reply {
	t.Helper()
	if r.Status != status {
		t.Fatalf("want status %d, got %v", status, r)
	}
	for _, text := range texts {
		if !bytes.Contains(r.Body, []byte(text)) {
			t.Fatalf("want %q in the reply, got %v", text, r)
		}
	}
	return r
}

// Decode reads the body as JSON.
func (r Reply) Decode(t T, into any) {
	t.Helper()
	if err := json.Unmarshal(r.Body, into); err != nil {
		t.Fatalf("%v in %v", err, r)
	}
}

// Request builds a request with the admin key. A body that is a string, []byte
// or io.Reader is sent as it is, and any other but nil as JSON. headers are
// pairs of name and value; an empty value removes the header.
func (s *Server) Request(method, path string, body any, headers ...string) (*http.Request, error) {
	var reader io.Reader
	switch body := body.(type) {
	case nil:
	case string:
		reader = strings.NewReader(body)
	case []byte:
		reader = bytes.NewReader(body)
	case io.Reader:
		reader = body
	default:
		text, err := json.Marshal(body)
		if err != nil {
			return nil, err
		}
		reader = bytes.NewReader(text)
	}
	request, err := http.NewRequest(method, s.URL+path, reader)
	if err != nil {
		return nil, err
	}
	request.Header.Set("X-API-Key", s.Key)
	if body != nil {
		request.Header.Set("Content-Type", "application/json")
	}
	for ; len(headers) > 0; headers = headers[2:] {
		switch name, value := headers[0], headers[1]; {
		case name == "Host":
			request.Host = value
		case value == "":
			request.Header.Del(name)
		default:
			request.Header.Set(name, value)
		}
	}
	return request, nil
}

// Try sends a Request. Unlike Call, it suits goroutines and dead servers.
func (s *Server) Try(method, path string, body any, headers ...string) (Reply, error) {
	request, err := s.Request(method, path, body, headers...)
	if err != nil {
		return Reply{}, err
	}
	response, err := s.Client.Do(request)
	if err != nil {
		return Reply{}, err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	return Reply{response.StatusCode, response.Header, text}, err
}

// Call sends a Request, and fails t if there is no reply.
func (s *Server) Call(t T, method, path string, body any, headers ...string) Reply {
	t.Helper()
	reply, err := s.Try(method, path, body, headers...)
	must(t, err)
	return reply
}
