package output

import (
	"bytes"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"
)

// take sends every event that is ready, as a stream would, and returns them.
func take(r *Reader) (events []Event) {
	for {
		event, ok, _ := r.Next()
		if !ok {
			return events
		}
		r.Frame(false)
		events = append(events, event)
	}
}

func attach(t interface{ Fatal(...any) }, l *Log, a Attachment) *Reader {
	r, err := l.Attach(a)
	if err != nil {
		t.Fatal(err)
	}
	return r
}

func TestEachAttachBeginsWhereAcknowledgementsEnded(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		log := new(Pool).NewLog(Stderr)
		var written, received []byte
		write := func() {
			for range rapid.IntRange(0, 4).Draw(t, "writes") {
				data := fmt.Appendf(nil, "%d%s,", len(written), strings.Repeat("x", rapid.IntRange(0, 9000).Draw(t, "size")))
				log.Write(Stream(rapid.IntRange(0, 1).Draw(t, "stream")), data)
				written = append(written, data...)
			}
		}
		for range rapid.IntRange(1, 6).Draw(t, "attaches") {
			write()
			r := attach(t, log, Attachment{Acknowledges: true})
			events := take(r)
			write()
			events = append(events, take(r)...)
			// The second number may be lower, and is the one that counts.
			r.Acknowledge(uint64(rapid.IntRange(0, len(events)).Draw(t, "first")))
			arrived := rapid.IntRange(0, len(events)).Draw(t, "arrived")
			r.Acknowledge(uint64(arrived))
			r.Detach()
			for _, event := range events[:arrived] {
				if received = append(received, event.Data...); event.Offset != uint64(len(received)) {
					t.Fatalf("offset %d after %d bytes", event.Offset, len(received))
				}
			}
		}
		for _, event := range take(attach(t, log, Attachment{})) {
			received = append(received, event.Data...)
		}
		if !bytes.Equal(received, written) {
			t.Fatalf("received %d bytes, which are not the %d written", len(received), len(written))
		}
	})
}

func TestUnreadOutputIsBoundedAndEachStreamShowsItsCut(t *testing.T) {
	pool := new(Pool)
	log := pool.NewLog(Stderr)
	log.Write(Stderr, []byte("early"))
	const chunks = 3 * Limit / MaxChunk
	for range chunks {
		log.Write(Stdout, make([]byte, MaxChunk))
	}
	if size, _ := log.State(); size > Limit+MaxChunk+chunkOverhead {
		t.Errorf("the log holds %d bytes", size)
	}
	events := take(attach(t, log, Attachment{}))
	for i, cut := range []int{(chunks - len(events) + 2) * MaxChunk, len("early")} {
		if mark := events[i]; mark.Stream != Stream(i) || !bytes.Contains(mark.Data, fmt.Appendf(nil, " %d bytes of output were cut", cut)) {
			t.Errorf("stream %d lost %d bytes, but its mark is %q", i, cut, mark.Data)
		}
	}
}

func TestLogsTogetherAreBounded(t *testing.T) {
	pool := new(Pool)
	const logs = 20
	for range logs {
		log := pool.NewLog(Stderr)
		for range Limit / MaxChunk {
			log.Write(Stdout, make([]byte, MaxChunk))
		}
	}
	if held := pool.held.Load(); held > sharedLimit+logs*(minLimit+MaxChunk) {
		t.Errorf("the logs hold %d bytes", held)
	}
}

func TestAnOffsetReplaysDeliveredOutput(t *testing.T) {
	log := new(Pool).NewLog(Stderr)
	log.Write(Stdout, []byte("abcdef"))
	first := attach(t, log, Attachment{Acknowledges: true})
	first.Acknowledge(uint64(len(take(first))))
	if events := take(attach(t, log, Attachment{From: new(uint64(2))})); len(events) != 1 || string(events[0].Data) != "cdef" {
		t.Errorf("got %v", events)
	}
	if _, err := log.Attach(Attachment{From: new(uint64(7))}); err == nil {
		t.Error("an offset past the end was accepted")
	}
}

func TestOnlyALiveReaderMayBlockTheWriter(t *testing.T) {
	for name, c := range map[string]struct{ heartbeats, neighbour, evicted bool }{
		"slow":                      {heartbeats: true},
		"silent":                    {evicted: true},
		"stuck while another waits": {heartbeats: true, neighbour: true, evicted: true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				log := new(Pool).NewLog(Stderr)
				var evicted, finished atomic.Bool
				r := attach(t, log, Attachment{Acknowledges: true, Evict: func() { evicted.Store(true) }})
				var other *Reader
				if c.neighbour {
					other = attach(t, log, Attachment{Acknowledges: true})
				}
				const total = Limit + 8*MaxChunk
				go func() {
					for range total / MaxChunk {
						log.Write(Stdout, make([]byte, MaxChunk))
					}
					finished.Store(true)
				}()
				otherFrames := 0
				for range 10 * patience {
					time.Sleep(time.Second)
					if c.heartbeats {
						r.Acknowledge(0)
					}
					if other != nil {
						otherFrames += len(take(other))
						other.Acknowledge(uint64(otherFrames))
					}
				}
				if evicted.Load() != c.evicted || finished.Load() != c.evicted {
					t.Errorf("evicted %v, writer finished %v", evicted.Load(), finished.Load())
				}
				for frames := 0; !evicted.Load() && frames < total/MaxChunk; synctest.Wait() {
					for _, event := range take(r) {
						if frames++; len(event.Data) != MaxChunk {
							t.Fatalf("the slow reader got %q", event.Data)
						}
					}
					r.Acknowledge(uint64(frames))
				}
			})
		})
	}
}
