package api

import (
	"cmp"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/hutchbox/hutch/internal/sandbox"
)

const (
	maxPage = 100
	// maxListed bounds the values of one parameter.
	maxListed = 64
	// lastUnixSecond is the end of the year 9999.
	lastUnixSecond = 253402300799
)

// params reads a request's query, and remembers the first thing wrong with it.
type params struct {
	unread url.Values
	err    error
}

func (c *call) params() *params {
	values, err := url.ParseQuery(c.r.URL.RawQuery)
	if err != nil {
		err = invalid("the query is not valid: %w", err)
	}
	return &params{unread: values, err: err}
}

// check returns the first fault. A parameter that nothing read is one: a filter
// that was ignored would select too much.
func (p *params) check() error {
	if p.err == nil && len(p.unread) > 0 {
		return invalid("the query parameter %.64q is not supported here; check its spelling, or leave it out", slices.Min(slices.Collect(maps.Keys(p.unread))))
	}
	return p.err
}

func (p *params) fail(format string, args ...any) { p.err = cmp.Or(p.err, invalid(format, args...)) }

func (p *params) take(name string) []string {
	defer delete(p.unread, name)
	return p.unread[name]
}

// text returns "" for a parameter that is absent.
func (p *params) text(name string) string {
	values := p.take(name)
	if len(values) > 1 {
		p.fail("the query parameter %s is given twice", name)
	}
	return cmp.Or(values...)
}

// list returns values given with commas between, or one by one. If any are
// allowed, each must be among them.
func (p *params) list(name string, allowed ...string) []string {
	values := strings.FieldsFunc(strings.Join(p.take(name), ","), func(r rune) bool { return r == ',' })
	if len(values) > maxListed {
		p.fail("%s takes at most %d values", name, maxListed)
	}
	for i := range values {
		values[i] = strings.TrimSpace(values[i])
		p.requireOneOf(name, values[i], allowed)
	}
	return values
}

// choice returns one of allowed, the first by default.
func (p *params) choice(name string, allowed ...string) string {
	value := cmp.Or(strings.ToLower(p.text(name)), allowed[0])
	p.requireOneOf(name, value, allowed)
	return value
}

func (p *params) requireOneOf(name, value string, allowed []string) {
	if len(allowed) > 0 && !slices.Contains(allowed, value) {
		p.fail("%s cannot be %.64q; it takes %s", name, value, strings.Join(allowed, ", "))
	}
}

func (p *params) integer(name string, least, most, otherwise int64) int64 {
	text := p.text(name)
	if text == "" {
		return otherwise
	}
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil || n < least || n > most {
		p.fail("%s must be a whole number from %d to %d", name, least, most)
	}
	return n
}

// time reads RFC 3339 or a date in UTC.
func (p *params) time(name string) time.Time {
	text := p.text(name)
	if text == "" {
		return time.Time{}
	}
	// The + of a zone that was not escaped arrives as a space.
	for _, layout := range []string{time.RFC3339, time.DateOnly} {
		if t, err := time.Parse(layout, strings.ReplaceAll(text, " ", "+")); err == nil {
			return t
		}
	}
	p.fail("%s must be a time such as 2026-01-31T09:00:00Z, or a date such as 2026-01-31", name)
	return time.Time{}
}

// unixTime reads a count of units since 1970.
func (p *params) unixTime(name string, unit time.Duration) time.Time {
	n := p.integer(name, 0, lastUnixSecond*int64(time.Second/unit), -1)
	if n < 0 {
		return time.Time{}
	}
	return time.UnixMilli(n * unit.Milliseconds())
}

func (p *params) page() sandbox.Page {
	return sandbox.Page{Limit: int(p.integer("limit", 1, maxPage, maxPage)), Cursor: p.text("nextToken")}
}

// metadata reads the SDKs' filter, which is a query of its own whose keys and
// values were escaped once more before that.
func (p *params) metadata() map[string]string {
	text := p.text("metadata")
	if text == "" {
		return nil
	}
	pairs := map[string]string{}
	for pair := range strings.SplitSeq(text, "&") {
		key, value, found := strings.Cut(pair, "=")
		key, keyErr := unescapeTwice(key)
		value, valueErr := unescapeTwice(value)
		if earlier, repeated := pairs[key]; repeated && earlier != value {
			p.fail("the metadata filter gives %.64q two values, which no sandbox has", key)
		}
		if !found || keyErr != nil || valueErr != nil {
			p.fail("the metadata filter must be key=value pairs with & between, each key and value URL-escaped twice")
		}
		pairs[key] = value
	}
	return pairs
}

func unescapeTwice(text string) (string, error) {
	text, err := url.QueryUnescape(text)
	if err != nil {
		return "", err
	}
	return url.PathUnescape(text)
}
