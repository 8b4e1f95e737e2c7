package interpreter

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
)

// maxRequest bounds a request's body, and so a cell's code.
const maxRequest = 16 << 20

// Handler returns the API. Its errors are plain text.
func (s *Service) Handler() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /health", func(w http.ResponseWriter, _ *http.Request) { reply(w, "OK") })
	mux.HandleFunc("POST /execute", s.serveExecute)
	mux.HandleFunc("POST /contexts", s.serveCreate)
	mux.HandleFunc("GET /contexts", func(w http.ResponseWriter, _ *http.Request) { reply(w, s.list()) })
	mux.HandleFunc("POST /contexts/{id}/restart", s.serveRestart)
	mux.HandleFunc("DELETE /contexts/{id}", func(w http.ResponseWriter, r *http.Request) {
		if found := s.find(w, r.PathValue("id")); found != nil {
			s.remove(found)
		}
	})
	return mux
}

func (s *Service) serveExecute(w http.ResponseWriter, r *http.Request) {
	var request struct {
		Code     *string           `json:"code"`
		Context  string            `json:"context_id"`
		Language string            `json:"language"`
		Env      map[string]string `json:"env_vars"`
	}
	if !decode(w, r, &request) {
		return
	}
	language, err := languageNamed(request.Language)
	switch {
	case request.Code == nil:
		err = errors.New("code is missing")
	case request.Context != "" && request.Language != "":
		err = errors.New("give either context_id or language, not both")
	}
	for name, value := range request.Env {
		if name == "" || strings.ContainsAny(name, "=\x00") || strings.ContainsRune(value, 0) {
			err = fmt.Errorf("variable %.100q is invalid: it needs a name without \"=\", and may hold no NUL byte", name)
		}
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	var in *session
	if request.Context == "" {
		in = s.defaultSession(language)
	} else if in = s.find(w, request.Context); in == nil {
		return
	}
	out := newStream(w)
	defer out.close()
	// R and bash would trip over what Windows editors add.
	code := strings.ReplaceAll(strings.TrimPrefix(*request.Code, "\ufeff"), "\r\n", "\n")
	in.run(r.Context(), code, request.Env, out)
}

func (s *Service) serveCreate(w http.ResponseWriter, r *http.Request) {
	var request struct{ Language, Cwd string }
	if !decode(w, r, &request) {
		return
	}
	language, err := languageNamed(request.Language)
	cwd := filepath.Clean(request.Cwd)
	if !filepath.IsAbs(cwd) {
		cwd = filepath.Join(s.cwd, cwd)
	}
	if info, statErr := os.Stat(cwd); statErr != nil || !info.IsDir() {
		err = fmt.Errorf("cwd %.200q does not exist or is not a directory", cwd)
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	switch made, err := s.create(r.Context(), language, cwd); {
	case errors.Is(err, errTooManySessions):
		http.Error(w, err.Error(), http.StatusTooManyRequests)
	case err != nil:
		http.Error(w, err.Error(), http.StatusInternalServerError)
	default:
		reply(w, made)
	}
}

func (s *Service) serveRestart(w http.ResponseWriter, r *http.Request) {
	found := s.find(w, r.PathValue("id"))
	if found == nil {
		return
	}
	found.stop(&failure{Name: restarting, Value: "the context was restarted while this cell ran"}, false)
	if err := found.warm(r.Context()); err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
	}
}

// find returns nil if it has answered the request.
func (s *Service) find(w http.ResponseWriter, id string) *session {
	for _, found := range s.list() {
		if found.ID == id {
			return found
		}
	}
	http.Error(w, fmt.Sprintf("context %.100q was not found", id), http.StatusNotFound)
	return nil
}

// decode returns false if it has answered the request. It reads the body to its
// end, after which the server notices a client that hangs up.
func decode(w http.ResponseWriter, r *http.Request, into any) bool {
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxRequest))
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		http.Error(w, fmt.Sprintf("the request is over %d MiB; upload large data as a file", maxRequest>>20), http.StatusRequestEntityTooLarge)
		return false
	}
	if body = bytes.TrimPrefix(body, []byte("\ufeff")); err == nil && len(body) > 0 {
		err = json.Unmarshal(body, into)
	}
	if err != nil {
		http.Error(w, "the request is not the JSON that this route takes: "+err.Error(), http.StatusBadRequest)
	}
	return err == nil
}

func reply(w http.ResponseWriter, value any) {
	w.Header().Set("Content-Type", "application/json")
	if text, err := json.Marshal(value); err == nil {
		_, _ = w.Write(text)
	}
}
