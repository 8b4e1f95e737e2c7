package netpolicy

import (
	"net/url"
	"path"
	"reflect"
	"strings"
	"testing"
)

var understood = map[string]string{
	"  Example.COM. ":                   "example.com",
	"https://Example.com/":              "https://example.com",
	"HTTP://example.com:8080":           "http://example.com:8080",
	"bücher.example":                    "xn--bcher-kva.example",
	"*.Bücher.example.":                 "*.xn--bcher-kva.example",
	"例え。テスト":                            "xn--r8jz45g.xn--zckzah",
	"_srv.r3---sn.example":              "_srv.r3---sn.example",
	"*":                                 "*",
	"*:22":                              "*:22",
	"example.com:22":                    "example.com:22",
	"example.com/":                      "example.com",
	"example.com/docs/*":                "* example.com/docs/*",
	"head,get  https://example.com/ü/*": "GET|HEAD https://example.com/%C3%BC/*",
	"POST example.com":                  "POST example.com",
	"203.0.113.7":                       "203.0.113.7",
	"https://203.0.113.7/":              "203.0.113.7:443",
	"203.0.113.7/24":                    "203.0.113.0/24",
	"203.0.113.0/24:5432":               "203.0.113.0/24:5432",
	"::ffff:203.0.113.7":                "203.0.113.7",
	"::ffff:203.0.113.0/120":            "203.0.113.0/24",
	"2001:DB8::1":                       "2001:db8::1",
	"[2001:db8::1]:22":                  "[2001:db8::1]:22",
	"[2001:db8::/32]:22":                "2001:db8::/32:22",
}

// refused maps an entry to a part of the advice that it gets.
var refused = map[string]string{
	"":                              "empty",
	"a.example b.example":           "one host in each entry",
	"a.example,b.example":           "only letters",
	"https://example.com/page":      `write "example.com" for the whole host`,
	"https://user:pw@example.com/":  "leave out the user name",
	"git@example.com:org/repo":      "leave out the user name",
	"ssh://example.com":             "host:port",
	".example.com":                  "*.example.com",
	"api*.example.com":              "*.example.com",
	"a..example":                    "1 to 63",
	"example.com:0":                 "port",
	"example.com:https":             "port",
	"[example.com]":                 "only letters",
	"exam\x00ple.com":               "only letters",
	"2130706433":                    "four plain numbers",
	"0x7f.1":                        "four plain numbers",
	"0177.0.0.1":                    "four plain numbers",
	"fe80::1%eth0":                  "zone",
	"203.0.113.0/33":                "CIDR",
	"GET 203.0.113.7":               "need a host name",
	"GET example.com/a/../b":        "dot segment",
	"GET example.com/a*":            "whole segment",
	"GET example.com/a?b=c":         "query",
	strings.Repeat("a.", 127) + "a": "253",
}

func TestHostsAreUnderstoodAsPeopleTypeThemOrRefusedWithTheRightForm(t *testing.T) {
	for entry, want := range understood {
		if rule, err := ParseRule(entry); err != nil || rule.String() != want {
			t.Errorf("%q: got %q, %v; want %q", entry, rule, err, want)
		}
	}
	for entry, advice := range refused {
		if _, err := ParseRule(entry); err == nil || !strings.Contains(err.Error(), advice) || strings.Contains(err.Error(), ":pw") {
			t.Errorf("%q: got %v, want %q", entry, err, advice)
		}
	}
}

func FuzzParseRule(f *testing.F) {
	for _, entries := range []map[string]string{understood, refused} {
		for entry := range entries {
			f.Add(entry)
		}
	}
	f.Fuzz(func(t *testing.T, entry string) {
		rule, err := ParseRule(entry)
		if err != nil || len(rule.String()) > maxRuleLength {
			return
		}
		if again, err := ParseRule(rule.String()); err != nil || !reflect.DeepEqual(rule, again) {
			t.Errorf("%q became %q and then %q, %v", entry, rule, again, err)
		}
	})
}

func FuzzParseAuthority(f *testing.F) {
	for _, text := range []string{"A.test.:443", "[::ffff:203.0.113.7]:1", "[a.test]", "::1", "0x7f.1", "a.test.."} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		host, _, err := ParseAuthority(text)
		if err != nil {
			return
		}
		again, _, err := ParseAuthority(host.WithPort(1))
		if err != nil || again != host || host.Addr.IsValid() != host.Name.IsZero() || strings.Trim(host.String(), "abcdefghijklmnopqrstuvwxyz0123456789.:_-") != "" {
			t.Errorf("%q became %q and then %q, %v", text, host, again, err)
		}
	})
}

func TestPathsMatchBySegment(t *testing.T) {
	for _, c := range []struct {
		pattern, path string
		want          bool
	}{
		{"/*", "/@scope%2fname", true},
		{"/a", "/a", true}, {"/a", "/a/", false}, {"/a", "/ab", false}, {"/a", "/%61", false},
		{"/a/*", "/a/", true}, {"/a/*", "/a/b%2Fc/d", true}, {"/a/*", "/a", false},
		{"/a/*/c", "/a/b/c", true}, {"/a/*/c", "/a//c", false}, {"/a/*/c", "/a/b%2Fx/c", false}, {"/a/*/c", "/a/b/c/d", false},
	} {
		if got := matchPath(c.pattern, c.path); got != c.want {
			t.Errorf("matchPath(%q, %q) = %v", c.pattern, c.path, got)
		}
	}
}

func FuzzMatchPath(f *testing.F) {
	for _, rest := range []string{"b", "../x", "%2e%2e/x", "%252e%252e/x", `..\x`, "..;/x"} {
		f.Add(rest)
	}
	f.Fuzz(func(t *testing.T, rest string) {
		seen := "/a/" + rest
		if !matchPath("/a/*", seen) {
			return
		}
		// However often a server decodes it, it stays under /a.
		for range 3 {
			if tidy := path.Clean(strings.NewReplacer(`\`, "/", ";", "/").Replace(seen)); !strings.HasPrefix(tidy+"/", "/a/") {
				t.Fatalf("/a/%s leads to %s", rest, tidy)
			}
			seen, _ = url.PathUnescape(seen)
		}
	})
}
