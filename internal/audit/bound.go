package audit

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode/utf8"
)

const (
	maxFields     = 24
	maxFieldName  = 64
	maxFieldValue = 8 << 10
	// maxFieldsSize is shared by all of an event's values.
	maxFieldsSize = 16 << 10
	// shortValue is kept whatever the other values have used.
	shortValue = 256
	// Overhead is what an event counts for beside its fields.
	Overhead = 128
)

// boundFields returns a copy of fields within the limits, with each cut marked.
func boundFields(fields map[string]string) map[string]string {
	if len(fields) == 0 {
		return nil
	}
	bounded := make(map[string]string, min(len(fields), maxFields+1))
	room := maxFieldsSize
	for i, name := range slices.Sorted(maps.Keys(fields)) {
		if i == maxFields {
			bounded["cut"] = fmt.Sprintf("%d more fields", len(fields)-i)
			break
		}
		value := cut(fields[name], min(maxFieldValue, max(room, shortValue)))
		bounded[cut(name, maxFieldName)] = value
		room -= len(value)
	}
	return bounded
}

// cut returns at most limit bytes of text, then a mark, as valid UTF-8.
func cut(text string, limit int) string {
	if len(text) > limit {
		end := limit
		for end > limit-utf8.UTFMax && !utf8.RuneStart(text[end]) {
			end--
		}
		text = fmt.Sprintf("%s[%d bytes cut]", text[:end], len(text)-end)
	}
	return strings.ToValidUTF8(text, "\ufffd")
}

func (e Event) size() int {
	n := Overhead
	for name, value := range e.Fields {
		n += len(name) + len(value)
	}
	return n
}
