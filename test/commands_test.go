package test

import (
	"encoding/binary"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"net/http"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/hutchbox/hutch/test/harness"
)

func TestCommandsAndTerminalsThroughTheSDK(t *testing.T) {
	harness.Shared(t).NodeTest(t, "test/sdk/commands.test.mjs")
}

func TestFilesAndWatchesThroughTheSDK(t *testing.T) {
	harness.Shared(t).NodeTest(t, "test/sdk/files.test.mjs")
}

// commandStream reads a process stream one event at a time.
type commandStream struct {
	body io.ReadCloser
	pid  int
}

type commandEvent struct {
	Start *struct{ Pid int }
	Data  struct{ Stdout []byte }
	End   *struct{ ExitCode int }
}

func openCommandStream(t *testing.T, box *harness.Sandbox, method string, message harness.Object) *commandStream {
	t.Helper()
	text, _ := json.Marshal(message)
	frame := append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(text))), text...)
	s := &commandStream{body: streamFromDaemon(t, box, http.MethodPost, "/process.Process/"+method, frame, "Content-Type", "application/connect+json")}
	event, err := s.next()
	if err != nil || event.Start == nil {
		t.Fatalf("the stream began with %+v, %v", event, err)
	}
	s.pid = event.Start.Pid
	return s
}

func streamFromDaemon(t *testing.T, box *harness.Sandbox, method, path string, body any, headers ...string) io.ReadCloser {
	t.Helper()
	request, err := box.Server.Request(method, path, body, box.Headers(headers...)...)
	if err != nil {
		t.Fatal(err)
	}
	response, err := (&http.Transport{DisableCompression: true, DisableKeepAlives: true}).RoundTrip(request.WithContext(t.Context()))
	if err != nil || response.StatusCode != http.StatusOK {
		t.Fatalf("%s: %v, %v", path, response, err)
	}
	t.Cleanup(func() { _ = response.Body.Close() })
	return response.Body
}

func startCommandStream(t *testing.T, box *harness.Sandbox, script string) *commandStream {
	t.Helper()
	return openCommandStream(t, box, "Start", harness.Object{"process": harness.Object{"cmd": "bash", "args": []string{"-c", script}}})
}

func (s *commandStream) next() (commandEvent, error) {
	var header [5]byte
	if _, err := io.ReadFull(s.body, header[:]); err != nil {
		return commandEvent{}, err
	}
	text := make([]byte, binary.BigEndian.Uint32(header[1:]))
	if _, err := io.ReadFull(s.body, text); err != nil {
		return commandEvent{}, err
	}
	if header[0] != 0 {
		return commandEvent{}, fmt.Errorf("the stream ended: %s", text)
	}
	var message struct{ Event commandEvent }
	err := json.Unmarshal(text, &message)
	return message.Event, err
}

// copyTo passes standard output on until the command ends or the stream fails.
func (s *commandStream) copyTo(w io.Writer) (code int, err error) {
	for {
		event, err := s.next()
		if err != nil {
			return 0, err
		}
		if event.End != nil {
			return event.End.ExitCode, nil
		}
		_, _ = w.Write(event.Data.Stdout)
	}
}

func TestOutputAndExitStatusOutliveTheServer(t *testing.T) {
	server := harness.Start(t, harness.Options{})
	box := server.Create(t, nil)
	stream := startCommandStream(t, box, "for i in $(seq 100); do echo $i; sleep 0.01; done; exit 9")
	var printed strings.Builder
	for !strings.Contains(printed.String(), "\n5\n") {
		event, err := stream.next()
		if err != nil {
			t.Fatal(err)
		}
		printed.Write(event.Data.Stdout)
	}
	server.Kill(t)
	if _, err := stream.copyTo(&printed); err == nil {
		t.Fatal("the command ended before the server did")
	}
	server.Start(t)
	code, err := openCommandStream(t, box, "Connect", harness.Object{"process": harness.Object{"pid": stream.pid}}).copyTo(&printed)
	if code != 9 || err != nil {
		t.Fatalf("exit code %d, %v", code, err)
	}
	// The lines that were being acknowledged may come twice.
	lines, last := strings.Fields(printed.String()), 0
	for _, line := range lines {
		n, _ := strconv.Atoi(line)
		if n > last+1 {
			t.Fatalf("line %d is missing: %v", last+1, lines)
		}
		last = n
	}
	if last != 100 || strings.Count(printed.String(), "\n2\n") > 2 {
		t.Fatalf("printed %v", lines)
	}
}

type endlessBytes struct{}

func (endlessBytes) Read(p []byte) (int, error) { return len(p), nil }

type byteCounter int64

func (c *byteCounter) Write(p []byte) (int, error) {
	*c += byteCounter(len(p))
	return len(p), nil
}

var streamMiB = flag.Int64("stream-mib", 256, "how much the flat-memory test sends each way")

func TestLargeStreamsPassWithFlatMemory(t *testing.T) {
	size := *streamMiB << 20
	server := harness.Start(t, harness.Options{})
	// A daemon that buffered would not live to the end in this sandbox.
	box := server.Create(t, harness.Object{"metadata": harness.Object{"hutch.memory": "128MiB"}})
	peak := func() int {
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", server.Pid()))
		if err != nil {
			t.Fatal(err)
		}
		kib, _ := strconv.Atoi(string(regexp.MustCompile(`VmHWM:\s*(\d+)`).FindSubmatch(status)[1]))
		return kib >> 10
	}
	before := peak()

	t.Run("upload", func(t *testing.T) {
		box.WriteFile(t, "big", io.LimitReader(endlessBytes{}, size))
	})
	t.Run("download", func(t *testing.T) {
		if n, err := io.Copy(io.Discard, streamFromDaemon(t, box, http.MethodGet, "/files?path=big", nil)); n != size || err != nil {
			t.Errorf("downloaded %d bytes, %v", n, err)
		}
	})
	t.Run("output", func(t *testing.T) {
		var printed byteCounter
		if code, err := startCommandStream(t, box, "cat big").copyTo(&printed); int64(printed) != size || code != 0 || err != nil {
			t.Errorf("printed %d bytes, exit code %d, %v", printed, code, err)
		}
	})

	after := peak()
	t.Logf("the server's peak went from %d to %d MiB; the daemon has %s", before, after, box.Run(t, "grep VmRSS /proc/1/status").OK(t))
	if after-before > 64 {
		t.Errorf("the server's peak memory grew from %d to %d MiB", before, after)
	}
}
