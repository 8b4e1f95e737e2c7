package workspace

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// setting is one value of git's config.
type setting struct{ key, value string }

func readConfig(ctx context.Context, g git) (config []setting, err error) {
	// The command line's own settings, which come last, are not the user's.
	out, err := g.output(ctx, nil, "config", "--list", "--show-scope", "-z")
	for pair := range slices.Chunk(splitNUL(out), 2) {
		if len(pair) == 2 && pair[0] != "command" {
			key, value, hasValue := strings.Cut(pair[1], "\n")
			if !hasValue {
				value = "true"
			}
			config = append(config, setting{key, value})
		}
	}
	return config, err
}

func valueOf(config []setting, key string) (value string) {
	for _, s := range config {
		if s.key == key {
			value = s.value
		}
	}
	return value
}

// carriedSettings are the keys that a sandbox gets. None holds a credential,
// once addresses have lost theirs.
var carriedSettings = regexp.MustCompile(`^(` + strings.Join([]string{
	`core\.(filemode|ignorecase|symlinks|autocrlf|eol|safecrlf|quotepath|sparsecheckout|sparsecheckoutcone)`,
	`user\.(name|email)`, `init\.defaultbranch`, `pull\.(rebase|ff)`, `index\.sparse`, `extensions\.partialclone`,
	`remote\..+\.(url|pushurl|fetch|promisor|partialclonefilter)`,
	`branch\..+\.(remote|merge|rebase)`,
	`submodule\.(.+\.)?(url|active)`,
	`filter\.lfs\.(clean|smudge|process|required)`,
}, "|") + `)$`)

var (
	userInfo = regexp.MustCompile(`://[^/]*@`)
	sshUser  = regexp.MustCompile(`^(git\+)?ssh://[^/:@]+@[^@]*$`)
)

// withoutCredentials strips the user, password and query from an address.
func withoutCredentials(value string) string {
	if !strings.Contains(value, "://") || sshUser.MatchString(value) {
		return value
	}
	value = userInfo.ReplaceAllString(value, "://")
	if at := strings.LastIndexByte(value, '@'); at >= 0 { // a password with a slash in it
		value = value[:strings.Index(value, "://")+3] + value[max(at+1, strings.Index(value, "://")+3):]
	}
	value, _, _ = strings.Cut(value, "?")
	return value
}

// guestConfig is the text of the config that stands in for r's.
func (r *repo) guestConfig() string {
	settings := []setting{{"core.repositoryformatversion", "0"}, {"core.bare", "false"}, {"core.logallrefupdates", "true"}}
	if r.objectFormat != "sha1" {
		settings[0].value = "1"
		settings = append(settings, setting{"extensions.objectformat", r.objectFormat})
	}
	for _, s := range r.config {
		if carriedSettings.MatchString(s.key) {
			settings = append(settings, s)
		}
	}
	// Owners and inode numbers differ inside, which would have git read every file again.
	settings = append(settings, setting{"core.checkstat", "minimal"}, setting{"core.trustctime", "false"})

	quote := strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`).Replace
	var text strings.Builder
	for _, s := range settings {
		section, rest, _ := strings.Cut(s.key, ".")
		if dot := strings.LastIndexByte(rest, '.'); dot >= 0 {
			section, rest = fmt.Sprintf(`%s "%s"`, section, quote(withoutCredentials(rest[:dot]))), rest[dot+1:]
		}
		fmt.Fprintf(&text, "[%s]\n\t%s = \"%s\"\n", section, rest, quote(withoutCredentials(s.value)))
	}
	return text.String()
}
