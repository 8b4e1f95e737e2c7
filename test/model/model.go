// Package model is a scripted stand-in for a language model's server, so that
// tests can drive real agents. It speaks Anthropic's Messages, OpenAI's Responses
// and Chat Completions, and Gemini's generateContent, whole or streamed.
//
//	m := model.New(model.Steps(model.Use("shell", map[string]any{"command": "ls"}), model.Say("done")))
//	server := httptest.NewServer(m)
package model

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/klauspost/compress/zstd"
)

// Turn is one reply of the model: a call of Tool if that is set, or else Text.
type Turn struct {
	Text, Tool string
	// Input is the tool's arguments. To Responses, a string is the raw input of
	// a custom tool.
	Input any
}

// Say is a turn that ends the conversation.
func Say(text string) Turn { return Turn{Text: text} }

// Use is a turn that calls a tool.
func Use(tool string, input any) Turn { return Turn{Tool: tool, Input: input} }

// Request is what an agent sent.
type Request struct {
	Method, Path string
	Header       http.Header
	Body         string
	// Tools names the tools on offer, and Results holds the output of each call
	// so far, in order.
	Tools, Results []string
}

// Script chooses the reply to a request. It may be called concurrently.
type Script func(Request) Turn

// Steps plays one turn for each tool result that the conversation holds, and
// repeats the last. A request that offers no tool, such as for a title, gets "ok".
func Steps(turns ...Turn) Script {
	return func(r Request) Turn {
		if len(r.Tools) == 0 {
			return Say("ok")
		}
		return turns[min(len(r.Results), len(turns)-1)]
	}
}

// Server is an http.Handler. It goes by the end of a path, so any base URL does.
type Server struct {
	script Script

	mu       sync.Mutex
	requests []Request
}

// New returns a server that follows script.
func New(script Script) *Server { return &Server{script: script} }

// Requests returns every request so far, those for unknown paths too.
func (s *Server) Requests() []Request {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.requests)
}

// Results returns the tool results of the longest conversation so far.
func (s *Server) Results() (results []string) {
	for _, r := range s.Requests() {
		if len(r.Results) >= len(results) {
			results = r.Results
		}
	}
	return results
}

// dialect is one vendor's API.
type dialect struct {
	read  func(body node) (tools, results []string)
	write func(w reply, turn Turn)
}

var dialects = map[string]dialect{
	"/messages":              {readMessages, writeMessages},
	"/responses":             {readResponses, writeResponses},
	"/chat/completions":      {readChat, writeChat},
	":generateContent":       {readGemini, writeGemini},
	":streamGenerateContent": {readGemini, writeGemini},
}

func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	text := readBody(r)
	request := Request{Method: r.Method, Path: r.URL.Path, Header: r.Header, Body: string(text)}
	var body node
	var found dialect
	for ending, d := range dialects {
		if strings.HasSuffix(r.URL.Path, ending) && json.Unmarshal(text, &body.value) == nil {
			found = d
			request.Tools, request.Results = d.read(body)
		}
	}
	s.mu.Lock()
	s.requests = append(s.requests, request)
	id := fmt.Sprint(len(s.requests))
	s.mu.Unlock()

	switch {
	case found.write != nil:
		streamed := body.at("stream").value == true || strings.Contains(r.URL.Path, ":stream")
		found.write(reply{w, id, body.at("model").text(), streamed}, s.script(request))
	case r.Header.Get("Upgrade") != "":
		http.Error(w, "use plain HTTP", http.StatusUpgradeRequired)
	default:
		http.NotFound(w, r)
	}
}

// readBody undoes the compression that Codex uses.
func readBody(r *http.Request) []byte {
	text, _ := io.ReadAll(r.Body)
	if r.Header.Get("Content-Encoding") == "zstd" {
		decoder, _ := zstd.NewReader(nil)
		defer decoder.Close()
		text, _ = decoder.DecodeAll(text, nil)
	}
	return text
}

type object = map[string]any

type reply struct {
	w         http.ResponseWriter
	id, model string
	streamed  bool
}

func (r reply) whole(body object) {
	r.w.Header().Set("Content-Type", "application/json")
	_, _ = io.WriteString(r.w, encode(body))
}

// event sends one server-sent event, named for its type if it has one.
func (r reply) event(data object) {
	r.w.Header().Set("Content-Type", "text/event-stream")
	if name, ok := data["type"]; ok {
		fmt.Fprintf(r.w, "event: %s\n", name)
	}
	fmt.Fprintf(r.w, "data: %s\n\n", encode(data))
	_ = http.NewResponseController(r.w).Flush()
}

func encode(value any) string {
	text, err := json.Marshal(value)
	if err != nil {
		panic(err)
	}
	return string(text)
}

// node is a part of a JSON document. What is missing is empty.
type node struct{ value any }

func (n node) at(key string) node {
	fields, _ := n.value.(object)
	return node{fields[key]}
}

func (n node) list() (items []node) {
	values, _ := n.value.([]any)
	for _, value := range values {
		items = append(items, node{value})
	}
	return items
}

// text is a string, the text of a list of parts, or else JSON.
func (n node) text() string {
	switch value := n.value.(type) {
	case nil:
		return ""
	case string:
		return value
	case []any:
		var joined strings.Builder
		for _, part := range n.list() {
			joined.WriteString(part.at("text").text())
		}
		return joined.String()
	}
	return encode(n.value)
}
