package packages

import (
	"cmp"
	"encoding/base64"
	"regexp"
	"strings"
)

// login is the two halves of an Authorization header. The zero value is none.
type login struct{ scheme, value string }

func basic(user, password string) login {
	if user == "" && password == "" {
		return login{}
	}
	return login{"Basic", base64.StdEncoding.EncodeToString([]byte(user + ":" + password))}
}

// netrcEntry is one machine of a .netrc, or of apt's auth.conf.
type netrcEntry struct{ machine, user, password string }

var netrcWord = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|\S+`)

// parseNetrc leaves out the entry "default", which would go to every host.
func parseNetrc(text string) (entries []netrcEntry) {
	entry, key, inMacro := &netrcEntry{}, "", false
	for line := range strings.Lines(text) {
		if inMacro {
			inMacro = strings.TrimSpace(line) != ""
			continue
		}
		for _, word := range netrcWord.FindAllString(line, -1) {
			if key == "" && word[0] == '#' {
				break
			}
			if len(word) > 1 && word[0] == '"' && word[len(word)-1] == '"' {
				word = strings.NewReplacer(`\"`, `"`, `\\`, `\`).Replace(word[1 : len(word)-1])
			}
			switch key {
			case "":
				if key = word; word == "default" {
					entry, key = &netrcEntry{}, ""
				}
				continue
			case "machine":
				entries = append(entries, netrcEntry{machine: word})
				entry = &entries[len(entries)-1]
			case "login", "user":
				entry.user = word
			case "password":
				entry.password = word
			case "macdef":
				inMacro = true
			}
			key = ""
		}
	}
	return entries
}

// netrcLogin returns what the user's .netrc has for a's host.
func (f *finder) netrcLogin(a address) login {
	for _, entry := range parseNetrc(f.text(cmp.Or(f.env["NETRC"], f.home(".netrc")))) {
		if name := strings.ToLower(entry.machine); name == a.String() || name == a.WithPort(a.Port) {
			return basic(entry.user, entry.password)
		}
	}
	return login{}
}
