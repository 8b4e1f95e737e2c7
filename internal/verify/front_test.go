package verify

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/spf13/pflag"
	"google.golang.org/protobuf/proto"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/guestapi/processpb"
	"github.com/hutchbox/hutch/internal/runtime/container/keeper"
	"github.com/hutchbox/hutch/internal/runtime/container/protocol"
	"github.com/hutchbox/hutch/internal/server"
	"github.com/hutchbox/hutch/internal/template"
	"github.com/hutchbox/hutch/test/harness"
)

func TestMain(m *testing.M) {
	// The container tier runs the program that holds the server as its keeper.
	if os.Args[0] == protocol.Program {
		log.Fatal(keeper.Main())
	}
	harness.Main(m.Run)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// startRig starts a real private server, with the flags of hutch serve.
func startRig(t *testing.T, flags ...string) *rig {
	t.Helper()
	var settings server.Settings
	set := pflag.NewFlagSet("", pflag.ContinueOnError)
	settings.Flags(set)
	must(t, set.Parse(append(flags, "--data", harness.NewData(t, false), "--runtime-programs", harness.Program(""))))
	home := harness.Dir(t)
	r, err := newRig(t.Context(), Options{Settings: settings, Template: template.Host, Home: home, Timeout: 5 * harness.Patience})
	must(t, err)
	t.Cleanup(func() {
		must(t, r.close())
		if left, _ := os.ReadDir(home); len(left) > 0 {
			t.Errorf("the home directory still holds %v", left)
		}
	})
	return r
}

// front stands between the checks and the real server, and undoes one promise.
type front func(r *rig, w http.ResponseWriter, req *http.Request, server http.Handler)

// behind returns the rig as it is seen through f.
func (r *rig) behind(t *testing.T, f front) *rig {
	t.Helper()
	transport := &http.Transport{DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", r.server.Socket)
	}}
	proxy := &httputil.ReverseProxy{Transport: transport, FlushInterval: -1, ErrorLog: log.New(io.Discard, "", 0), Rewrite: func(p *httputil.ProxyRequest) {
		p.Out.URL.Scheme, p.Out.URL.Host, p.Out.Host = "http", "localhost", "localhost"
	}}
	listener := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		setBody(req, body(req)) // so that the reply may begin at any time
		f(r, w, req, proxy)
	}))
	t.Cleanup(func() {
		listener.Close()
		transport.CloseIdleConnections()
	})
	weak := *r
	must(t, weak.connect(client.Target{URL: listener.URL, Key: r.target.Key}))
	return &weak
}

func body(req *http.Request) []byte {
	text, _ := io.ReadAll(req.Body)
	return text
}

func setBody(req *http.Request, text []byte) {
	req.Body, req.ContentLength, req.TransferEncoding = io.NopCloser(bytes.NewReader(text)), int64(len(text)), nil
}

// is matches a method, and the end of a path or, with a final *, any part of it.
func is(req *http.Request, call string) bool {
	method, path, _ := strings.Cut(call, " ")
	if part, anywhere := strings.CutSuffix(path, "*"); anywhere {
		return req.Method == method && strings.Contains(req.URL.Path, part)
	}
	return req.Method == method && strings.HasSuffix(req.URL.Path, path)
}

const (
	createCall = "POST /v2/sandboxes"
	startCall  = "POST /process.Process/Start"
	killCall   = "DELETE /sandboxes/*"
)

// on applies f to one call, and passes on the rest.
func on(call string, f front) front {
	return func(r *rig, w http.ResponseWriter, req *http.Request, server http.Handler) {
		if is(req, call) {
			f(r, w, req, server)
		} else {
			server.ServeHTTP(w, req)
		}
	}
}

// changing edits a call on its way.
func changing(call string, change func(*rig, *http.Request)) front {
	return on(call, func(r *rig, w http.ResponseWriter, req *http.Request, server http.Handler) {
		change(r, req)
		server.ServeHTTP(w, req)
	})
}

// ignoring reports success for a call that it never makes.
func ignoring(call string) front {
	return on(call, func(_ *rig, w http.ResponseWriter, req *http.Request, _ http.Handler) {
		w.Header().Set("Content-Type", req.Header.Get("Content-Type"))
	})
}

func replacingBody(call, text string) front {
	return changing(call, func(_ *rig, req *http.Request) { setBody(req, []byte(text)) })
}

// creating edits each request for a sandbox.
func creating(change func(*rig, *apiv1.NewSandbox)) front {
	return changing(createCall, func(r *rig, req *http.Request) {
		request := apiv1.NewSandbox{EnvVars: map[string]string{}}
		_ = json.Unmarshal(body(req), &request)
		change(r, &request)
		text, _ := json.Marshal(request)
		setBody(req, text)
	})
}

func withMetadata(key, value string) front {
	return creating(func(_ *rig, request *apiv1.NewSandbox) { request.Metadata[key] = value })
}

// starting edits each command.
func starting(change func(*processpb.ProcessConfig)) front {
	return changing(startCall, func(_ *rig, req *http.Request) {
		const envelope = 5
		var start processpb.StartRequest
		_ = proto.Unmarshal(body(req)[envelope:], &start)
		change(start.GetProcess())
		message, _ := proto.Marshal(&start)
		setBody(req, append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(message))), message...))
	})
}

// answering edits the reply to a call.
func answering(call string, change func(r *rig, reply []byte) []byte) front {
	return on(call, func(r *rig, w http.ResponseWriter, req *http.Request, server http.Handler) {
		reply := httptest.NewRecorder()
		server.ServeHTTP(reply, req)
		text := change(r, reply.Body.Bytes())
		w.WriteHeader(reply.Code)
		_, _ = w.Write(text)
	})
}

func delaying(call string, delay time.Duration) front {
	return changing(call, func(*rig, *http.Request) { time.Sleep(delay) })
}
