// Package termtext makes untrusted text safe to show on a terminal. Characters
// that move the cursor, start an escape sequence, reorder a line or take no
// space are written as visible escapes, so that the text cannot pose as
// anything that hutch printed.
package termtext

import (
	"fmt"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// The joiners are invisible, but emoji and several scripts need them.
const (
	zeroWidthNonJoiner = '\u200c'
	zeroWidthJoiner    = '\u200d'
)

func unsafe(r rune) bool {
	if r < utf8.RuneSelf {
		return r < ' ' || r == 0x7f
	}
	if r == zeroWidthNonJoiner || r == zeroWidthJoiner {
		return false
	}
	return unicode.In(r, unicode.Cc, unicode.Cf, unicode.Zl, unicode.Zp)
}

// Escape returns s as one line of visible characters.
func Escape(s string) string {
	out := make([]byte, 0, len(s))
	for s != "" {
		var n int
		out, n = appendFirst(out, s)
		s = s[n:]
	}
	return string(out)
}

// appendFirst appends the first character of s, escaped if need be, and
// returns how many bytes of s it took.
func appendFirst(out []byte, s string) ([]byte, int) {
	r, n := utf8.DecodeRuneInString(s)
	switch {
	case r == utf8.RuneError && n == 1:
		return fmt.Appendf(out, `\x%02x`, s[0]), n
	case unsafe(r):
		quoted := strconv.QuoteRuneToASCII(r)
		return append(out, quoted[1:len(quoted)-1]...), n
	default:
		return append(out, s[:n]...), n
	}
}

// Field returns s as one word of a line of key=value pairs. It is quoted
// unless it could not be mistaken for more than one word.
func Field(s string) string {
	plain := func(r rune) bool { return r != '"' && r != '=' && r != '\\' && !unicode.IsSpace(r) }
	if s != "" && Escape(s) == s && !strings.ContainsFunc(s, func(r rune) bool { return !plain(r) }) {
		return s
	}
	return `"` + Escape(quoteEscaper.Replace(s)) + `"`
}

var quoteEscaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`)

// JSON rewrites the output of encoding/json, which escapes only ASCII controls,
// so that it is safe on a terminal and still decodes to the same value.
func JSON(encoded []byte) []byte {
	out := make([]byte, 0, len(encoded))
	for _, r := range string(encoded) {
		if r < 0x7f || !unsafe(r) {
			out = utf8.AppendRune(out, r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			out = fmt.Appendf(out, `\u%04x`, unit)
		}
	}
	return out
}
