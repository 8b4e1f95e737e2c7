package termtext

import (
	"io"
	"strings"
	"unicode/utf8"
)

// maxStyle is the longest colour sequence that is passed on.
const maxStyle = 64

// Writer passes on a program's output with its lines, tabs, carriage returns
// and colours, and escapes the rest of what Escape does. The output can then
// neither reach earlier lines nor give the terminal commands.
type Writer struct {
	w io.Writer
	// held is the start of a character or colour that the next write may finish.
	held   string
	styled bool
}

// NewWriter returns a Writer to w. Close it when the output ends.
func NewWriter(w io.Writer) *Writer { return &Writer{w: w} }

func (w *Writer) Write(p []byte) (int, error) {
	s := w.held + string(p)
	out := make([]byte, 0, len(s))
	for s != "" && utf8.FullRuneInString(s) {
		n, partial := styleLength(s)
		if partial {
			break
		}
		switch {
		case n > 0:
			w.styled = true
			out = append(out, s[:n]...)
		case s[0] == '\n' || s[0] == '\t' || s[0] == '\r':
			out, n = append(out, s[0]), 1
		default:
			out, n = appendFirst(out, s)
		}
		s = s[n:]
	}
	w.held = s
	if _, err := w.w.Write(out); err != nil {
		return 0, err
	}
	return len(p), nil
}

// Close writes what is held back and resets the colours. It leaves the
// underlying writer open.
func (w *Writer) Close() error {
	rest := Escape(w.held)
	if w.styled {
		rest += "\x1b[0m"
	}
	w.held, w.styled = "", false
	_, err := io.WriteString(w.w, rest)
	return err
}

// styleLength returns the length of the colour sequence that s starts with, or
// reports that s ends in the middle of what may be one.
func styleLength(s string) (n int, partial bool) {
	if s == "\x1b" {
		return 0, true
	}
	parameters, ok := strings.CutPrefix(s, "\x1b[")
	if !ok {
		return 0, false
	}
	rest := strings.TrimLeft(parameters, "0123456789;:")
	n = len(s) - len(rest)
	switch {
	case n >= maxStyle:
		return 0, false
	case rest == "":
		return 0, true
	case rest[0] == 'm':
		return n + 1, false
	default:
		return 0, false
	}
}
