package guestclient

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"
	"unicode"

	"go.uber.org/goleak"

	"github.com/hutchbox/hutch/internal/guestapi"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// fakeGuest returns a client whose every connection is served by serve.
func fakeGuest(t *testing.T, serve func(net.Conn)) *Client {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				serve(conn)
			}()
		}
	}()
	client := New(func(ctx context.Context, _ uint16) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", listener.Addr().String())
	})
	t.Cleanup(func() {
		client.Close()
		_ = listener.Close()
	})
	return client
}

// replying sends first, and then either repeats forever or ends its side.
func replying(first, forever string) func(net.Conn) {
	return func(conn net.Conn) {
		_, err := conn.Read(make([]byte, 1))
		for text := first; err == nil && text != ""; text = forever {
			_, err = io.WriteString(conn, text)
		}
		_ = conn.(*net.TCPConn).CloseWrite()
		_, _ = io.Copy(io.Discard, conn)
	}
}

func silent(conn net.Conn) { _, _ = io.Copy(io.Discard, conn) }

func message(text string) string {
	return string(binary.BigEndian.AppendUint32(nil, uint32(len(text)))) + text
}

func frame(flags byte, text string) string { return string([]byte{flags}) + message(text) }

const (
	streamHead = "HTTP/1.1 200 OK\r\nContent-Type: application/connect+proto\r\n\r\n"
	// protoStart is a start event, and protoData an event with one byte of output.
	protoStart = "\x0a\x04\x0a\x02\x08\x07"
	protoData  = "\x0a\x05\x12\x03\x0a\x01x"
)

func shortly(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	t.Cleanup(cancel)
	return ctx
}

func TestABadControlReplyFailsOneCall(t *testing.T) {
	for name, serve := range map[string]func(net.Conn){
		"oversize":   replying("\xff\xff\xff\xff", "endless"),
		"cut off":    replying(message(`{"protocol":1}`)[:9], ""),
		"not JSON":   replying(message("<html>"), ""),
		"deep":       replying(message(strings.Repeat("[", 60000)), ""),
		"no version": replying(message("{}"), ""),
		"silent":     silent,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := fakeGuest(t, serve)
			if c.Ping(shortly(t)) == nil || c.Claim(shortly(t), guestapi.Claim{}) == nil || c.Prepare(shortly(t), guestapi.Prepare{}) == nil {
				t.Error("a call succeeded")
			}
		})
	}
}

func TestTheGuestsTextCannotForgeALogLine(t *testing.T) {
	c := fakeGuest(t, replying(message(`{"protocol":1,"error":"a\n\u001b[2J\u202e`+strings.Repeat("x", 9000)+`"}`), ""))
	err := c.Claim(t.Context(), guestapi.Claim{})
	if refusal, ok := errors.AsType[*Refusal](err); !ok || !strings.HasPrefix(refusal.Reason, `a\n\x1b[2J\u202ex`) || len(refusal.Reason) > 5000 {
		t.Errorf("got %.100q", err)
	}
}

func TestPingOutrunsALostHandshakeAndClaimReusesItsConnection(t *testing.T) {
	var accepted, dials atomic.Int32
	c := fakeGuest(t, func(conn net.Conn) {
		for first := true; guestapi.ReadMessage(conn, guestapi.MaxRequest, new(guestapi.Request)) == nil; first = false {
			if first {
				accepted.Add(1)
			}
			_, _ = io.WriteString(conn, message(`{"protocol":2,"later":true}`))
		}
	})
	dial := c.dial
	c.dial = func(ctx context.Context, port uint16) (net.Conn, error) {
		if dials.Add(1) <= 3 {
			<-ctx.Done()
		}
		return dial(ctx, port)
	}
	if err := errors.Join(c.Ping(t.Context()), c.Claim(t.Context(), guestapi.Claim{})); err != nil || accepted.Load() != 1 {
		t.Errorf("%d connections carried calls: %v", accepted.Load(), err)
	}
}

func TestCloseEndsCallsThatWait(t *testing.T) {
	reached := make(chan struct{}, 8)
	c := fakeGuest(t, func(conn net.Conn) {
		if _, err := conn.Read(make([]byte, 1)); err == nil {
			reached <- struct{}{}
		}
		silent(conn)
	})
	go func() {
		<-reached
		c.Close()
	}()
	if err := c.Ping(t.Context()); !errors.Is(err, ErrClosed) {
		t.Errorf("got %v", err)
	}
}

// badStreams are replies to a request for a process stream, and whether each
// gets as far as a whole frame.
var badStreams = map[string]struct {
	serve func(net.Conn)
	begun bool
}{
	"not HTTP":        {serve: replying("junk\r\n\r\n", "")},
	"endless headers": {serve: replying("HTTP/1.1 200 OK\r\n", "X: "+strings.Repeat("y", 999)+"\r\n")},
	"redirect":        {serve: replying("HTTP/1.1 307 Elsewhere\r\nLocation: /elsewhere\r\nContent-Length: 0\r\n\r\n", "")},
	"upgrade":         {serve: replying("HTTP/1.1 101 Switch\r\nConnection: Upgrade\r\nUpgrade: x\r\n\r\n", "")},
	"oversize frame":  {replying(streamHead+frame(0, protoStart)+"\x00\xff\xff\xff\xff", "endless"), true},
	"cut-off frame":   {replying(streamHead+frame(0, protoStart)+frame(0, protoData)[:8], ""), true},
	"no end":          {replying(streamHead+frame(0, protoStart), ""), true},
}

func TestABadStreamFailsOneRun(t *testing.T) {
	serves := map[string]func(net.Conn){
		"silent":         silent,
		"endless output": replying(streamHead+frame(0, protoStart), strings.Repeat(frame(0, protoData), 999)),
		"endless error":  replying("HTTP/1.1 500 Oops\r\nContent-Type: application/json\r\n\r\n", strings.Repeat(" ", 999)),
	}
	for name, c := range badStreams {
		serves[name] = c.serve
	}
	for name, serve := range serves {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var served atomic.Bool
			c := fakeGuest(t, func(conn net.Conn) {
				// Later connections are for the kill.
				if !served.Swap(true) {
					serve(conn)
				}
			})
			if result, err := c.Run(shortly(t), Shell("true")); err == nil || len(result.Stdout) > MaxRunOutput {
				t.Errorf("got %d bytes, %v", len(result.Stdout), err)
			}
		})
	}
}

func streamRequest(body string) *http.Request {
	request := httptest.NewRequest(http.MethodPost, "/process.Process/Start", strings.NewReader(body))
	request.Header.Set("Content-Type", "application/connect+proto")
	return request
}

func TestABadStreamReachesTheCallerOnlyAsWholeFrames(t *testing.T) {
	for name, c := range badStreams {
		t.Run(name, func(t *testing.T) {
			response, want := httptest.NewRecorder(), ""
			if c.begun {
				want = frame(0, protoStart)
			}
			err := fakeGuest(t, c.serve).RelayProcess(response, streamRequest(frame(0, "")), RelayOptions{})
			if err == nil || errors.Is(err, ErrStreamCut) != c.begun || response.Body.String() != want || response.Header().Get("Location") != "" {
				t.Errorf("the caller got %q, and the error is %v", response.Body, err)
			}
		})
	}
}

func TestAnEndlessErrorIsCutAndIsNeverAPage(t *testing.T) {
	c := fakeGuest(t, replying("HTTP/1.1 500 Oops\r\nContent-Type: text/html\r\nSet-Cookie: a=b\r\n\r\n", strings.Repeat("<p>", 999)))
	response := httptest.NewRecorder()
	err := c.RelayProcess(response, streamRequest(frame(0, "")), RelayOptions{})
	if err != nil || response.Body.Len() != maxErrorBody || len(response.Header()) != 1 || !strings.HasPrefix(response.Header().Get("Content-Type"), "text/plain") {
		t.Errorf("got %d bytes, %v, %v", response.Body.Len(), response.Header(), err)
	}
}

func TestStopEndsARelayToASilentGuest(t *testing.T) {
	stop := make(chan struct{})
	c := fakeGuest(t, func(conn net.Conn) {
		close(stop)
		silent(conn)
	})
	if err := c.RelayProcess(httptest.NewRecorder(), streamRequest(frame(0, "")), RelayOptions{Stop: stop}); !errors.Is(err, errStopped) {
		t.Errorf("got %v", err)
	}
}

func TestACallerCannotSendItsOwnAcknowledgements(t *testing.T) {
	c := fakeGuest(t, func(net.Conn) { t.Error("the guest was called") })
	for _, body := range []string{"", frame(0, "") + "\x00\x00\x00\x00\x00\x00\x00\x09", frame(0, strings.Repeat("x", guestapi.MaxStreamRequest+1))} {
		response := httptest.NewRecorder()
		if err := c.RelayProcess(response, streamRequest(body), RelayOptions{}); err != nil || !strings.Contains(response.Body.String(), "invalid_argument") {
			t.Errorf("got %q, %v", response.Body, err)
		}
	}
}

func TestFramesAreTakenBackOnlyFromACallerWhoLeftThemUnread(t *testing.T) {
	for name, c := range map[string]struct {
		unread int
		want   func(last uint64) bool
	}{
		"all read":    {0, func(last uint64) bool { return last == 2 }},
		"some unread": {3, func(last uint64) bool { return last < 2 }},
	} {
		t.Run(name, func(t *testing.T) {
			lastAck := make(chan uint64, 1)
			guest := fakeGuest(t, func(conn net.Conn) {
				request, err := http.ReadRequest(bufio.NewReader(conn))
				if err != nil {
					return
				}
				_, _ = io.WriteString(conn, streamHead+frame(0, protoStart)+frame(0, "last"))
				body, _ := io.ReadAll(request.Body)
				lastAck <- binary.BigEndian.Uint64(append(make([]byte, 8), body[frameHeader:]...)[len(body)-frameHeader:])
			})
			guest.doubtWindow = time.Hour
			server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				_ = guest.RelayProcess(w, r, RelayOptions{})
			}))
			defer server.Close()
			caller, err := net.Dial("tcp", server.Listener.Addr().String())
			if err != nil {
				t.Fatal(err)
			}
			_ = streamRequest(frame(0, "")).Write(caller)
			var got []byte
			for one := make([]byte, 1); !bytes.HasSuffix(got, []byte("last\r\n"[:6-c.unread])); got = append(got, one...) {
				if _, err := caller.Read(one); err != nil {
					t.Fatal(err)
				}
			}
			_ = caller.Close()
			if last := <-lastAck; !c.want(last) {
				t.Errorf("the guest last heard of %d frames", last)
			}
		})
	}
}

func FuzzFrames(f *testing.F) {
	f.Add([]byte(frame(0, protoStart) + frame(endOfStream, "{}") + "after"))
	f.Add([]byte("\x00\xff\xff\xff\xff"))
	f.Fuzz(func(t *testing.T, stream []byte) {
		data, ended, err := readFrames(bufio.NewReader(bytes.NewReader(stream)), nil)
		frames, sawEnd := new(relay).inspect(data)
		if !bytes.HasPrefix(stream, data) || ended != sawEnd || err == nil && frames == 0 {
			t.Errorf("got %q, %v, %v", data, ended, err)
		}
	})
}

// cannedConn ignores what is written, and reads from a fixed reply.
type cannedConn struct {
	net.Conn
	reply io.Reader
}

func (c cannedConn) Read(p []byte) (int, error) { return c.reply.Read(p) }
func (cannedConn) Write(p []byte) (int, error)  { return len(p), nil }

func FuzzControlReply(f *testing.F) {
	f.Add([]byte(message(`{"protocol":1,"error":"a\u0007"}`)))
	f.Add([]byte(message(`{"protocol":1}`)))
	f.Fuzz(func(t *testing.T, reply []byte) {
		err := exchange(context.Background(), cannedConn{reply: bytes.NewReader(reply)}, guestapi.Request{})
		if err != nil && strings.ContainsFunc(err.Error(), unicode.IsControl) {
			t.Errorf("the error is %q", err)
		}
	})
}
