package interpreter

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"time"
)

const (
	// gather is how long an event waits for others to share its packet. A quick
	// cell is answered in one write.
	gather = 15 * time.Millisecond
	// keepalive is the longest silence.
	keepalive = 5 * time.Second
)

// The names of the errors that are hutch's, not a language's.
const (
	restarting    = "ContextRestarting"
	unexpectedEnd = "UnexpectedEndOfExecution"
)

// failure is the error of a run.
type failure struct{ Name, Value, Traceback string }

func (f *failure) Error() string { return f.Value }

type event map[string]any

// stream is the answer to one run: a line of JSON for each event.
type stream struct {
	failed bool

	mu      sync.Mutex
	w       http.ResponseWriter
	encoder *json.Encoder
	timer   *time.Timer
	// unsent says that the timer is set to flush, not to keep the stream alive.
	unsent, closed bool
}

func newStream(w http.ResponseWriter) *stream {
	w.Header().Set("Content-Type", "application/x-ndjson")
	s := &stream{w: w, encoder: json.NewEncoder(w), unsent: true}
	s.encoder.SetEscapeHTML(false)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.timer = time.AfterFunc(gather, s.flush)
	return s
}

func (s *stream) flush() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return
	}
	if !s.unsent {
		_ = s.encoder.Encode(event{"type": "keepalive"})
	}
	s.unsent = false
	if http.NewResponseController(s.w).Flush() == nil {
		s.timer.Reset(keepalive)
	}
}

// send ignores errors: a client that has gone ends the request's context.
func (s *stream) send(e event) {
	s.mu.Lock()
	defer s.mu.Unlock()
	_ = s.encoder.Encode(e)
	if !s.unsent {
		s.unsent = true
		s.timer.Reset(gather)
	}
}

func (s *stream) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	s.timer.Stop()
	_ = s.encoder.Encode(event{"type": "end_of_execution"})
}

func (s *stream) begin(count int) {
	s.send(event{"type": "number_of_executions", "execution_count": count})
}

func (s *stream) print(name, text string) {
	s.send(event{"type": name, "text": text, "timestamp": time.Now().UnixNano()})
}

func (s *stream) notice(text string) { s.print("stderr", "hutch: "+text+"\n") }

// fail sends the run's error. A run has only one, so a later one becomes text.
func (s *stream) fail(f *failure) {
	if s.failed {
		s.notice(f.Name + ": " + f.Value)
		return
	}
	s.failed = true
	s.send(event{"type": "error", "name": f.Name, "value": f.Value, "traceback": f.Traceback})
}

// publish sends the event for a kernel's message, if it has one.
func (s *stream) publish(m message) {
	var content struct {
		Name, Text    string
		Ename, Evalue string
		Traceback     []string
		Data          map[string]json.RawMessage
	}
	if m.content == nil {
		text := fmt.Sprintf("an output of over %d MiB was left out; write it to a file instead", maxMessage>>20)
		if m.kind == "error" {
			s.fail(&failure{Name: "Error", Value: text})
		} else {
			s.notice(text)
		}
		return
	}
	// A field of the wrong type stays empty, and the others are still filled in.
	_ = json.Unmarshal(m.content, &content)
	switch m.kind {
	case "stream":
		if content.Name != "stderr" {
			content.Name = "stdout"
		}
		s.print(content.Name, content.Text)
	case "error":
		s.fail(&failure{content.Ename, withoutColour(content.Evalue), withoutColour(strings.Join(content.Traceback, "\n"))})
	case "execute_result", "display_data", "update_display_data":
		if len(content.Data) > 0 {
			s.send(result(content.Data, m.kind == "execute_result"))
		}
	}
}
