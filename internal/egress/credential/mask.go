package credential

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
)

const (
	// shortest keeps a mask from spoiling ordinary text and binary data.
	shortest = 6
	// mostShown is how much of a secret's start may pass while a stream waits
	// for its next bytes. Holding back every "s" would stall streams.
	mostShown = 3
)

// Mask overwrites secrets with asterisks. It keeps lengths, so framing survives.
// A nil Mask hides nothing.
type Mask struct {
	patterns [][]byte
	longest  int
}

// NewMask returns a Mask for values, as they are and as JSON and URLs escape
// them, or nil if none is long enough to hide.
func NewMask(values ...string) *Mask {
	var forms []string
	for _, value := range values {
		if len(value) >= shortest {
			quoted, _ := json.Marshal(value)
			forms = append(forms, value, string(quoted[1:len(quoted)-1]), strings.ReplaceAll(value, "/", `\/`), url.QueryEscape(value))
		}
	}
	if len(forms) == 0 {
		return nil
	}
	slices.Sort(forms)
	m := new(Mask)
	for _, form := range slices.Compact(forms) {
		m.patterns = append(m.patterns, []byte(form))
		m.longest = max(m.longest, len(form))
	}
	return m
}

// spans returns where the secrets in data begin and end. They may overlap.
func (m *Mask) spans(data []byte) (spans [][2]int) {
	for _, pattern := range m.patterns {
		for from := 0; ; from++ {
			at := bytes.Index(data[from:], pattern)
			if at < 0 {
				break
			}
			from += at
			spans = append(spans, [2]int{from, from + len(pattern)})
		}
	}
	return spans
}

func blank(data []byte, spans [][2]int) {
	for _, span := range spans {
		for i := span[0]; i < span[1]; i++ {
			data[i] = '*'
		}
	}
}

// String returns text with the secrets hidden.
func (m *Mask) String(text string) string {
	if m == nil {
		return text
	}
	data := []byte(text)
	blank(data, m.spans(data))
	return string(data)
}

// Header hides the secrets in h.
func (m *Mask) Header(h http.Header) {
	if m == nil {
		return
	}
	for name, values := range h {
		for i, value := range values {
			values[i] = m.String(value)
		}
		// A name's case has been changed by now.
		lower := []byte(strings.ToLower(name))
		if slices.ContainsFunc(m.patterns, func(p []byte) bool { return bytes.Contains(lower, bytes.ToLower(p)) }) {
			delete(h, name)
		}
	}
}

// begun returns the length of the longest end of data that begins a secret.
func (m *Mask) begun(data []byte) int {
	for size := min(len(data), m.longest-1); size > 0; size-- {
		end := data[len(data)-size:]
		if slices.ContainsFunc(m.patterns, func(p []byte) bool { return len(p) > size && bytes.HasPrefix(p, end) }) {
			return size
		}
	}
	return 0
}

// Reader hides the secrets in r, however its reads divide them.
func (m *Mask) Reader(r io.Reader) io.Reader { return &maskReader{mask: m, source: r} }

type maskReader struct {
	mask   *Mask
	source io.Reader
	err    error
	// tail is the end of the input so far that begins a secret, as it came.
	// held is the part of that which has not been passed on, masked.
	tail, held []byte
	buffer     []byte
	ready      []byte
}

func (r *maskReader) Read(p []byte) (int, error) {
	for len(r.ready) == 0 && r.err == nil && len(p) > 0 {
		r.fill(len(p))
	}
	if len(r.ready) == 0 {
		return 0, r.err
	}
	n := copy(p, r.ready)
	r.ready = r.ready[n:]
	return n, nil
}

func (r *maskReader) fill(size int) {
	carried, passed := len(r.tail), len(r.tail)-len(r.held)
	r.buffer = slices.Grow(append(r.buffer[:0], r.tail...), size)
	var n int
	n, r.err = r.source.Read(r.buffer[carried : carried+size])
	data := r.buffer[:carried+n]

	spans := r.mask.spans(data)
	begun := r.mask.begun(data)
	r.tail = append(r.tail[:0], data[len(data)-begun:]...)
	copy(data[passed:], r.held)
	blank(data, spans)

	end := len(data)
	if begun > mostShown && r.err != io.EOF { //nolint:errorlint // io.Reader returns it bare
		end = max(len(data)-begun, passed)
	}
	r.held = append(r.held[:0], data[end:]...)
	r.ready = data[passed:end]
}
