package ingress

import (
	"encoding/json"
	"html/template"
	"math"
	"net/http"
	"strconv"
	"strings"
	"time"
)

// problem is an answer that hutch gives in a sandbox's place.
type problem struct {
	SandboxID  string `json:"sandboxId,omitempty"`
	Message    string `json:"message"`
	Port       uint16 `json:"port,omitempty"`
	Code       int    `json:"code"`
	retryAfter time.Duration
}

// The SDKs choose their error by the words "was not found" and "port is not
// open", so no other 502 may contain them.
func notFound(t target) problem {
	return problem{SandboxID: t.id, Message: "The sandbox was not found", Code: http.StatusBadGateway}
}

func portNotOpen(t target) problem {
	return problem{SandboxID: t.id, Message: "The sandbox is running but port is not open", Port: t.port, Code: http.StatusBadGateway}
}

func badReply(t target) problem {
	return problem{SandboxID: t.id, Message: "The sandbox is running but gave no valid reply", Port: t.port, Code: http.StatusBadGateway}
}

func refuse(w http.ResponseWriter, r *http.Request, code int, message string) {
	problem{Code: code, Message: message}.write(w, r)
}

var problemPage = template.Must(template.New("problem").Parse(`<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta name="color-scheme" content="light dark">
<title>{{.Message}}</title>
<body style="font: 1rem/1.5 system-ui, sans-serif; max-width: 40rem; margin: 20vh auto 0; padding: 0 1rem">
<h1 style="font-size: 1.4rem">{{.Message}}</h1>
<p>Error {{.Code}} from hutch{{with .SandboxID}}, for sandbox <code>{{.}}</code>{{end}}{{with .Port}}, port {{.}}{{end}}.</p>
</html>
`))

// write answers with JSON, or with a page when a person is looking.
func (p problem) write(w http.ResponseWriter, r *http.Request) {
	header := w.Header()
	header.Set("Cache-Control", "no-store")
	header.Set("X-Content-Type-Options", "nosniff")
	if p.retryAfter > 0 {
		header.Set("Retry-After", strconv.Itoa(int(math.Ceil(p.retryAfter.Seconds()))))
	}
	if r.ContentLength != 0 {
		answerBeforeBodyEnds(header, r)
	}
	if strings.HasPrefix(r.Header.Get("Accept"), "text/html") {
		header.Set("Content-Type", "text/html; charset=utf-8")
		w.WriteHeader(p.Code)
		_ = problemPage.Execute(w, p)
		return
	}
	header.Set("Content-Type", "application/json")
	w.WriteHeader(p.Code)
	_ = json.NewEncoder(w).Encode(p)
}

// answerBeforeBodyEnds gives up reuse of an HTTP/1 connection. Otherwise
// net/http would hold the reply back, and swallow the rest of the request's
// body, in order to find the next request.
func answerBeforeBodyEnds(header http.Header, r *http.Request) {
	if r.ProtoMajor == 1 {
		header.Set("Connection", "close")
	}
}
