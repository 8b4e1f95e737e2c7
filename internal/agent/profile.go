// Package agent knows what a coding agent needs inside a sandbox: its hosts, a
// credential that stays on the host, and copies of its user's settings.
//
// That knowledge is data. A Profile is a TOML file, built in or the user's, and
// docs/agents.md describes its keys.
package agent

import (
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"github.com/hutchbox/hutch/internal/config"
)

//go:embed profiles
var builtIn embed.FS

// ErrNoProfile is wrapped by Load for a name that has none.
var ErrNoProfile = errors.New("there is no agent profile")

// Profile describes one agent. Paths are from the home directory.
type Profile struct {
	Name string `toml:"-"`
	// File is the user's own file for it, if there is one.
	File    string `toml:"-"`
	BuiltIn bool   `toml:"-"`

	About string `toml:"about"`
	// Login says how to get a credential.
	Login string `toml:"login"`
	// Allow holds entries as for --allow.
	Allow []string `toml:"allow"`
	// Env is set in the sandbox, and Pass names the variables copied from the host.
	Env  map[string]string `toml:"env"`
	Pass []string          `toml:"pass"`
	// Moved says where a path is on the host when a variable is set.
	Moved map[string]string `toml:"moved"`
	// Copy lists files and folders, and Settings the files that hutch edits on the way.
	Copy     []string            `toml:"copy"`
	Settings map[string]Settings `toml:"settings"`
	// History lists the folders that are kept for each repository.
	History []string `toml:"history"`
	API     API      `toml:"api"`
	// Credentials are tried in order.
	Credentials []Credential `toml:"credentials"`
}

// Settings says how to copy a JSON or TOML file. Keys are dotted.
type Settings struct {
	// Keep, if set, lists the only top-level keys to copy.
	Keep []string `toml:"keep"`
	Drop []string `toml:"drop"`
	Set  table    `toml:"set"`
}

// API is the model's server.
type API struct {
	// URL is used unless one of the sources in From has another. Then the sandbox
	// is told by Variable, or by the keys in Set.
	URL      string           `toml:"url"`
	From     []string         `toml:"from"`
	Variable string           `toml:"variable"`
	Set      map[string]table `toml:"set"`
	// Requests are entries as for --allow, in which {api} is the URL.
	Requests []string `toml:"requests"`
}

// Credential is one way for the agent to prove who pays.
type Credential struct {
	// Variable holds a placeholder in the sandbox, for the first value in From.
	Variable string   `toml:"variable"`
	From     []string `toml:"from"`
	// Prefix begins the placeholder, for an agent that checks its form.
	Prefix string `toml:"prefix"`
	// Held, in place of those, is a file that the sandbox gets as it is.
	Held string `toml:"held"`
	// URL replaces the API's usual one. Requests are allowed beside the API's, or
	// without them if NotForAPI is set.
	URL       string   `toml:"url"`
	Requests  []string `toml:"requests"`
	NotForAPI bool     `toml:"not-for-api"`
	// Env and Set, which is by file, apply if this credential is used.
	Env   map[string]string `toml:"env"`
	Set   map[string]table  `toml:"set"`
	Renew *Renewal          `toml:"renew"`
}

// Renewal is the OAuth refresh of a token that the agent keeps in a JSON file.
type Renewal struct {
	URL    string `toml:"url"`
	Client string `toml:"client"`
	// These are keys of that file. Expires holds Unix milliseconds; without it,
	// the token is a JWT. Renewed holds a time in RFC 3339.
	RefreshToken string `toml:"refresh-token"`
	IDToken      string `toml:"id-token"`
	Expires      string `toml:"expires"`
	Renewed      string `toml:"renewed"`
}

var (
	profileName  = pattern(`^[a-zA-Z0-9][a-zA-Z0-9._-]{0,63}$`)
	variableName = pattern(`^[a-zA-Z_][a-zA-Z0-9_]*$`)
)

// Names lists the built-in profiles, and the user's in dir.
func Names(dir string) (names []string) {
	ours, _ := builtIn.ReadDir("profiles")
	theirs, _ := os.ReadDir(dir)
	for _, entry := range append(ours, theirs...) {
		if name, ok := strings.CutSuffix(entry.Name(), ".toml"); ok && profileName().MatchString(name) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// BuiltInText returns a built-in profile as it is written, or nil.
func BuiltInText(name string) []byte {
	text, _ := builtIn.ReadFile(path.Join("profiles", name+".toml"))
	return text
}

// Load returns the built-in profile of that name, with the user's file in dir
// laid over it: tables are merged, and any other value is replaced.
func Load(dir, name string) (*Profile, error) {
	missing := fmt.Errorf("%w named %q", ErrNoProfile, name)
	if !profileName().MatchString(name) {
		return nil, missing
	}
	p := &Profile{Name: name}
	document := table{}
	if text := BuiltInText(name); text != nil {
		if err := toml.Unmarshal(text, &document); err != nil {
			return nil, err
		}
		p.BuiltIn = true
	}
	file := filepath.Join(dir, name+".toml")
	if _, err := os.Lstat(file); err == nil && dir != "" {
		text, err := readFile(file, maxSettingsSize)
		if err != nil {
			return nil, err
		}
		var own table
		if err := config.Unmarshal(file, text, new(Profile)); err != nil {
			return nil, err
		}
		if err := config.Unmarshal(file, text, &own); err != nil {
			return nil, err
		}
		merge(document, own)
		p.File = file
	} else if !p.BuiltIn {
		return nil, missing
	}
	text, err := toml.Marshal(document)
	if err == nil {
		err = toml.Unmarshal(text, p)
	}
	if err == nil {
		err = p.check()
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", file, err)
	}
	return p, nil
}

func (p *Profile) check() error {
	paths := slices.Concat(p.Copy, p.History, slices.Collect(maps.Keys(p.Moved)))
	documents := slices.Concat(slices.Collect(maps.Keys(p.Settings)), slices.Collect(maps.Keys(p.API.Set)))
	sources := slices.Clone(p.API.From)
	for _, c := range p.Credentials {
		documents, sources = append(documents, slices.Collect(maps.Keys(c.Set))...), append(sources, c.From...)
		switch {
		case c.Held != "" && c.Variable == "":
			paths = append(paths, c.Held)
		case c.Held != "" || !variableName().MatchString(c.Variable):
			return errors.New(`give each of the credentials either a variable, such as variable = "API_KEY", or a held file`)
		}
		if c.Renew != nil && (len(c.From) != 1 || !strings.Contains(c.From[0], ".json#") || c.Renew.URL == "" || c.Renew.RefreshToken == "") {
			return errors.New(`renew needs a url, a refresh-token and a single source such as from = ["auth.json#token"]`)
		}
	}
	for _, source := range sources {
		if file, _, inFile := strings.Cut(source, "#"); inFile {
			paths = append(paths, file)
		} else if name, ok := strings.CutPrefix(source, "$"); !ok || !variableName().MatchString(name) {
			return fmt.Errorf(`from: %q... is not a source; write "$VARIABLE" or "FILE#KEY"`, source[:min(len(source), 8)])
		}
	}
	for _, name := range documents {
		if ext := path.Ext(name); ext != ".json" && ext != ".toml" {
			return fmt.Errorf("%q is neither .json nor .toml, so hutch cannot edit it; list it in copy", name)
		}
	}
	for _, name := range append(paths, documents...) {
		if !fs.ValidPath(name) || name == "." || name[0] == '~' {
			return fmt.Errorf(`%q is not a path within the home directory; write it like ".config/agent", with no ~/ or final slash`, name)
		}
	}
	return nil
}
