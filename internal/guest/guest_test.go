package guest_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"

	"github.com/hutchbox/hutch/internal/guest"
	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/guestapi/processpb"
	"github.com/hutchbox/hutch/internal/guestclient"
)

// These tests run one daemon natively, on a temporary root, with the real client.
var (
	root  string
	ports = map[uint16]string{}
)

func TestMain(m *testing.M) {
	var err error
	if root, err = os.MkdirTemp("", "guest"); err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(root)
	passwd := fmt.Appendf(nil, "me:x:%d:%d::%s:/bin/sh\n", os.Getuid(), os.Getgid(), root)
	control, controlErr := net.Listen("tcp", "127.0.0.1:0")
	daemon, daemonErr := net.Listen("tcp", "127.0.0.1:0")
	if err := errors.Join(os.Mkdir(root+"/etc", 0o755), os.WriteFile(root+"/etc/passwd", passwd, 0o644), controlErr, daemonErr); err != nil {
		log.Fatal(err)
	}
	ports[guestapi.ControlPort], ports[guestapi.DaemonPort] = control.Addr().String(), daemon.Addr().String()
	go func() { _ = guest.New(root, netip.MustParseAddr("127.0.0.1")).Serve(control, daemon) }()
	m.Run()
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// link is a client, and a relay in front of it as the server has.
type link struct {
	*guestclient.Client
	processpb.ProcessClient
}

func newLink(t *testing.T) link {
	t.Helper()
	client := guestclient.New(func(ctx context.Context, port uint16) (net.Conn, error) {
		if ports[port] == "" {
			return nil, errors.New("refused")
		}
		return new(net.Dialer).DialContext(ctx, "tcp", ports[port])
	})
	must(t, client.Ping(t.Context()))
	must(t, client.Prepare(t.Context(), guestapi.Prepare{User: "me"}))
	must(t, client.Claim(t.Context(), guestapi.Claim{SandboxID: "box"}))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == processpb.ProcessStartProcedure || r.URL.Path == processpb.ProcessConnectProcedure {
			if client.RelayProcess(w, r, guestclient.RelayOptions{}) != nil {
				panic(http.ErrAbortHandler)
			}
			return
		}
		r.RequestURI, r.URL.Scheme, r.URL.Host = "", "http", "guest"
		if response, err := client.Daemon().RoundTrip(r); err == nil {
			defer response.Body.Close()
			w.Header().Set("Content-Type", response.Header.Get("Content-Type"))
			w.WriteHeader(response.StatusCode)
			_, _ = io.Copy(w, response.Body)
		}
	}))
	t.Cleanup(server.Close)
	t.Cleanup(client.Close)
	return link{client, processpb.NewProcessClient(server.Client(), server.URL, connect.WithProtoJSON())}
}

func sh(tag, script string) *processpb.StartRequest {
	return &processpb.StartRequest{Tag: &tag, Process: &processpb.ProcessConfig{Cmd: "sh", Args: []string{"-c", script}}}
}

func tagged(tag string) *processpb.ProcessSelector {
	return &processpb.ProcessSelector{Selector: &processpb.ProcessSelector_Tag{Tag: tag}}
}

func stdin(text string) *processpb.ProcessInput {
	return &processpb.ProcessInput{Input: &processpb.ProcessInput_Stdin{Stdin: []byte(text)}}
}

// start returns a stream whose start event has been read.
func (l link) start(t *testing.T, request *processpb.StartRequest) *connect.ServerStreamForClient[processpb.StartResponse] {
	t.Helper()
	stream, err := l.Start(t.Context(), request)
	must(t, err)
	if !stream.Receive() || stream.Msg().GetEvent().GetStart() == nil {
		t.Fatalf("the stream began with %v, %v", stream.Msg(), stream.Err())
	}
	return stream
}

// rest reads a stream to its end.
func rest[M any, P interface {
	*M
	GetEvent() *processpb.ProcessEvent
}](t *testing.T, stream *connect.ServerStreamForClient[M]) (stdout string, end *processpb.ProcessEvent_EndEvent) {
	t.Helper()
	var out strings.Builder
	for stream.Receive() {
		event := P(stream.Msg()).GetEvent()
		out.Write(event.GetData().GetStdout())
		end = event.GetEnd()
	}
	must(t, stream.Err())
	return out.String(), end
}

func (l link) attach(t *testing.T, tag string) (string, *processpb.ProcessEvent_EndEvent) {
	t.Helper()
	stream, err := l.Connect(t.Context(), &processpb.ConnectRequest{Process: tagged(tag)})
	must(t, err)
	return rest(t, stream)
}

func eventually(t *testing.T, check func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !check(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("the condition never held")
		}
	}
}

func exists(name string) func() bool {
	return func() bool {
		_, err := os.Stat(root + "/" + name)
		return err == nil
	}
}

func TestASlowReaderHoldsTheCommandBackAndLosesNothing(t *testing.T) {
	const size = 48 << 20
	stream := newLink(t).start(t, sh("slow", fmt.Sprintf("head -c %d /dev/zero; touch printed", size)))
	time.Sleep(500 * time.Millisecond)
	if exists("printed")() {
		t.Error("the command ran ahead of its reader")
	}
	if out, end := rest(t, stream); len(out) != size || strings.Trim(out, "\x00") != "" || end.GetError() != "" {
		t.Errorf("got %d bytes and %v", len(out), end)
	}
}

func TestWhatWentIntoADeadConnectionComesAgainAfterAClaim(t *testing.T) {
	l := newLink(t)
	// This host asks for a stream and then never reads or acknowledges.
	dead, err := net.Dial("tcp", ports[guestapi.DaemonPort])
	must(t, err)
	defer dead.Close()
	message := `{"tag":"dead","process":{"cmd":"sh","args":["-c","echo unheard; touch spoke; exit 4"]}}`
	_, err = fmt.Fprintf(dead, "POST %s HTTP/1.1\r\nHost: guest\r\nContent-Type: application/connect+json\r\n%s: 1\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n\x00\x00\x00\x00%c%s\r\n",
		processpb.ProcessStartProcedure, guestapi.AckHeader, len(message)+5, len(message), message)
	must(t, err)
	eventually(t, exists("spoke"))

	must(t, l.Claim(t.Context(), guestapi.Claim{}))
	must(t, dead.SetReadDeadline(time.Now().Add(time.Minute)))
	if _, err := io.Copy(io.Discard, dead); errors.Is(err, os.ErrDeadlineExceeded) {
		t.Error("the earlier link's connection is still open")
	}
	if out, end := l.attach(t, "dead"); out != "unheard\n" || end.GetExitCode() != 4 {
		t.Errorf("got %q and %v", out, end)
	}
}

func TestOutputThatACallerReadIsNotRepeated(t *testing.T) {
	l := newLink(t)
	stream := l.start(t, sh("read", "echo first; read line; echo second"))
	if !stream.Receive() {
		t.Fatal(stream.Err())
	}
	_ = stream.Close()
	_, err := l.SendInput(t.Context(), &processpb.SendInputRequest{Process: tagged("read"), Input: stdin("\n")})
	must(t, err)
	if out, _ := l.attach(t, "read"); strings.Contains(out, "first") {
		t.Errorf("got %q", out)
	}
}

func TestInputKeepsItsOrderAndARetryIsNotRepeated(t *testing.T) {
	l, ctx := newLink(t), t.Context()
	stream := l.start(t, sh("input", "cat"))
	input, err := l.StreamInput(ctx)
	must(t, err)
	must(t, input.Send(&processpb.StreamInputRequest{Event: &processpb.StreamInputRequest_Start{Start: &processpb.StreamInputRequest_StartEvent{Process: tagged("input")}}}))
	for _, text := range []string{"a", "b"} {
		must(t, input.Send(&processpb.StreamInputRequest{Event: &processpb.StreamInputRequest_Data{Data: &processpb.StreamInputRequest_DataEvent{Input: stdin(text)}}}))
	}
	_, err = input.CloseAndReceive()
	must(t, err)
	_, err = l.SendInput(ctx, &processpb.SendInputRequest{Process: tagged("input"), Input: stdin("bc"), Offset: new(uint64(1))})
	must(t, err)
	if _, err = l.SendInput(ctx, &processpb.SendInputRequest{Process: tagged("input"), Input: stdin("z"), Offset: new(uint64(9))}); connect.CodeOf(err) != connect.CodeOutOfRange {
		t.Errorf("a gap in the input gave %v", err)
	}
	_, err = l.CloseStdin(ctx, &processpb.CloseStdinRequest{Process: tagged("input")})
	must(t, err)
	if out, _ := rest(t, stream); out != "abc" {
		t.Errorf("got %q", out)
	}
}

func TestAnySignalReachesTheGroupAndIsReported(t *testing.T) {
	l := newLink(t)
	stream := l.start(t, sh("signal", "sleep 60 | sleep 60"))
	_, err := l.SendSignal(t.Context(), &processpb.SendSignalRequest{Process: tagged("signal"), Signal: processpb.Signal_SIGNAL_SIGUSR2})
	must(t, err)
	if _, end := rest(t, stream); end.GetSignal() != 12 || end.GetExited() {
		t.Errorf("got %v", end)
	}
}

func TestASilentStreamIsKeptAlive(t *testing.T) {
	l := newLink(t)
	ctx, call := connect.NewClientContext(t.Context())
	call.RequestHeader().Set("Keepalive-Ping-Interval", "1")
	stream, err := l.Start(ctx, sh("quiet", "cat"))
	must(t, err)
	stream.Receive() // The start event.
	if !stream.Receive() || stream.Msg().GetEvent().GetKeepalive() == nil {
		t.Errorf("got %v, %v", stream.Msg(), stream.Err())
	}
	_, err = l.CloseStdin(t.Context(), &processpb.CloseStdinRequest{Process: tagged("quiet")})
	must(t, err)
}

func TestAProgramThatCannotStartSaysWhatAShellWould(t *testing.T) {
	l := newLink(t)
	for program, code := range map[string]string{"no-such-program": "127", "/no/such": "127", root + "/etc/passwd": "126"} {
		stream, err := l.Start(t.Context(), &processpb.StartRequest{Process: &processpb.ProcessConfig{Cmd: program}})
		must(t, err)
		stream.Receive()
		if failure, ok := errors.AsType[*connect.Error](stream.Err()); !ok || failure.Meta().Get(guestapi.ExitCodeHeader) != code {
			t.Errorf("%s: got %v", program, stream.Err())
		}
	}
}

func TestRunBoundsOutputAndKillsWhatItGivesUp(t *testing.T) {
	l := newLink(t)
	result, err := l.Run(t.Context(), guestclient.Command{Args: []string{"sh", "-c", "head -c 3000000 /dev/zero; echo $E2B_SANDBOX_ID; exit 2"}})
	must(t, err)
	if len(result.Stdout) != guestclient.MaxRunOutput || !bytes.HasSuffix(result.Stdout, []byte("box\n")) || !result.Truncated || result.ExitCode != 2 {
		t.Errorf("got %d bytes and %s", len(result.Stdout), result.Status)
	}

	ctx, cancel := context.WithCancel(t.Context())
	result, err = l.Run(ctx, guestclient.Command{Args: []string{"sh", "-c", "sleep 60 & echo $!; wait"}, Output: cancelOnWrite(cancel)})
	pid, _ := strconv.Atoi(strings.TrimSpace(string(result.Stdout)))
	if !errors.Is(err, context.Canceled) || pid == 0 {
		t.Fatalf("got %q, %v", result.Stdout, err)
	}
	eventually(t, func() bool {
		command, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
		return len(command) == 0
	})
}

type cancelOnWrite func()

func (cancel cancelOnWrite) Write(p []byte) (int, error) {
	cancel()
	return len(p), nil
}

func TestPrepareWaitsUntilReadyAndExplainsAFailedStart(t *testing.T) {
	l := newLink(t)
	must(t, l.Prepare(t.Context(), guestapi.Prepare{User: "me", StartCommand: "sleep 0.2; touch up", ReadyCommand: "test -e up"}))
	if !exists("up")() {
		t.Error("Prepare returned early")
	}
	err := l.Prepare(t.Context(), guestapi.Prepare{User: "me", StartCommand: "echo broken; exit 3", ReadyCommand: "false"})
	if refusal, ok := errors.AsType[*guestclient.Refusal](err); !ok || !strings.Contains(refusal.Reason, "exit status 3: ") {
		t.Errorf("got %v", err)
	}
}

func TestDialPortReachesLoopbackButNeverTheDaemon(t *testing.T) {
	l := newLink(t)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	go func() {
		if conn, err := listener.Accept(); err == nil {
			request, _ := io.ReadAll(conn)
			_, _ = conn.Write(append(request, " pong"...))
			_ = conn.Close()
		}
	}()
	defer listener.Close()
	conn, err := l.DialPort(t.Context(), listener.Addr().(*net.TCPAddr).AddrPort().Port())
	must(t, err)
	defer conn.Close()
	_, _ = io.WriteString(conn, "ping")
	must(t, conn.(interface{ CloseWrite() error }).CloseWrite())
	if got, _ := io.ReadAll(conn); string(got) != "ping pong" {
		t.Errorf("got %q", got)
	}
	for _, port := range []uint16{guestapi.ControlPort, guestapi.DaemonPort} {
		if _, err := l.DialPort(t.Context(), port); err == nil {
			t.Errorf("port %d was reached", port)
		}
	}
}
