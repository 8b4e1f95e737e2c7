// Package requestlog gives each HTTP request an id, and logs and times it.
//
// It names a request by its route, never by its path, query or headers, any of
// which may hold a credential.
package requestlog

import (
	"bufio"
	"cmp"
	"context"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/hutchbox/hutch/internal/ids"
	"github.com/hutchbox/hutch/internal/lazyregexp"
)

// Header carries a request's id: in every reply, and in a request if the caller
// or a proxy has given it one.
const Header = "X-Request-Id"

// Entry is what handlers know of a request. It belongs to the goroutine that
// serves it.
type Entry struct {
	ID string
	// Route is one of a fixed set of names. It defaults to the ServeMux pattern.
	Route string
	// Sandbox and Key are ids, if the request names or has one.
	Sandbox, Key string
}

type entryKey struct{}

// From returns the request's entry. Outside Wrap, it is one that nobody reads.
func From(ctx context.Context) *Entry {
	if e, ok := ctx.Value(entryKey{}).(*Entry); ok {
		return e
	}
	return &Entry{}
}

// Observer hears of each request as its reply begins, since a stream's length
// says nothing of the server. status is zero if the request got no reply.
type Observer func(route string, status int, wait time.Duration)

var (
	validID   = lazyregexp.New(`^[\w.:=-]{1,64}$`)
	sandboxID = lazyregexp.New(`^i[a-z2-7]{20}$`)
)

// Wrap logs each request at the debug level when it ends.
func Wrap(next http.Handler, log *slog.Logger, observe Observer) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		x := &exchange{ResponseWriter: w, began: time.Now(), observe: observe}
		if x.ID = r.Header.Get(Header); !validID.MatchString(x.ID) {
			x.ID = ids.Token(6)
		}
		x.request = r.WithContext(context.WithValue(r.Context(), entryKey{}, &x.Entry))
		defer func() {
			x.answer(0) // the handler panicked, as one does to cut a reply
			if log.Enabled(r.Context(), slog.LevelDebug) {
				x.log(log)
			}
		}()
		next.ServeHTTP(x, x.request)
		x.answer(http.StatusOK)
	})
}

// exchange watches for the start of a reply.
type exchange struct {
	http.ResponseWriter
	Entry
	request  *http.Request
	began    time.Time
	observe  Observer
	answered bool
	status   int
}

func (x *exchange) answer(status int) {
	if x.answered {
		return
	}
	x.answered, x.status = true, status
	x.Route = cmp.Or(x.Route, x.request.Pattern, "other")
	if header := x.Header(); header[Header] == nil { // a previewed server may have its own
		header.Set(Header, x.ID)
	}
	x.observe(x.Route, status, time.Since(x.began))
}

func (x *exchange) log(log *slog.Logger) {
	client, _, _ := net.SplitHostPort(x.request.RemoteAddr)
	attrs := []slog.Attr{
		slog.String("id", x.ID), slog.String("route", x.Route), slog.Int("status", x.status),
		slog.Float64("seconds", float64(time.Since(x.began).Microseconds())/1e6), slog.String("client", client),
	}
	// A caller may have put anything in an id's place, such as a key.
	if sandboxID.MatchString(x.Sandbox) {
		attrs = append(attrs, slog.String("sandbox", x.Sandbox))
	}
	if x.Key != "" {
		attrs = append(attrs, slog.String("key", x.Key))
	}
	log.LogAttrs(x.request.Context(), slog.LevelDebug, "request", attrs...)
}

func (x *exchange) WriteHeader(status int) {
	if status >= http.StatusOK || status == http.StatusSwitchingProtocols {
		x.answer(status)
	}
	x.ResponseWriter.WriteHeader(status)
}

func (x *exchange) Write(p []byte) (int, error) {
	x.answer(http.StatusOK)
	return x.ResponseWriter.Write(p)
}

func (x *exchange) Flush() { _ = x.FlushError() }

func (x *exchange) FlushError() error {
	x.answer(http.StatusOK)
	return http.NewResponseController(x.ResponseWriter).Flush()
}

func (x *exchange) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffered, err := http.NewResponseController(x.ResponseWriter).Hijack()
	if err == nil {
		x.answer(http.StatusSwitchingProtocols)
	}
	return conn, buffered, err
}

// Unwrap lets an http.ResponseController set deadlines.
func (x *exchange) Unwrap() http.ResponseWriter { return x.ResponseWriter }
