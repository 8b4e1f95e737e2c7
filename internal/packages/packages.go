// Package packages finds the registries that this machine's npm, pip, Go, cargo
// and apt install from, the tokens that they send there, and the settings that
// a sandbox needs to do the same.
//
// It knows no registry of its own: where nothing is set, it asks the installed
// tool. It reads the user's and the system's settings, and never a repository's.
package packages

import (
	"context"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"
	"sync"

	"github.com/hutchbox/hutch/internal/netpolicy"
)

// Reads are the methods that installing takes. Publishing takes others.
const Reads = "GET|HEAD"

// Access is what a sandbox needs to install packages as this machine does.
type Access struct {
	Registries []Registry
	// Queries are entries for the few POST requests that only read.
	Queries []string
	Tokens  []Token
	// Env and Files hold no token. A file's name is absolute or begins with "~/".
	Env   map[string]string
	Files map[string][]byte
	// SystemFiles suit only a sandbox that has this machine's own /usr.
	SystemFiles map[string][]byte
	// Notes tell the user what was passed over.
	Notes []string
}

// Registry is a server to read from.
type Registry struct {
	Tool, Scheme string
	netpolicy.Host
	Port uint16
	// Configured is set if settings name it. It may then have a private address.
	Configured bool
	// Roots is PEM that the tool trusts beside the system's.
	Roots []byte
}

// Entry allows reading from r.
func (r Registry) Entry() string { return Reads + " " + r.origin() + "/*" }

func (r Registry) origin() string { return r.Scheme + "://" + r.WithPort(r.Port) }

// Token is an Authorization header, and the entry for the requests that get it.
type Token struct {
	Scope string
	// Scheme is "Bearer", "Basic", or empty for the bare value.
	Scheme string
	Value  netpolicy.Sensitive
}

// Find reads the settings that env leads to. Nothing in the folder repository is
// read or run; it is a path with no links, or empty.
func Find(ctx context.Context, env []string, repository string) Access {
	return newMachine(env, repository).find(ctx, "npm", "pip", "go", "cargo", "apt")
}

var tools = map[string]func(*finder, context.Context){
	"npm": (*finder).npm, "pip": (*finder).pip, "go": (*finder).golang, "cargo": (*finder).cargo, "apt": (*finder).apt,
}

func (m machine) find(ctx context.Context, names ...string) Access {
	finders := make([]finder, len(names))
	var searches sync.WaitGroup
	for i, name := range names {
		finders[i] = finder{machine: m, tool: name, Access: newAccess()}
		searches.Go(func() { tools[name](&finders[i], ctx) })
	}
	searches.Wait()
	all := newAccess()
	for _, f := range finders {
		all.Registries = append(all.Registries, f.Registries...)
		all.Queries = append(all.Queries, f.Queries...)
		all.Notes = append(all.Notes, f.Notes...)
		for _, token := range f.Tokens {
			all.addToken(token)
		}
		maps.Copy(all.Env, f.Env)
		maps.Copy(all.Files, f.Files)
		maps.Copy(all.SystemFiles, f.SystemFiles)
	}
	return all
}

func newAccess() Access {
	return Access{Env: map[string]string{}, Files: map[string][]byte{}, SystemFiles: map[string][]byte{}}
}

// addToken keeps the first token for a scope.
func (a *Access) addToken(token Token) {
	if !slices.ContainsFunc(a.Tokens, func(t Token) bool { return t.Scope == token.Scope }) {
		a.Tokens = append(a.Tokens, token)
	}
}

// finder gathers one tool's share of an Access.
type finder struct {
	machine
	Access
	tool string
	// roots go with each registry that is opened from now on.
	roots []byte
}

func (f *finder) note(format string, args ...any) {
	if text := f.tool + ": " + fmt.Sprintf(format, args...); !slices.Contains(f.Notes, text) {
		f.Notes = append(f.Notes, text)
	}
}

// open adds the server at a.
func (f *finder) open(a address, configured bool) {
	r := a.Registry
	r.Tool, r.Configured, r.Roots = f.tool, configured, f.roots
	if !slices.ContainsFunc(f.Registries, func(known Registry) bool { return known.origin() == r.origin() }) {
		f.Registries = append(f.Registries, r)
	}
}

// authorize sends l with each read beneath dir, an escaped path, at a's server.
func (f *finder) authorize(a address, dir string, l login) {
	f.authorizeEntry(Reads+" "+a.origin()+strings.TrimSuffix(dir, "/")+"/*", l)
}

// query allows a POST to one path beneath a, with l.
func (f *finder) query(a address, path string, l login) {
	entry := "POST " + a.origin() + a.path + path
	if _, err := netpolicy.ParseRule(entry); err == nil {
		f.Queries = append(f.Queries, entry)
		f.authorizeEntry(entry, l)
	}
}

func (f *finder) authorizeEntry(entry string, l login) {
	if l.value == "" {
		return
	}
	rule, err := netpolicy.ParseRule(entry)
	if err != nil || strings.ContainsFunc(l.value, func(r rune) bool { return r < ' ' || r == 0x7f }) {
		f.note("left out a token, since it or its path cannot go in a request")
		return
	}
	f.addToken(Token{Scope: rule.String(), Scheme: l.scheme, Value: netpolicy.Sensitive(l.value)})
}

// address is a registry's URL.
type address struct {
	Registry
	// public is the URL less its login, and path its escaped path less a final slash.
	public, path string
	login        login
}

// address parses the value of a setting. It never quotes one, as it may hold a token.
func (f *finder) address(setting, text string) (address, bool) {
	a, ok := parseAddress(text)
	if !ok {
		f.note("left out a value of %s that is not an http:// or https:// address", setting)
	}
	return a, ok
}

func parseAddress(text string) (a address, ok bool) {
	scheme, rest, _ := strings.Cut(strings.TrimSpace(text), "://")
	a.Scheme = strings.ToLower(scheme)
	// People leave characters in a password that a URL may not have.
	authority, _, _ := strings.Cut(rest, "/")
	if at := strings.LastIndexByte(authority, '@'); at >= 0 {
		user, password, _ := strings.Cut(rest[:at], ":")
		a.login, rest = basic(unescape(user), unescape(password)), rest[at+1:]
	}
	a.public = a.Scheme + "://" + rest
	u, err := url.Parse(a.public)
	usualPort := map[string]uint16{"http": 80, "https": 443}[a.Scheme]
	if err != nil || usualPort == 0 || u.User != nil {
		return a, false
	}
	if a.Host, a.Port, err = netpolicy.ParseAuthority(u.Host); a.Port == 0 {
		a.Port = usualPort
	}
	a.path = strings.TrimRight(u.EscapedPath(), "/")
	return a, err == nil
}

func unescape(text string) string {
	if plain, err := url.PathUnescape(text); err == nil {
		return plain
	}
	return text
}

// within reports whether a lies at or beneath outer.
func (a address) within(outer address) bool {
	return a.origin() == outer.origin() && strings.HasPrefix(a.path+"/", outer.path+"/")
}
