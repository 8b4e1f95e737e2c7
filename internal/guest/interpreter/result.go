package interpreter

import (
	"encoding/json"
	"strings"
)

// result turns a Jupyter MIME bundle into an event.
func result(bundle map[string]json.RawMessage, main bool) event {
	e := event{"type": "result", "is_main_result": main}
	extra := map[string]json.RawMessage{}
	for mime, value := range bundle {
		var text string
		switch field := fieldOf(mime); field {
		case "":
			extra[mime] = value
		case "text":
			_ = json.Unmarshal(value, &text)
			e[field] = unquoted(text)
		case "png", "jpeg", "pdf":
			// Some kernels wrap their base64, and not every decoder takes that.
			_ = json.Unmarshal(value, &text)
			e[field] = strings.ReplaceAll(text, "\n", "")
		default:
			e[field] = value
		}
	}
	if len(extra) > 0 {
		e["extra"] = extra
	}
	return e
}

// fieldOf returns the field of a result that holds a MIME type, or "".
func fieldOf(mime string) string {
	switch mime {
	case "text/plain":
		return "text"
	case "text/html", "text/markdown", "text/latex", "image/png", "image/jpeg", "application/pdf", "application/json", "application/javascript":
		_, subtype, _ := strings.Cut(mime, "/")
		return subtype
	case "image/svg+xml":
		return "svg"
	case "application/vnd.hutch.data+json":
		return "data"
	case "application/vnd.hutch.chart+json":
		return "chart"
	}
	return ""
}

// unquoted takes one pair of enclosing quotes off text.
func unquoted(text string) string {
	if last := len(text) - 1; last > 0 && text[0] == text[last] && (text[0] == '\'' || text[0] == '"') {
		return text[1:last]
	}
	return text
}

// withoutColour takes out a terminal's control sequences.
func withoutColour(text string) string {
	var plain strings.Builder
	for {
		before, rest, found := strings.Cut(text, "\x1b[")
		plain.WriteString(before)
		end := strings.IndexFunc(rest, func(r rune) bool { return r >= '@' && r <= '~' })
		if !found || end < 0 {
			return plain.String()
		}
		text = rest[end+1:]
	}
}
