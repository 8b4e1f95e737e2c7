package config

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"
	"github.com/spf13/pflag"
)

// Unmarshal reads the TOML file at path, whose content is raw, into a value that
// must have a field for each key.
func Unmarshal(path string, raw []byte, into any) error {
	text := Decode(raw)
	err := toml.NewDecoder(strings.NewReader(text)).DisallowUnknownFields().Decode(into)
	if unknown, ok := errors.AsType[*toml.StrictMissingError](err); ok {
		row, _ := unknown.Errors[0].Position()
		return fmt.Errorf("%s:%d: unknown key %q", path, row, strings.Join(unknown.Errors[0].Key(), "."))
	} else if err != nil {
		return syntaxError(path, text, err)
	}
	return nil
}

// Arguments reads a TOML file whose keys are flags, and sets none of them. By
// flag, it returns what one would type after it, once for each use.
func Arguments(path string, raw []byte, flags *pflag.FlagSet) (map[string][]string, error) {
	var document map[string]any
	if err := Unmarshal(path, raw, &document); err != nil {
		return nil, err
	}
	entries := map[string]entry{}
	if err := flatten(entries, "", document, flags); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	arguments := map[string][]string{}
	for _, name := range slices.Sorted(maps.Keys(entries)) {
		flag, entry := flags.Lookup(name), entries[name]
		if flag == nil {
			return nil, fmt.Errorf("%s: unknown setting %q; %s", path, entry.key, suggest(name, flags, "it takes "+names(flags)))
		}
		items, err := itemsOf(entry.value)
		if err == nil && len(items) != 1 && !Repeats(flag) {
			err = errors.New("give one value, not a list")
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %s: %w", path, entry.key, err)
		}
		arguments[name] = items
	}
	return arguments, nil
}

// Repeats reports whether each use of a flag adds to it.
func Repeats(flag *pflag.Flag) bool {
	return isList(flag) || strings.Contains(flag.Usage, "(repeatable)")
}
