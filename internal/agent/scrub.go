package agent

import (
	"bytes"
	"maps"
	"regexp"
	"slices"
	"strings"
	"sync"
)

// removed stands where a credential was.
const removed = "REMOVED-BY-HUTCH"

// minKnown is the length under which a value would turn up by chance.
const minKnown = 8

// pattern puts off compiling, which a run without an agent would pay for.
func pattern(alternatives ...string) func() *regexp.Regexp {
	return sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(strings.Join(alternatives, "|")) })
}

const credentialWord = `(?:token|secret|passw(?:or)?d|passphrase|api[_-]?key|access[_-]?key|private[_-]?key|credentials?|authorization|cookie)`

var (
	// tokens are credentials by their form alone, wherever they stand.
	tokens = pattern(
		`\b(?:sk|rk)[-_][\w-]*\d[\w-]{18,}`, `\bsk-(?:ant|proj)-[\w-]{20,}`, `\bgh[pousr]_\w{30,}`, `\bgithub_pat_\w{30,}`, `\bglpat-[\w-]{20,}`,
		`\bxox[a-z]-[\w-]{20,}`, `\bA[KS]IA[0-9A-Z]{16}\b`, `\bAIza[\w-]{35}`, `\bya29\.[\w.-]{20,}`, `\b(?:npm|hf)_[A-Za-z0-9]{30,}`,
		`\beyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,}`, `-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]{40,}(?:-----END [A-Z ]*-----)?`,
	)
	// labelled are credentials by what stands before them, in a setting's command or
	// address. A reference to a variable is none.
	labelled = pattern(
		`(?i)(://)[^/\s@$]+(@)`,
		`(\b(?:Bearer|Basic) +)[\w.~+/=-]{8,}`,
		`((?:`+credentialWord+`|[?&_-]key|[?&]sig)["']?(?:=|: )["']?)(?:(?:Bearer|Basic|token) +\$|(?:(?:Bearer|Basic|token) +)?[^\s"'&$]+)`,
		`(--[\w-]*`+credentialWord+` +["']?)[^\s"'$-][^\s"']*`,
	)
	address = pattern(`https?://[^\s"']+`)
	// opaquePart is a part of an address that may be its key, as in a webhook's.
	opaquePart     = pattern(`[/=][A-Za-z0-9_+-]{24,}`)
	credentialName = pattern(`(?i)`+credentialWord+`$`, `(?:^|[_.-])(?:key|pat|auth|pass)$`)
	credentialFlag = pattern(`(?i)^--?[\w-]*(?:` + credentialWord + `|key)$`)
	// variableKey names a setting whose value is only the name of a variable.
	variableKey = pattern(`(?i)env_?(?:key|var)$`)
	// harmless are the values that a table of variables or headers may keep.
	harmless = pattern(`^(?:\d{0,7}|true|false|(?:Bearer )?\$\{?\w+\}?)$`)
)

// opaqueTables hold values of any kind under names of the user's choice.
var opaqueTables = []string{"env", "environment", "set", "headers", "http_headers", "query_params"}

// scrubber keeps credentials out of what is copied.
type scrubber struct {
	// known are the values of the user's credentials for this agent.
	known []string
	// plain are the variables that hold none.
	plain []string
}

// file returns a file's content without the credentials that can be told by their form.
func (s *scrubber) file(content []byte) []byte {
	for _, value := range s.known {
		if len(value) >= minKnown {
			content = bytes.ReplaceAll(content, []byte(value), []byte(removed))
		}
	}
	if bytes.IndexByte(content, 0) >= 0 {
		return content
	}
	return tokens().ReplaceAllLiteral(content, []byte(removed))
}

func (s *scrubber) text(text string) string {
	text = labelled().ReplaceAllStringFunc(string(s.file([]byte(text))), func(found string) string {
		if strings.HasSuffix(found, "$") {
			return found
		}
		return labelled().ReplaceAllString(found, "${1}${3}${4}${5}"+removed+"${2}")
	})
	return address().ReplaceAllStringFunc(text, func(url string) string {
		return opaquePart().ReplaceAllStringFunc(url, func(part string) string {
			if !strings.ContainsAny(part, "0123456789") {
				return part
			}
			return part[:1] + removed
		})
	})
}

// document edits a table in place, and returns the dotted keys that it changed.
func (s *scrubber) document(document table, name string) (changed []string) {
	for _, key := range slices.Sorted(maps.Keys(document)) {
		text, isText := document[key].(string)
		named := credentialName().MatchString(key) && !variableKey().MatchString(key)
		opaque := slices.Contains(opaqueTables, name) && !slices.Contains(s.plain, key)
		reference := strings.Contains(text, "$") && harmless().MatchString(text)
		if isText && (named && text != "" && !reference || opaque && !harmless().MatchString(text)) {
			delete(document, key)
			changed = append(changed, key)
			continue
		}
		var inner []string
		document[key], inner = s.value(document[key], key)
		for _, rest := range inner {
			changed = append(changed, strings.TrimSuffix(key+"."+rest, "."))
		}
	}
	return changed
}

func (s *scrubber) value(value any, key string) (_ any, changed []string) {
	switch value := value.(type) {
	case table:
		return value, s.document(value, key)
	case string:
		if clean := s.text(value); clean != value {
			return clean, []string{""}
		}
	case []any:
		afterFlag := false
		for i, item := range value {
			text, isText := item.(string)
			var inner []string
			if isText && afterFlag && !strings.HasPrefix(text, "-") && !strings.HasPrefix(text, "$") {
				value[i], inner = removed, []string{""}
			} else {
				value[i], inner = s.value(item, key)
			}
			afterFlag, changed = credentialFlag().MatchString(text), append(changed, inner...)
		}
	}
	return value, slices.Compact(changed)
}
