// Package config fills a flag set from the environment and from one TOML file.
//
// The flags are the only definition of the settings. The flag --egress-proxy is
// also the variable HUTCH_EGRESS_PROXY and the key egress-proxy. A flag beats a
// variable, and a variable beats the file. A flag whose name ends in "-file",
// or whose help calls its value `FILE` or `DIR`, is a path: "~/" is expanded in
// it, and in the file it is relative to the file.
package config

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/pflag"
)

const prefix = "HUTCH_"

// Source says where settings come from.
type Source struct {
	// File is the settings file. If it is empty, $HUTCH_CONFIG is, and failing
	// that DefaultFile if it exists.
	File string
	// Partial is for a flag set that has only some of the settings. Keys that
	// it lacks are passed over.
	Partial bool
}

// DefaultFile returns the file that is read unless another is named, or "" for
// a user with no home directory.
func DefaultFile() string {
	if dir := os.Getenv("XDG_CONFIG_HOME"); filepath.IsAbs(dir) {
		return filepath.Join(dir, "hutch", "config.toml")
	}
	if home, err := os.UserHomeDir(); err == nil {
		return filepath.Join(home, ".config", "hutch", "config.toml")
	}
	return ""
}

// Variable returns the name of the environment variable for a flag.
func Variable(flag string) string {
	return prefix + strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))
}

// Load sets each flag that the command line has not. An empty variable counts
// as unset.
func Load(flags *pflag.FlagSet, source Source) error {
	named := cmp.Or(source.File, os.Getenv(Variable("config")))
	path := expandHome(cmp.Or(named, DefaultFile()))
	entries, err := readFile(path, flags)
	if err != nil && (named != "" || !absent(err)) {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(entries)) {
		if flags.Lookup(name) == nil && !source.Partial {
			return fmt.Errorf("%s: unknown setting %q; %s", path, entries[name].key, suggest(name, flags, "`hutch serve --help` lists the settings"))
		}
	}
	var errs []error
	flags.VisitAll(func(flag *pflag.Flag) {
		if flag.Changed {
			// A shell leaves the tilde in --data=~/state.
			if isPath(flag) && flag.Value.Type() == "string" {
				errs = append(errs, flag.Value.Set(expandHome(flag.Value.String())))
			}
			return
		}
		if text := strings.TrimSpace(os.Getenv(Variable(flag.Name))); text != "" {
			if err := setText(flag, text, ""); err != nil {
				errs = append(errs, fmt.Errorf("%s: %w", Variable(flag.Name), err))
			}
		} else if entry, ok := entries[flag.Name]; ok {
			if err := setValue(flag, entry.value, filepath.Dir(path)); err != nil {
				errs = append(errs, fmt.Errorf("%s: %s: %w", path, entry.key, err))
			}
		}
	})
	return cmp.Or(errs...)
}

// absent reports that there is no default file to read. A user whose HOME is
// somebody else's, as after su, cannot even look.
func absent(err error) bool {
	if errors.Is(err, fs.ErrPermission) {
		_, err := os.Lstat(DefaultFile())
		return err != nil
	}
	return errors.Is(err, fs.ErrNotExist)
}

// Misspelt describes each HUTCH_ variable that names no setting but nearly
// does. Others are let be: Kubernetes, for one, sets variables with that prefix.
func Misspelt(flags *pflag.FlagSet) []string {
	var found []string
	for _, pair := range os.Environ() {
		variable, _, _ := strings.Cut(pair, "=")
		rest, ok := strings.CutPrefix(variable, prefix)
		name := normalize(rest)
		if !ok || flags.Lookup(name) != nil {
			continue
		}
		if near, edits := nearest(name, flags); near != "" && edits <= 1+len(name)/8 {
			found = append(found, fmt.Sprintf("%s is not a setting; did you mean %s?", variable, Variable(near)))
		}
	}
	return found
}

func normalize(key string) string {
	return strings.ToLower(strings.NewReplacer("_", "-", ".", "-").Replace(key))
}

func expandHome(path string) string {
	if home, err := os.UserHomeDir(); err == nil && (path == "~" || strings.HasPrefix(path, "~/")) {
		return home + path[1:]
	}
	return path
}
