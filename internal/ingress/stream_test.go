package ingress

import (
	"fmt"
	"io"
	"net/http"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/guestapi/filesystempb"
	"github.com/hutchbox/hutch/internal/guestapi/processpb"
	"github.com/hutchbox/hutch/internal/sandbox"
)

var started = frame(0, `{"event":{"start":{"pid":7}}}`)

// hold begins a stream and keeps it open until the host hangs up.
func hold(left *atomic.Int64) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/connect+json")
		w.Header().Set("Connection", "close")
		flush(w, started)
		_, _ = io.Copy(io.Discard, r.Body)
		<-r.Context().Done()
		left.Add(1)
	}
}

func TestSandboxThatIsNotRunningWasNotFound(t *testing.T) {
	g := newRig(t, Settings{})
	for _, state := range []sandbox.State{sandbox.Paused, sandbox.Ended} {
		b := g.add(sandbox.Config{})
		b.become(state)
		answer := `{"sandboxId":"` + b.ID + `","message":"The sandbox was not found","code":502}`
		g.want(b.daemon("GET", "/health", nil), 502, answer)
		g.want(b.daemon("GET", "/health", nil, headerAccessToken, ""), 502, answer)
		g.want(b.routed(guestapi.InterpreterPort, "POST", "/execute", nil), 502, answer)
		g.want(g.request("GET", b.preview(80), nil), 502, answer)
	}
}

func TestCommandStreamSaysWhyItWasCut(t *testing.T) {
	for state, text := range map[sandbox.State]string{
		sandbox.Ended:   "was not found: the sandbox was killed",
		sandbox.Paused:  "was not found running. It was paused",
		sandbox.Running: "ended before the stream completed",
	} {
		g := newRig(t, Settings{})
		b := g.add(sandbox.Config{})
		b.serve(guestapi.DaemonPort, hold(new(atomic.Int64)))
		reply := g.open(b.command(processpb.ProcessStartProcedure, `{"process":{"cmd":"sleep"}}`))
		expect(t, reply.Body, started)
		b.become(state)
		rest, err := io.ReadAll(reply.Body)
		check(t, err)
		if end := string(rest); len(end) < frameHeader || end != frame(flagEnd, end[frameHeader:]) ||
			!strings.Contains(end, `"code":"unavailable"`) || !strings.Contains(end, text) {
			t.Errorf("once %s, the stream ended with %q", state, end)
		}
	}
}

func TestCutReplyNeverReadsAsSuccess(t *testing.T) {
	g := newRig(t, Settings{})
	for _, port := range []uint16{guestapi.DaemonPort, guestapi.InterpreterPort, 8080} {
		b := g.add(sandbox.Config{})
		b.serve(port, hold(new(atomic.Int64)))
		reply := g.open(b.routed(port, "GET", "/files", nil))
		expect(t, reply.Body, started)
		b.become(sandbox.Ended)
		if _, err := io.ReadAll(reply.Body); err == nil {
			t.Errorf("port %d: the body ended cleanly", port)
		}
	}
}

func TestCallInFlightLearnsThatItsSandboxEnded(t *testing.T) {
	g := newRig(t, Settings{})
	b := g.add(sandbox.Config{})
	b.serve(guestapi.DaemonPort, func(_ http.ResponseWriter, r *http.Request) {
		b.become(sandbox.Ended)
		<-r.Context().Done()
	})
	g.want(b.daemon("GET", "/envs", nil), 502, "was not found")
}

func TestDisconnectReachesTheGuest(t *testing.T) {
	g := newRig(t, Settings{})
	b := g.add(sandbox.Config{})
	var left atomic.Int64
	for _, port := range []uint16{guestapi.DaemonPort, guestapi.InterpreterPort, 8080} {
		b.serve(port, hold(&left))
	}
	for i, r := range []*http.Request{
		b.command(processpb.ProcessStartProcedure, "{}"),
		b.command(filesystempb.FilesystemWatchDirProcedure, "{}"),
		b.routed(guestapi.InterpreterPort, "POST", "/execute", strings.NewReader("{}")),
		g.request("GET", b.preview(8080), nil),
	} {
		reply := g.open(r)
		expect(t, reply.Body, started)
		reply.Body.Close()
		eventually(t, "the guest to see "+r.URL.Path+" close", func() bool { return left.Load() > int64(i) })
	}
}

func TestBadGuestReplyFailsOneCall(t *testing.T) {
	const ok = "HTTP/1.1 200 OK\r\n"
	g := newRig(t, Settings{})
	b := g.add(sandbox.Config{})
	replies := map[string]http.HandlerFunc{
		"good":       hello,
		"nothing":    raw(""),
		"garbage":    raw("\x00\x01 was not found\r\n\r\n"),
		"redirect":   raw("HTTP/1.1 307 Go\r\nLocation: http://" + g.address + "/sandboxes\r\nContent-Length: 0\r\n\r\n"),
		"upgrade":    raw("HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: x\r\n\r\n"),
		"status":     raw("HTTP/1.1 099 Odd\r\nContent-Length: 0\r\n\r\n"),
		"headers":    raw(ok + "X: " + strings.Repeat("x", 1<<20) + "\r\n\r\n"),
		"hints":      raw(strings.Repeat("HTTP/1.1 103 Early Hints\r\n\r\n", 1<<15) + ok + "\r\n"),
		"oversize":   raw(ok + "Content-Length: 99999999999\r\n\r\n"),
		"cut-length": raw(ok + "Content-Length: 10\r\n\r\nhalf"),
		"cut-chunks": raw(ok + "Transfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n"),
		"cut-flood":  endless(new(atomic.Int64)),
	}
	b.serve(guestapi.DaemonPort, func(w http.ResponseWriter, r *http.Request) { replies[r.URL.Query().Get("reply")](w, r) })
	for name := range replies {
		r := b.daemon("GET", "/envs?reply="+name, nil)
		if strings.HasPrefix(name, "cut-") {
			if reply, err := g.client.Do(r); err == nil {
				n, err := io.Copy(io.Discard, reply.Body)
				reply.Body.Close()
				if err == nil || n > maxCallReply {
					t.Errorf("%s: read %d bytes with error %v", name, n, err)
				}
			}
		} else if name != "good" {
			g.want(r, 502, "gave no valid reply")
		}
		g.want(b.daemon("GET", "/envs?reply=good", nil), 200, "hello")
	}
	equal(t, "calls that reached the API", g.apiCalls.Load(), 0)
}

func TestOpenRequestsAreCappedPerSandbox(t *testing.T) {
	g := newRig(t, Settings{MaxRequests: 2})
	b, neighbour := g.add(sandbox.Config{}), g.add(sandbox.Config{})
	b.serve(8080, hold(new(atomic.Int64)))
	b.serve(8081, hello)
	b.serve(guestapi.DaemonPort, hello)
	neighbour.serve(8080, hello)
	first := g.open(g.request("GET", b.preview(8080), nil))
	g.open(g.request("GET", b.preview(8080), nil))

	reply := g.want(g.request("GET", b.preview(8081), nil), 429, "--max-sandbox-requests")
	equal(t, "Retry-After", reply.Header.Get("Retry-After"), "1")
	g.want(b.daemon("GET", "/envs", nil), 200, "hello")
	g.want(g.request("GET", neighbour.preview(8080), nil), 200, "hello")

	first.Body.Close()
	eventually(t, "a free slot", func() bool { return g.open(g.request("HEAD", b.preview(8081), nil)).StatusCode == 200 })
}

func TestStalledReaderCostsBoundedMemoryAndEndsWithItsSandbox(t *testing.T) {
	for _, url := range []string{"http://49983-%s.localhost/files", "https://8080-%s.localhost/"} {
		g := newRig(t, Settings{MaxRequests: 1})
		b := g.add(sandbox.Config{})
		var written atomic.Int64
		b.serve(guestapi.DaemonPort, endless(&written))
		b.serve(8080, endless(&written))
		r := g.request("GET", fmt.Sprintf(url, b.ID), nil, headerAccessToken, b.AccessToken)
		g.open(r)
		eventually(t, "the flood to level off", func() bool {
			before := written.Load()
			time.Sleep(200 * time.Millisecond)
			return before > 0 && written.Load() == before
		})
		if written.Load() > 128<<20 {
			t.Fatalf("the guest wrote %d bytes that nobody read", written.Load())
		}

		// The only slot is free again once the stalled request has gone.
		b.become(sandbox.Ended)
		b.become(sandbox.Paused)
		eventually(t, "the stalled request to end", func() bool { return g.open(r).StatusCode == 502 })
	}
}

type zeros struct{}

func (zeros) Read(p []byte) (int, error) { return len(p), nil }

func TestTransfersStreamWithFlatMemory(t *testing.T) {
	const size = 128 << 20
	g := newRig(t, Settings{})
	b := g.add(sandbox.Config{})
	b.serve(guestapi.DaemonPort, func(w http.ResponseWriter, r *http.Request) {
		if r.Method == "GET" {
			_, _ = io.CopyN(w, zeros{}, size)
			return
		}
		n, _ := io.Copy(io.Discard, r.Body)
		fmt.Fprint(w, n)
	})
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	g.want(b.daemon("POST", "/files?path=f", io.LimitReader(zeros{}, size)), 200, fmt.Sprint(size))
	n, err := io.Copy(io.Discard, g.open(b.daemon("GET", "/files?path=f", nil)).Body)
	check(t, err)
	equal(t, "bytes downloaded", n, size)
	runtime.ReadMemStats(&after)
	if allocated := after.TotalAlloc - before.TotalAlloc; allocated > size/8 {
		t.Errorf("moving %d bytes each way allocated %d", size, allocated)
	}
}

func TestRefusalArrivesWhileTheUploadIsStillOpen(t *testing.T) {
	g := newRig(t, Settings{})
	b := g.add(sandbox.Config{})
	b.serve(guestapi.DaemonPort, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Connection", "close")
		http.Error(w, "disk full", http.StatusInsufficientStorage)
	})
	for token, status := range map[string]int{b.AccessToken: 507, "wrong": 401} {
		body, input := io.Pipe()
		go fmt.Fprint(input, "more to come")
		g.want(b.daemon("POST", "/files?path=f", body, headerAccessToken, token), status, "")
		input.Close()
	}
}
