package test

import (
	"bytes"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/hutchbox/hutch/test/fixture"
	"github.com/hutchbox/hutch/test/harness"
)

var (
	soakFor  = flag.Duration("soak", time.Minute, "how long the soak test keeps up its load")
	soakRace = flag.Bool("soak-race", true, "soak a server that has the race detector")
)

// soakRound is the load between two looks at what the server holds.
const soakRound = 3 * time.Minute

// soak is a server under load. Its hogs keep their sandboxes throughout, so that
// what leaks within one sandbox's life shows too.
type soak struct {
	*harness.Server
	cpuHog, memoryHog, outputHog, connectionHog *harness.Sandbox

	sink              net.Addr
	reached, refusals atomic.Int64
}

func TestSoak(t *testing.T) {
	s := startSoak(t)
	noLeaks := s.WatchLeaks(t)
	hogs := []**harness.Sandbox{&s.cpuHog, &s.memoryHog, &s.outputHog, &s.connectionHog}
	for _, hog := range hogs {
		*hog = s.create(t, *soakFor+24*time.Hour)
	}
	// The workers together ask for more than this now and then.
	s.Call(t, "PUT", "/hutch/v1/projects/default/quota", harness.Object{"sandboxes": 9}).Want(t, http.StatusOK)
	s.Settle(t)
	idle := s.vitals(t)
	t.Logf("before: %+v", idle)

	var first vitals
	rounds := max(1, int(*soakFor/soakRound))
	for round := range rounds {
		if s.load(t, round, *soakFor/time.Duration(rounds)); t.Failed() {
			return
		}
		var now vitals
		harness.Eventually(t, func() error {
			now = s.vitals(t)
			return now.excessOver(idle)
		})
		t.Logf("after round %d: %+v", round+1, now)
		// The heap leaves out SQLite's memory, and what the runtime fails to reuse.
		if round == 0 {
			first = now
		} else if now.peak > first.peak*3/2 {
			t.Fatalf("the server's peak memory went from %d to %d bytes", first.peak, now.peak)
		}
	}
	t.Logf("%d requests were refused; %d connections reached the other host", s.refusals.Load(), s.reached.Load())
	if s.reached.Load() == 0 {
		t.Error("the connection flood never left its sandbox")
	}

	for _, hog := range hogs {
		(*hog).Kill(t)
	}
	noLeaks()
	log := s.Log()
	if at := strings.Index(log, "DATA RACE"); at >= 0 {
		t.Fatalf("%.8000s", log[at:])
	}
	if lines := regexp.MustCompile(`.*(level=ERROR|could not|panic).*`).FindAllString(log, 10); lines != nil {
		t.Errorf("the server logged:\n%s", strings.Join(lines, "\n"))
	}
	s.Stop(t)
}

func startSoak(t *testing.T) *soak {
	host := harness.NewHost(t)
	options := harness.Options{Flags: []string{"--default-memory", "256m", "--default-cpus", "1", "--compress-after", "1s", "--egress-allow-private", host.Addr.String()}}
	if *soakRace {
		built, err := fixture.RacingServer()
		if err != nil {
			t.Fatal(err)
		}
		options.Program = filepath.Join(harness.Dir(t), "hutch") // where any user can reach it
		harness.Cmd{Args: []string{"cp", built, options.Program}}.Run(t).OK(t)
		options.Flags = append(options.Flags, "--runtime-programs", harness.Program(""))
		options.Env = []string{"GORACE=atexit_sleep_ms=0"}
	}
	sink := host.Listen(t, 0)
	s := &soak{Server: harness.Start(t, options), sink: sink.Addr()}
	go func() {
		for conn, err := sink.Accept(); err == nil; conn, err = sink.Accept() {
			s.reached.Add(1)
			go func() {
				_, _ = io.Copy(io.Discard, conn)
				_ = conn.Close()
			}()
		}
	}()
	return s
}

// load repeats each kind of work, side by side, for d and at least once.
func (s *soak) load(t *testing.T, round int, d time.Duration) {
	end := time.Now().Add(d)
	var workers sync.WaitGroup
	for i, worker := range []struct {
		name string
		work func(*testing.T, *rand.Rand)
	}{
		{"user", s.liveOneLife}, {"another user", s.liveOneLife}, {"deadlines", s.letOneExpire},
		{"CPU hog", s.hogCPU}, {"memory hog", s.hogMemory}, {"output flood", s.floodOutput}, {"connection flood", s.floodConnections},
	} {
		workers.Go(func() {
			t.Run(worker.name, func(part *testing.T) {
				random, times := rand.New(rand.NewPCG(uint64(round), uint64(i))), 0
				for ; times == 0 || time.Now().Before(end) && !t.Failed(); times++ {
					worker.work(part, random)
				}
				part.Logf("%d times", times)
			})
		})
	}
	workers.Wait()
}

// insist repeats a call for as long as it is honestly refused.
func (s *soak) insist(t *testing.T, status int, path string, body any) (reply harness.Reply) {
	t.Helper()
	harness.Eventually(t, func() error {
		reply = s.Call(t, http.MethodPost, path, body)
		if s.refused(reply.Status, string(reply.Body)) {
			return fmt.Errorf("%s: %v", path, reply)
		}
		return nil
	})
	return reply.Want(t, status)
}

// refused reports whether an answer is a 429 or 503 that names its cause.
func (s *soak) refused(status int, text string) bool {
	honest := status == http.StatusTooManyRequests && strings.Contains(text, "sandboxes at once") ||
		status == http.StatusServiceUnavailable && strings.Contains(text, "at capacity")
	if honest {
		s.refusals.Add(1)
	}
	return honest
}

func (s *soak) create(t *testing.T, timeout time.Duration) *harness.Sandbox {
	t.Helper()
	box := &harness.Sandbox{Server: s.Server}
	s.insist(t, http.StatusCreated, "/v2/sandboxes", harness.Object{"templateID": "base", "timeout": int(timeout.Seconds())}).Decode(t, box)
	return box
}

// liveOneLife takes a sandbox through random steps, each of which must keep its file.
func (s *soak) liveOneLife(t *testing.T, random *rand.Rand) {
	box := s.create(t, time.Hour)
	data := make([]byte, 1+random.IntN(2<<20))
	_, _ = rand.NewChaCha8([32]byte{byte(random.Uint32())}).Read(data)
	box.WriteFile(t, "data", data)
	check := func(box *harness.Sandbox) {
		t.Helper()
		if got := box.Run(t, `echo "$E2B_SANDBOX_ID"`).OK(t); got != box.ID {
			t.Fatalf("%s answered as %q", box.ID, got)
		}
		if got := box.ReadFile(t, "data"); !bytes.Equal([]byte(got), data) {
			t.Fatalf("%s gave back %d bytes, which are not the %d written", box.ID, len(got), len(data))
		}
	}
	for _, step := range random.Perm(3) {
		switch step {
		case 0:
			box.Pause(t)
			time.Sleep(time.Duration(random.IntN(2)) * 2 * time.Second) // long enough to be compressed, or not
			s.insist(t, http.StatusCreated, "/v2"+box.Path()+"/connect", harness.Object{"timeout": 3600})
		case 1:
			for _, child := range s.fork(t, box) {
				check(child)
				child.Kill(t)
			}
		case 2:
			for _, path := range []string{"/v2/sandboxes", box.Path(), box.Path() + "/metrics", "/v2" + box.Path() + "/logs"} {
				s.Call(t, http.MethodGet, path, nil).Want(t, http.StatusOK)
			}
		}
		check(box)
	}
	if random.IntN(4) == 0 {
		box.Pause(t)
	}
	box.Kill(t)
}

func (s *soak) fork(t *testing.T, box *harness.Sandbox) (children []*harness.Sandbox) {
	t.Helper()
	var results []struct {
		Sandbox *harness.Sandbox
		Error   struct {
			Code    int
			Message string
		}
	}
	s.insist(t, http.StatusCreated, box.Path()+"/fork", harness.Object{"count": 3, "timeout": 3600, "memory": harness.SavesMemory()}).Decode(t, &results)
	for _, result := range results {
		if result.Sandbox != nil {
			result.Sandbox.Server = s.Server
			children = append(children, result.Sandbox)
		} else if !s.refused(result.Error.Code, result.Error.Message) {
			t.Fatalf("a child of %s failed: %+v", box.ID, result.Error)
		}
	}
	return children
}

func (s *soak) letOneExpire(t *testing.T, _ *rand.Rand) {
	if status := awaitState(t, s.create(t, time.Second), "ended"); status.EndReason != "timeout" {
		t.Fatalf("a sandbox ended with %q before its deadline", status.EndReason)
	}
}

func (s *soak) hogCPU(t *testing.T, _ *rand.Rand) {
	s.cpuHog.Run(t, `for i in 1 2; do (SECONDS=0; while ((SECONDS < 3)); do for ((n = 0; n < 9999; n++)); do :; done; done) & done; wait`).OK(t)
}

func (s *soak) hogMemory(t *testing.T, _ *rand.Rand) {
	if result := s.memoryHog.Run(t, python(steadyHog)); result.Code == 0 || !strings.Contains(result.Stderr, "out of memory") {
		t.Fatalf("the hog should have been killed and told why: %v", result)
	}
}

func (s *soak) floodOutput(t *testing.T, _ *rand.Rand) {
	const size = 16 << 20
	result := s.outputHog.Run(t, fmt.Sprint("yes | head -c ", size))
	if result.Code != 0 || strings.Count(result.Stdout, "y\n") != size/2 {
		t.Fatalf("got %d of %d bytes, and exit code %d", len(result.Stdout), size, result.Code)
	}
}

// floodOut opens more connections than a sandbox may have, and drops them all.
const floodOut = `
import socket, time
held = [socket.socket() for _ in range(700)]
for s in held:
    s.setblocking(False), s.connect_ex(("%s", %s))
time.sleep(1)
for s in held:
    try: s.send(b"flood\n")
    except OSError: pass
time.sleep(1)
`

// floodConnections floods the gateway from within, while the server's port has
// hundreds of requests that never end.
func (s *soak) floodConnections(t *testing.T, _ *rand.Rand) {
	for range 300 {
		conn, err := net.Dial("tcp", s.Listen)
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
		_, _ = io.WriteString(conn, "GET /health HTTP/1.1\r\n")
	}
	host, port, _ := net.SplitHostPort(s.sink.String())
	s.connectionHog.Run(t, python(fmt.Sprintf(floodOut, host, port))).OK(t)
}

// vitals are what a server holds. heap and peak, its resident memory, are bytes.
type vitals struct{ goroutines, descriptors, heap, peak int }

var (
	vitalsLine = regexp.MustCompile(`msg=vitals goroutines=(\d+) descriptors=(\d+) heap=(\d+)\n`)
	peakLine   = regexp.MustCompile(`VmHWM:\s*(\d+) kB`)
)

func (s *soak) vitals(t *testing.T) vitals {
	t.Helper()
	s.Client.CloseIdleConnections()
	from := len(s.Log())
	s.Signal(t, syscall.SIGUSR1)
	var line []string
	harness.Eventually(t, func() error {
		if line = vitalsLine.FindStringSubmatch(s.Log()[from:]); line == nil {
			return fmt.Errorf("the server has not logged its vitals")
		}
		return nil
	})
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", s.Pid()))
	if err != nil {
		t.Fatal(err)
	}
	number := func(text string) int {
		n, _ := strconv.Atoi(text)
		return n
	}
	return vitals{number(line[1]), number(line[2]), number(line[3]), number(peakLine.FindStringSubmatch(string(status))[1]) << 10}
}

// excessOver allows for what is opened on first use, such as database
// connections. It allows no more after many rounds than after one.
func (v vitals) excessOver(idle vitals) error {
	if v.goroutines > idle.goroutines+8 || v.descriptors > idle.descriptors+12 || v.heap > idle.heap+8<<20 {
		return fmt.Errorf("the server holds %+v, and held %+v before the load", v, idle)
	}
	return nil
}
