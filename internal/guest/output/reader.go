package output

import (
	"fmt"
	"sort"
)

// retractable is how many acknowledged frames a reader can still take back.
const retractable = 4096

// Attachment describes a new reader.
type Attachment struct {
	// From is the offset to begin at. Nil means the first undelivered byte.
	From *uint64
	// Acknowledges says that frames count as received only through Acknowledge.
	// Otherwise they do once they are sent.
	Acknowledges bool
	// Evict cuts the reader's connection, and must not block.
	Evict func()
}

// Event is a piece of output.
type Event struct {
	Stream Stream
	// Data must not be modified.
	Data []byte
	// Offset is where to resume after this event.
	Offset uint64
}

// Reader is one attachment to a log. It counts the frames that its connection
// carries, so that an acknowledgement of frames can be turned into an offset.
type Reader struct {
	log          *Log
	acknowledges bool
	evict        func()

	// The rest is guarded by log.mu.
	marks []Event
	// taken is the offset after the last Event, and received is how far the
	// other end has confirmed.
	taken, received uint64
	// frames holds the position after each frame, beginning with frame firstFrame.
	frames     []position
	firstFrame uint64
	// silent and stalled count ticks since the last word, and the last progress.
	silent, stalled int
}

type position struct {
	offset uint64
	final  bool
}

// Attach adds a reader. It fails if from lies beyond what has been written.
func (l *Log) Attach(a Attachment) (*Reader, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	from := l.delivered
	if a.From != nil {
		from = *a.From
	}
	if from > l.end {
		return nil, fmt.Errorf("offset %d is past the %d bytes that the command has printed", from, l.end)
	}
	r := &Reader{
		log: l, acknowledges: a.Acknowledges, evict: a.Evict,
		marks: l.marks(from), taken: from, received: from, frames: []position{{offset: from}},
	}
	if l.readers == nil {
		l.readers = map[*Reader]struct{}{}
	}
	l.readers[r] = struct{}{}
	return r, nil
}

// marks returns a line for each stream that lost output after from.
func (l *Log) marks(from uint64) []Event {
	if from >= l.start {
		return nil
	}
	cut := l.cut
	if cut[Stdout]+cut[Stderr]+cut[Terminal] != l.start-from {
		cut = [streams]uint64{}
		cut[l.notices] = l.start - from
	}
	var marks []Event
	for stream := range streams {
		if cut[stream] > 0 {
			text := fmt.Sprintf("%d bytes of output were cut here, as nobody was attached", cut[stream])
			marks = append(marks, Event{stream, line(stream, text), from})
		}
	}
	marks[len(marks)-1].Offset = l.start
	return marks
}

// Next returns the next event. If there is none, it returns a channel that is
// closed when there may be one, or nil at the end of the log.
func (r *Reader) Next() (event Event, ok bool, wait <-chan struct{}) {
	l := r.log
	l.mu.Lock()
	defer l.mu.Unlock()
	if _, attached := l.readers[r]; !attached {
		// An evicted reader has missed output, so it never reaches the end.
		return Event{}, false, make(chan struct{})
	}
	switch {
	case len(r.marks) > 0:
		event, r.marks = r.marks[0], r.marks[1:]
	case r.taken < l.end:
		c := l.chunks[sort.Search(len(l.chunks), func(i int) bool { return l.chunks[i].end > r.taken })]
		event = Event{c.stream, c.data[uint64(len(c.data))-(c.end-r.taken):], c.end}
	case l.closed:
		return Event{}, false, nil
	default:
		return Event{}, false, l.nextChange()
	}
	r.taken = event.Offset
	return event, true, nil
}

// Frame records that a frame, with or without an event, is about to be sent.
// The final one carries the command's exit status.
func (r *Reader) Frame(final bool) {
	r.log.mu.Lock()
	defer r.log.mu.Unlock()
	r.frames = append(r.frames, position{r.taken, final})
	if !r.acknowledges {
		// The frame before this one was written without an error.
		frames := r.firstFrame + uint64(len(r.frames)) - 2
		if final {
			frames++
		}
		r.acknowledge(frames)
	}
}

// Acknowledge records how many frames have reached the other end. A lower
// number than before makes those frames undelivered again.
func (r *Reader) Acknowledge(frames uint64) {
	r.log.mu.Lock()
	defer r.log.mu.Unlock()
	r.acknowledge(frames)
}

func (r *Reader) acknowledge(frames uint64) {
	l := r.log
	if _, attached := l.readers[r]; !attached {
		return
	}
	index := min(max(frames, r.firstFrame)-r.firstFrame, uint64(len(r.frames)-1))
	at := r.frames[index]
	if index > retractable {
		r.frames, r.firstFrame = r.frames[index-retractable:], r.firstFrame+index-retractable
	}
	r.silent = 0
	switch {
	case at.offset < r.received && len(l.readers) == 1:
		l.delivered = at.offset
	case at.offset > r.received:
		r.received, r.stalled = at.offset, 0
		if l.delivered = max(l.delivered, at.offset); l.delivered >= l.start {
			l.cut = [streams]uint64{}
		}
		if l.delivered > history {
			l.dropThrough(min(l.delivered-history, l.slowest()))
		}
		l.notify()
	}
	l.collected = l.collected || at.final
}

// Detach removes the reader. What it did not receive waits for the next one.
func (r *Reader) Detach() {
	l := r.log
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.readers, r)
	if l.collected {
		l.dropThrough(min(l.delivered, l.slowest()))
	}
	l.notify()
}
