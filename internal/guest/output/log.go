// Package output keeps what a command printed until someone has received it.
//
// While a reader is attached nothing is lost: a full log blocks the writer.
// With no reader the oldest output gives way, and the next reader is told so.
package output

import (
	"sync"
	"sync/atomic"
	"time"
)

const (
	// Limit is the most that one log holds.
	Limit = 4 << 20
	// sharedLimit is what all logs may hold before each is kept to minLimit.
	sharedLimit = 48 << 20
	minLimit    = 256 << 10
	// history is how much delivered output stays, for readers that turn out to
	// have missed it.
	history = 512 << 10
	// MaxChunk is the most data in one Write and in one Event.
	MaxChunk = 256 << 10
	// maxJoined is the size up to which small writes share a chunk.
	maxJoined = 16 << 10
	// chunkOverhead is charged for each chunk, so that tiny ones are bounded too.
	chunkOverhead = 64
	// patience is how many ticks a reader may block the writer while silent, or
	// while it takes nothing and another reader waits.
	patience = 10
	tick     = time.Second
)

// Stream is where a command wrote.
type Stream uint8

// The streams. A command on a terminal has only Terminal.
const (
	Stdout Stream = iota
	Stderr
	Terminal
	streams
)

// Pool is the memory that a sandbox's logs share. Its zero value is ready.
type Pool struct {
	held atomic.Int64
}

// Log is one command's output, all streams in order. Offsets count its bytes
// from the command's start. It is safe for concurrent use.
type Log struct {
	pool *Pool
	// notices is the stream for hutch's own words.
	notices Stream

	mu sync.Mutex
	// chunks hold the bytes from start to end, at a cost of size.
	chunks     []chunk
	start, end uint64
	size       int
	// delivered is where the next reader begins. Whatever lies between it and
	// start is gone, and cut says from which streams.
	delivered uint64
	cut       [streams]uint64
	readers   map[*Reader]struct{}
	closed    bool
	// collected says that a reader received everything, up to the close.
	collected bool
	// changed is closed at the next change. It is nil while nobody waits.
	changed chan struct{}
	// lastTick keeps two blocked writers from counting each tick twice.
	lastTick time.Time
}

type chunk struct {
	stream Stream
	end    uint64
	data   []byte
}

// NewLog returns an empty log. Notices is Stderr or Terminal.
func (p *Pool) NewLog(notices Stream) *Log {
	return &Log{pool: p, notices: notices}
}

// Write adds a copy of data, of at most MaxChunk bytes. It blocks while the log
// is full of output that an attached reader has not yet received.
func (l *Log) Write(stream Stream, data []byte) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for l.full() {
		if l.chunks[0].end <= l.slowest() {
			l.dropFirst()
		} else {
			l.awaitReaders()
		}
	}
	l.add(stream, data)
}

// Notice adds a line of hutch's own, without blocking.
func (l *Log) Notice(text string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.add(l.notices, line(l.notices, text))
}

// Close marks the end of the output. Later writes are dropped.
func (l *Log) Close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	l.notify()
}

// State returns the bytes held, and whether a reader received the whole log.
func (l *Log) State() (size int, collected bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.size, l.collected
}

// Shed drops all that no attached reader needs.
func (l *Log) Shed() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.dropThrough(l.slowest())
}

// Tail returns the last n bytes held.
func (l *Log) Tail(n int) []byte {
	l.mu.Lock()
	defer l.mu.Unlock()
	var tail []byte
	for _, c := range l.chunks {
		if c.end+uint64(n) > l.end {
			tail = append(tail, c.data...)
		}
	}
	return tail[max(0, len(tail)-n):]
}

func line(stream Stream, text string) []byte {
	if stream == Terminal {
		return []byte("\r\n[hutch: " + text + "]\r\n")
	}
	return []byte("\n[hutch: " + text + "]\n")
}

// The methods below need l.mu.

func (l *Log) full() bool {
	return l.size >= Limit || l.size >= minLimit && l.pool.held.Load() >= sharedLimit
}

func (l *Log) add(stream Stream, data []byte) {
	if l.closed || len(data) == 0 {
		return
	}
	l.end += uint64(len(data))
	// Readers hold slices of a chunk, which appending leaves alone.
	if n := len(l.chunks) - 1; n >= 0 && l.chunks[n].stream == stream && len(l.chunks[n].data)+len(data) <= maxJoined {
		l.chunks[n].data, l.chunks[n].end = append(l.chunks[n].data, data...), l.end
		l.charge(len(data))
	} else {
		l.chunks = append(l.chunks, chunk{stream, l.end, append([]byte(nil), data...)})
		l.charge(len(data) + chunkOverhead)
	}
	l.notify()
}

func (l *Log) charge(n int) {
	l.size += n
	l.pool.held.Add(int64(n))
}

// slowest returns the offset up to which every attached reader has received.
func (l *Log) slowest() uint64 {
	offset := l.end
	for r := range l.readers {
		offset = min(offset, r.received)
	}
	return offset
}

func (l *Log) dropThrough(offset uint64) {
	for len(l.chunks) > 0 && l.chunks[0].end <= offset {
		l.dropFirst()
	}
}

func (l *Log) dropFirst() {
	first := l.chunks[0]
	if first.end > l.delivered {
		l.cut[first.stream] += first.end - max(l.start, l.delivered)
	}
	l.start = first.end
	l.charge(-len(first.data) - chunkOverhead)
	l.chunks[0] = chunk{}
	if l.chunks = l.chunks[1:]; len(l.chunks) == 0 {
		l.chunks = nil
	}
}

func (l *Log) notify() {
	if l.changed != nil {
		close(l.changed)
		l.changed = nil
	}
}

func (l *Log) nextChange() <-chan struct{} {
	if l.changed == nil {
		l.changed = make(chan struct{})
	}
	return l.changed
}

// awaitReaders waits for a change or a tick, and evicts the readers that have
// used up their patience. It counts ticks, not time, as a resume makes any
// amount of time pass at once.
func (l *Log) awaitReaders() {
	if time.Since(l.lastTick) >= tick {
		l.lastTick = time.Now()
		l.evictBlockers()
		return
	}
	changed, timer := l.nextChange(), time.NewTimer(tick-time.Since(l.lastTick))
	defer timer.Stop()
	l.mu.Unlock()
	defer l.mu.Lock()
	select {
	case <-changed:
	case <-timer.C:
	}
}

func (l *Log) evictBlockers() {
	othersWait := false
	for r := range l.readers {
		othersWait = othersWait || r.received == l.end
	}
	for r := range l.readers {
		if r.received >= l.chunks[0].end {
			continue
		}
		r.silent++
		r.stalled++
		if r.acknowledges && r.silent > patience || othersWait && r.stalled > patience {
			delete(l.readers, r)
			r.evict()
		}
	}
}
