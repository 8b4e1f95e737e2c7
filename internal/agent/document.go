package agent

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"

	"github.com/pelletier/go-toml/v2"
	"github.com/tailscale/hujson"

	"github.com/hutchbox/hutch/internal/config"
)

// maxSettingsSize allows for ~/.claude.json, which grows with use.
const maxSettingsSize = 64 << 20

// table is a settings file, or a table in one.
type table = map[string]any

// readFile reads a regular file, and never waits on a FIFO.
func readFile(name string, most int64) ([]byte, error) {
	file, err := os.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() || info.Size() > most {
		return nil, errors.Join(err, fmt.Errorf("%s is not a file of up to %d MiB", name, most>>20))
	}
	return io.ReadAll(io.LimitReader(file, most))
}

// readDocument reads TOML, JSON with or without comments, or else NAME=VALUE
// lines. Its errors never quote the file, which may hold credentials.
func readDocument(name string) (table, error) {
	raw, err := readFile(name, maxSettingsSize)
	if err != nil {
		return nil, err
	}
	text, document := []byte(config.Decode(raw)), table{}
	switch ext := path.Ext(name); {
	case len(bytes.TrimSpace(text)) == 0:
	case ext == ".toml":
		if toml.Unmarshal(text, &document) != nil {
			return nil, fmt.Errorf("%s is not valid TOML", name)
		}
	case ext == ".json":
		if !json.Valid(text) {
			text, _ = hujson.Standardize(append(text, '\n'))
		}
		decoder := json.NewDecoder(bytes.NewReader(text))
		decoder.UseNumber()
		if decoder.Decode(&document) != nil || document == nil {
			return nil, fmt.Errorf("%s is not a valid JSON object", name)
		}
	default:
		for line := range strings.Lines(string(text)) {
			if key, value, ok := strings.Cut(strings.TrimPrefix(strings.TrimSpace(line), "export "), "="); ok {
				value, _, _ = strings.Cut(value, " #")
				document[strings.TrimSpace(key)] = strings.Trim(strings.TrimSpace(value), `"'`)
			}
		}
	}
	return document, nil
}

func encodeDocument(name string, document table) ([]byte, error) {
	if path.Ext(name) == ".toml" {
		return toml.Marshal(document)
	}
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	err := encoder.Encode(document)
	return text.Bytes(), err
}

// lookup returns the value at a dotted key, in which * is the first key of a table.
func lookup(document table, key string) any {
	var value any = document
	for name := range strings.SplitSeq(key, ".") {
		inner, _ := value.(table)
		if name == "*" && len(inner) > 0 {
			name = slices.Min(slices.Collect(maps.Keys(inner)))
		}
		value = inner[name]
	}
	return value
}

func textAt(document table, key string) string {
	text, _ := lookup(document, key).(string)
	return strings.TrimSpace(text)
}

// holderOf returns the table that has a dotted key, or nil, and the key's last part.
func holderOf(document table, key string) (table, string) {
	dot := strings.LastIndexByte(key, '.')
	if dot < 0 {
		return document, key
	}
	holder, _ := lookup(document, key[:dot]).(table)
	return holder, key[dot+1:]
}

// merge lays over on base, which then shares its tables.
func merge(base, over table) {
	for key, value := range over {
		old, wasTable := base[key].(table)
		if inner, isTable := value.(table); isTable && wasTable {
			merge(old, inner)
		} else {
			base[key] = value
		}
	}
}

// mapText returns a copy of value with change made to each string and key.
func mapText(value any, change func(string) string) any {
	switch value := value.(type) {
	case string:
		return change(value)
	case []any:
		items := make([]any, len(value))
		for i, item := range value {
			items[i] = mapText(item, change)
		}
		return items
	case table:
		changed := table{}
		for key, item := range value {
			changed[change(key)] = mapText(item, change)
		}
		return changed
	}
	return value
}
