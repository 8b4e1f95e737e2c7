package agent

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/http"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/hutchbox/hutch/internal/egress/credential"
)

// Host is the user's side of a run.
type Host struct {
	Home, GuestHome string
	Getenv          func(name string) string
	// Folder is the workspace, or where the agent starts if there is none.
	Folder string
	// Given has the variables that the user put in the sandbox themselves. One
	// that holds a placeholder is empty.
	Given map[string]string
	// Stored reports whether the secret store has a value for a variable.
	Stored func(variable string) bool
	// Client renews logins.
	Client *http.Client
}

// Setup is what a sandbox needs for the agent.
type Setup struct {
	Env map[string]string
	// Allow holds entries as for --allow.
	Allow []string
	// API is the base URL, if the user chose it.
	API *url.URL
	// Files go in the home directory.
	Files map[string]File
	// Key is nil unless the gateway is to send a credential.
	Key *Key
	// Held is the host's file of which the sandbox has a copy, login and all.
	Held string
	// Notes are for the user.
	Notes []string
}

// File is one of Setup.Files.
type File struct {
	Content []byte
	Mode    fs.FileMode
}

// Key is a credential that stays on the host.
type Key struct {
	Variable, Placeholder string
	// Requests are the only ones that carry it.
	Requests []string
	// Source says where it was found.
	Source string
	// Value is nil if it is the stored secret named for Variable.
	Value func(context.Context) (string, error)
	// Settle returns once no renewal is under way.
	Settle func()
}

// builder makes one Setup.
type builder struct {
	Setup
	profile  *Profile
	host     Host
	scrubber scrubber
	// api is the base URL in use, with no final slash.
	api         string
	placeholder string
	documents   map[string]table
	// leftOut lists what was not copied, by the reason.
	leftOut     map[string][]string
	copiedFiles int
	copiedBytes int64
}

// Prepare reads the user's settings and credentials. It changes nothing.
func (p *Profile) Prepare(host Host) (*Setup, error) {
	b := &builder{
		Setup:   Setup{Env: map[string]string{}, Files: map[string]File{}, Allow: slices.Clone(p.Allow)},
		profile: p, host: host, documents: map[string]table{}, leftOut: map[string][]string{},
	}
	b.scrubber.plain = p.Pass
	for _, c := range p.Credentials {
		for _, source := range c.From {
			b.scrubber.known = append(b.scrubber.known, b.read(source))
		}
	}
	var edits []map[string]table
	if err := b.chooseAPI(); err != nil {
		return nil, err
	}
	if b.API != nil {
		edits = append(edits, p.API.Set)
	}
	chosen, err := b.chooseCredential()
	if err != nil {
		return nil, err
	}
	for _, env := range []map[string]string{p.Env, chosen.Env} {
		for name, value := range env {
			if value = b.expand(value); value != "" {
				b.Env[name] = value
			}
		}
	}
	for _, name := range p.Pass {
		if value := host.Getenv(name); value != "" {
			b.Env[name] = value
		}
	}
	b.copyFiles()
	b.copyGitIdentity()
	if err := b.copySettings(append(edits, chosen.Set)...); err != nil {
		return nil, err
	}
	for _, why := range slices.Sorted(maps.Keys(b.leftOut)) {
		const most = 6
		names := b.leftOut[why]
		if len(names) > most {
			names = append(names[:most], fmt.Sprintf("%d more", len(names)-most))
		}
		b.note("left out of %s's settings (%s): %s", p.Name, why, strings.Join(names, ", "))
	}
	return &b.Setup, nil
}

func (b *builder) note(format string, args ...any) {
	b.Notes = append(b.Notes, fmt.Sprintf(format, args...))
}

func (b *builder) leaveOut(why, name string) { b.leftOut[why] = append(b.leftOut[why], name) }

func (p *Profile) sources() []string {
	sources := slices.Clone(p.API.From)
	for _, c := range p.Credentials {
		sources = append(sources, c.From...)
	}
	return sources
}

// hostPath returns where a path from the home directory is on the host.
func (b *builder) hostPath(name string) string {
	for at := name; at != "."; at = path.Dir(at) {
		complete := true
		moved := os.Expand(b.profile.Moved[at], func(variable string) string {
			complete = complete && b.host.Getenv(variable) != ""
			return b.host.Getenv(variable)
		})
		// A relative one would let the repository choose the settings.
		if complete && filepath.IsAbs(moved) {
			return filepath.Join(moved, name[len(at):])
		}
	}
	return filepath.Join(cmp.Or(b.host.Home, "/nonexistent"), name)
}

// document returns a file of the user's, or nil. The caller must not change it.
func (b *builder) document(name string) table {
	document, known := b.documents[name]
	if !known {
		var err error
		if document, err = readDocument(b.hostPath(name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			b.note("%v, so %s goes without it", err, b.profile.Name)
		}
		b.documents[name] = document
	}
	return document
}

// read returns the value of a source, which is "$VARIABLE" or "FILE#KEY".
func (b *builder) read(source string) string {
	if file, key, inFile := strings.Cut(source, "#"); inFile {
		return textAt(b.document(file), key)
	}
	return strings.TrimSpace(b.host.Getenv(strings.TrimPrefix(source, "$")))
}

// first returns the first of sources that has a value, and that value.
func (b *builder) first(sources []string) (source, value string) {
	for _, source := range sources {
		if value := b.read(source); value != "" {
			return source, value
		}
	}
	return "", ""
}

// describe words a source for the user.
func (b *builder) describe(source string) string {
	if file, _, inFile := strings.Cut(source, "#"); inFile {
		return b.hostPath(file)
	}
	return source
}

var field = pattern(`\{[^{},]+\}`)

// expand fills in the fields of a profile's text.
func (b *builder) expand(text string) string {
	return field().ReplaceAllStringFunc(text, func(whole string) string {
		name := whole[1 : len(whole)-1]
		source, unsigned := strings.CutPrefix(name, "unsigned ")
		switch {
		case name == "api":
			return b.api
		case name == "folder":
			return b.host.Folder
		case name == "now":
			return time.Now().UTC().Format(time.RFC3339)
		case name == "placeholder":
			return b.placeholder
		case name == "placeholder-end":
			return b.placeholder[max(0, len(b.placeholder)-20):]
		case unsigned:
			return withoutSignature(b.read(source))
		case strings.Contains(name, "#") && filepath.IsLocal(name):
			return b.read(name)
		}
		return whole
	})
}

// withoutSignature leaves a JWT's claims readable, and makes it prove nothing.
func withoutSignature(token string) string {
	if parts := strings.Split(token, "."); len(parts) == 3 {
		return parts[0] + "." + parts[1] + ".dW5zaWduZWQ"
	}
	return ""
}

func (b *builder) chooseAPI() error {
	api := b.profile.API
	source, value := b.first(api.From)
	if b.api = strings.TrimRight(cmp.Or(value, api.URL), "/"); value == "" {
		return nil
	}
	parsed, err := url.Parse(b.api)
	if err != nil || parsed.Scheme != "http" && parsed.Scheme != "https" || parsed.Host == "" || parsed.User != nil || strings.ContainsAny(b.api, "?#{}*, ") {
		return fmt.Errorf("the base URL in %s is not of the form https://HOST[:PORT][/PATH], with no password or query", b.describe(source))
	}
	b.API = parsed
	if api.Variable != "" {
		b.Env[api.Variable] = b.api
	}
	return nil
}

// chooseCredential returns the one that is used, which is empty if there is none.
func (b *builder) chooseCredential() (Credential, error) {
	credentials := slices.DeleteFunc(slices.Clone(b.profile.Credentials), func(c Credential) bool { return len(b.requestsOf(c)) == 0 })
	if at := slices.IndexFunc(credentials, b.isGiven); at >= 0 {
		// With --secret, the gateway knows this placeholder too.
		c := credentials[at]
		b.placeholder = cmp.Or(b.host.Given[c.Variable], newPlaceholder(c))
		b.allow(b.requestsOf(c))
		return c, nil
	}
	for _, c := range credentials {
		if c.Held != "" {
			if found, err := b.hold(c); found || err != nil {
				return c, err
			}
		} else if source, value := b.first(c.From); value != "" {
			b.useKey(c, b.describe(source))
			b.Key.Value = func(context.Context) (string, error) { return value, nil }
			if file, key, _ := strings.Cut(source, "#"); c.Renew != nil {
				l := &login{file: b.hostPath(file), key: key, how: *c.Renew, client: b.host.Client, hint: b.profile.Login}
				b.Key.Value, b.Key.Settle = l.token, l.settle
			}
			return c, nil
		}
	}
	for _, c := range credentials {
		if c.Variable != "" && c.Renew == nil && b.host.Stored(c.Variable) {
			b.useKey(c, "the secret store")
			return c, nil
		}
	}
	b.allow(b.requestsOf(Credential{}))
	if b.API == nil && len(b.profile.Credentials) > 0 {
		b.note("found no key or login for %s; %s", b.profile.Name, cmp.Or(b.profile.Login, "export "+b.profile.Credentials[0].Variable))
	}
	return Credential{}, nil
}

func (b *builder) isGiven(c Credential) bool {
	_, given := b.host.Given[c.Variable]
	return given
}

func newPlaceholder(c Credential) string {
	return c.Prefix + credential.Placeholder(c.Variable, []byte(rand.Text()))
}

func (b *builder) useKey(c Credential, source string) {
	b.placeholder = newPlaceholder(c)
	b.Key = &Key{Variable: c.Variable, Placeholder: b.placeholder, Requests: b.requestsOf(c), Source: source, Settle: func() {}}
	if c.NotForAPI {
		b.allow(b.requestsOf(Credential{}))
	}
}

func (b *builder) hold(c Credential) (found bool, err error) {
	content, err := readFile(b.hostPath(c.Held), maxSettingsSize)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	b.Held, b.Files[c.Held] = b.hostPath(c.Held), File{Content: content, Mode: 0o600}
	b.allow(b.requestsOf(c))
	return true, nil
}

func (b *builder) allow(entries []string) { b.Allow = append(b.Allow, entries...) }

// requestsOf lists what the agent sends with c.
func (b *builder) requestsOf(c Credential) (entries []string) {
	api, requests := b.api, c.Requests
	if b.API == nil && c.URL != "" {
		api = strings.TrimRight(c.URL, "/")
	}
	if api != "" && !c.NotForAPI {
		ofAPI := b.profile.API.Requests
		if ofAPI == nil {
			ofAPI = []string{"* {api}/*"}
		}
		requests = slices.Concat(ofAPI, requests)
	}
	for _, request := range requests {
		entries = append(entries, alternatives(strings.ReplaceAll(request, "{api}", api))...)
	}
	return entries
}

// alternatives expands {a,b} as a shell does.
func alternatives(text string) (all []string) {
	before, rest, _ := strings.Cut(text, "{")
	choices, after, found := strings.Cut(rest, "}")
	if !found {
		return []string{text}
	}
	for choice := range strings.SplitSeq(choices, ",") {
		for _, ending := range alternatives(after) {
			all = append(all, before+choice+ending)
		}
	}
	return all
}
