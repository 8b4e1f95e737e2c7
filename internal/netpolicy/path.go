package netpolicy

import (
	"errors"
	"net/url"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"
)

// parsePathPattern returns a rule's path, escaped as clients send it. A segment
// "*" stands for any one segment or, at the end, for all that follows.
func parsePathPattern(text string) (string, error) {
	if strings.ContainsAny(text, "?#") {
		return "", errors.New("a path in a rule has no query or fragment; leave out ? or # and what follows")
	}
	if !isPlainPath(text) {
		return "", errors.New(`a path in a rule has no dot segment, "//", ";", backslash or stray "%"`)
	}
	segments := strings.Split(text, "/")
	for i, segment := range segments {
		if segment != "*" && strings.Contains(segment, "*") {
			return "", errors.New("* stands for a whole segment of a path, as in /repos/*/issues or /docs/*")
		}
		if strings.ContainsFunc(segment, func(r rune) bool { return r > unicode.MaxASCII }) {
			decoded, _ := url.PathUnescape(segment) // isPlainPath has tried it
			segments[i] = url.PathEscape(decoded)
		}
	}
	return strings.Join(segments, "/"), nil
}

// matchPath compares an escaped path byte for byte, so that what is matched is
// what is sent.
func matchPath(pattern, path string) bool {
	if pattern == "/*" {
		return true
	}
	// apt asks a flat archive for "/./Packages". Under a final "*" that leads nowhere else.
	if !isPlainPath(strings.Replace(path, "/./", "/", 1)) {
		return false
	}
	for {
		want, patternRest, patternGoesOn := strings.Cut(pattern, "/")
		got, pathRest, pathGoesOn := strings.Cut(path, "/")
		switch {
		case want == "*" && !patternGoesOn:
			return true
		case want == "*" && (got == "" || got == "." || strings.Contains(decodePath(got), "/")), want != "*" && want != got:
			return false
		case !patternGoesOn || !pathGoesOn:
			return patternGoesOn == pathGoesOn
		}
		pattern, path = patternRest, pathRest
	}
}

// isPlainPath reports whether servers agree on where an escaped path leads,
// however they decode and tidy it.
func isPlainPath(escaped string) bool {
	path := decodePath(escaped)
	if !strings.HasPrefix(escaped, "/") || path == "" || strings.Contains(path, "//") ||
		strings.ContainsAny(path, `%\;?#`) || strings.ContainsFunc(path, unicode.IsControl) {
		return false
	}
	for segment := range strings.SplitSeq(path, "/") {
		if segment != "" && strings.Trim(segment, ". ") == "" {
			return false
		}
	}
	return true
}

// decodePath returns the most that a server might make of escaped, or "" if it
// is malformed.
func decodePath(escaped string) string {
	path, err := url.PathUnescape(escaped)
	if err != nil || !utf8.ValidString(path) {
		return ""
	}
	return norm.NFKC.String(path)
}
