package api

import (
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"net/http"
	"strconv"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/auth"
	"github.com/hutchbox/hutch/internal/termtext"
)

// call is one request, after its key has been checked.
type call struct {
	w   http.ResponseWriter
	r   *http.Request
	ctx context.Context

	key     auth.Key
	revoked <-chan struct{}

	// body is nil until it has been read.
	body []byte
	// streaming is set once the handler has begun the reply itself.
	streaming bool
}

func (c *call) sandboxID() string { return c.r.PathValue("sandboxID") }

// mayHoldTokens reports whether the caller may be given a token, which would
// let it do more than read.
func (c *call) mayHoldTokens() bool { return use.met(c.key) }

// setNextPage names the page after this one, if there is one.
func (c *call) setNextPage(cursor string) {
	if cursor != "" {
		c.w.Header().Set(apiv1.NextTokenHeader, cursor)
	}
}

// reply is a status and a body, which is encoded already or absent.
type reply struct {
	status int
	body   []byte
}

var noContent = reply{status: http.StatusNoContent}

func success(body any) reply { return reply{http.StatusOK, encode(body)} }

func created(body any) reply { return reply{http.StatusCreated, encode(body)} }

// encode writes a nil list as [] and a nil map as {}, which the SDKs require.
// The text is safe on a terminal, whatever a guest put in it.
func encode(v any) []byte {
	text, err := json.Marshal(v, json.Deterministic(true), jsontext.AllowInvalidUTF8(true))
	if err != nil {
		panic(err) // Every wire type can be encoded.
	}
	return append(termtext.JSON(text), '\n')
}

func (a reply) write(w http.ResponseWriter) {
	if len(a.body) > 0 {
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set("Content-Length", strconv.Itoa(len(a.body)))
	}
	w.WriteHeader(a.status)
	_, _ = w.Write(a.body) // The caller has gone.
}

// convert returns f of each item.
func convert[From, To any](items []From, f func(From) To) []To {
	converted := make([]To, len(items))
	for i, item := range items {
		converted[i] = f(item)
	}
	return converted
}
