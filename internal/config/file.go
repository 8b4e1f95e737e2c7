package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/pelletier/go-toml/v2"
	"github.com/spf13/pflag"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const maxFileSize = 1 << 20

// entry is one setting in the file, under the key as it was written.
type entry struct {
	key   string
	value any
}

// readFile returns the file's entries by flag name.
func readFile(path string, flags *pflag.FlagSet) (map[string]entry, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("cannot read the settings file: %w", err)
	}
	defer file.Close()
	raw, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	if err != nil {
		return nil, fmt.Errorf("cannot read the settings file: %w", err)
	}
	if len(raw) > maxFileSize {
		return nil, fmt.Errorf("%s is over 1 MiB; name a TOML settings file", path)
	}
	text := Decode(raw)
	var document map[string]any
	if err := toml.Unmarshal([]byte(text), &document); err != nil {
		return nil, syntaxError(path, text, err)
	}
	entries := map[string]entry{}
	if err := flatten(entries, "", document, flags); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return entries, nil
}

// Decode returns a text file as UTF-8 with Unix line ends, whether it was saved
// as UTF-8 or UTF-16, with a byte order mark or without. Bytes of any other
// encoding become U+FFFD.
func Decode(raw []byte) string {
	unmarked := unicode.UTF8
	switch bytes.IndexByte(raw, 0) {
	case 0:
		unmarked = unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM)
	case 1:
		unmarked = unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM)
	}
	// These decoders replace what they cannot read, and so never fail.
	decoded, _, _ := transform.Bytes(unicode.BOMOverride(unmarked.NewDecoder()), raw)
	text := strings.ToValidUTF8(string(decoded), "\ufffd")
	return strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(strings.TrimPrefix(text, "\ufeff"))
}

func syntaxError(path, text string, err error) error {
	reason := strings.TrimPrefix(err.Error(), "toml: ")
	decodeErr, ok := errors.AsType[*toml.DecodeError](err)
	if !ok {
		return fmt.Errorf("%s: %s", path, reason)
	}
	row, _ := decodeErr.Position()
	hint := `write each setting once, as key = "value"`
	if lines := strings.Split(text, "\n"); row >= 1 && row <= len(lines) {
		switch line := lines[row-1]; {
		case strings.ContainsAny(line, "“”‘’"):
			hint = `use straight quotes (")`
		case strings.Contains(line, "\u00a0"):
			hint = "replace the no-break space with a plain one"
		case strings.Contains(line, `\`):
			hint = "put text that holds a backslash in single quotes"
		}
	}
	return fmt.Errorf("%s:%d: %s; %s", path, row, reason, hint)
}

// flatten reads a table as a prefix, so that "proxy" in [egress] is egress-proxy.
func flatten(entries map[string]entry, prefix string, table map[string]any, flags *pflag.FlagSet) error {
	for key, value := range table {
		key = prefix + key
		name := normalize(key)
		if inner, ok := value.(map[string]any); ok && !takesPairs(flags.Lookup(name)) {
			if err := flatten(entries, key+".", inner, flags); err != nil {
				return err
			}
			continue
		}
		if other, ok := entries[name]; ok {
			return fmt.Errorf("%q and %q are the same setting; keep one", min(key, other.key), max(key, other.key))
		}
		entries[name] = entry{key, value}
	}
	return nil
}

// takesPairs reports whether a flag is a list of KEY=VALUE.
func takesPairs(flag *pflag.Flag) bool {
	if flag == nil {
		return false
	}
	placeholder, _ := pflag.UnquoteUsage(flag)
	return strings.Contains(placeholder, "=") || strings.HasPrefix(flag.Value.Type(), "stringTo")
}
