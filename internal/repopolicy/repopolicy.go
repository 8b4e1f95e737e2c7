// Package repopolicy reads a repository's hutch.toml, whose keys are flags of
// `hutch run`. A stranger or an agent may have written it, so it can only tighten
// a run until the user trusts its exact content.
package repopolicy

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/spf13/pflag"

	"github.com/hutchbox/hutch/internal/config"
	"github.com/hutchbox/hutch/internal/datadir"
	"github.com/hutchbox/hutch/internal/netpolicy"
	"github.com/hutchbox/hutch/internal/size"
	"github.com/hutchbox/hutch/internal/workspace"
)

// Name is the file, at the top of the workspace.
const Name = "hutch.toml"

const maxSize = 64 << 10

// denyKey is the one key that is not a flag. It adds to the setting of its name.
const denyKey = "egress-deny"

// Defaults are the sizes that a run has if nobody asks.
type Defaults struct {
	CPUs         int
	Memory, Disk size.Bytes
}

// tightens reports whether a value leaves a run no more than it has without it.
type tightens func(value string, usual Defaults) bool

func always(string, Defaults) bool { return true }
func never(string, Defaults) bool  { return false }

func only(word string) tightens {
	return func(value string, _ Defaults) bool { return strings.EqualFold(value, word) }
}

// A value that cannot be read passes these, for the flag to refuse.
func fewerCPUs(value string, usual Defaults) bool {
	n, _ := strconv.ParseInt(value, 0, 64)
	return n <= int64(usual.CPUs)
}

func atMost(value string, most size.Bytes) bool {
	bytes, _ := size.Parse(value)
	return bytes <= most
}

// keys are all that the file may hold.
var keys = map[string]tightens{
	"hide": always, denyKey: always, "timeout": always, "max-requests": always, "max-secret-uses": always, "max-bytes-sent": always,
	"egress": only(string(netpolicy.Closed)), "isolation": only("gvisor"), "no-toolchains": only("true"),
	// The names of profiles differ by case.
	"agent":  func(value string, _ Defaults) bool { return value == "none" },
	"cpus":   fewerCPUs,
	"memory": func(value string, usual Defaults) bool { return atMost(value, usual.Memory) },
	"disk":   func(value string, usual Defaults) bool { return atMost(value, usual.Disk) },

	"allow": never, "secret": never, "passthrough": never, "publish": never, "env": never, "show": never, "mount": never,
	"template": never, "user": never, "egress-allow-private": never, "egress-host": never,
}

// File is one reading of a hutch.toml.
type File struct {
	Path string
	// Arguments has, by flag, what one would type after it.
	Arguments map[string][]string
	Trust     Trust

	record record
}

// Read reads the file at the top of root, and sets nothing. Its error is an
// fs.ErrNotExist if there is none.
func Read(data datadir.Dir, root string, runFlags *pflag.FlagSet) (*File, error) {
	f := &File{Path: filepath.Join(root, Name)}
	raw, err := readPlain(f.Path)
	if err != nil {
		return nil, err
	}
	known := pflag.NewFlagSet(Name, pflag.ContinueOnError)
	known.StringSlice(denyKey, nil, "")
	runFlags.VisitAll(func(flag *pflag.Flag) {
		if keys[flag.Name] != nil && flag.Name != denyKey {
			known.AddFlag(flag)
		}
	})
	if f.Arguments, err = config.Arguments(f.Path, raw, known); err != nil {
		return nil, err
	}
	for name, values := range f.Arguments {
		for i, value := range values {
			values[i] = fromRoot(root, name, value)
		}
	}
	if _, err := netpolicy.ParseRules(denyKey, f.Denied()); err != nil {
		return nil, fmt.Errorf("%s: %w", f.Path, err)
	}
	f.record = newRecord(data, root, raw)
	f.Trust = f.record.trust()
	return f, nil
}

// readPlain follows no link, which could lead to a file that `apply` changes unasked.
func readPlain(path string) ([]byte, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NOFOLLOW|syscall.O_NONBLOCK, 0)
	var info fs.FileInfo
	if err == nil {
		defer file.Close()
		info, err = file.Stat()
	}
	switch {
	case errors.Is(err, syscall.ELOOP) || err == nil && (!info.Mode().IsRegular() || info.Size() > maxSize):
		return nil, fmt.Errorf("%s must be a plain file of up to 64 KiB, and not a link", path)
	case err != nil:
		return nil, err
	}
	return io.ReadAll(io.LimitReader(file, maxSize))
}

// fromRoot makes a path mean the same from whichever folder a run starts in.
func fromRoot(root, flag, value string) string {
	home, _ := os.UserHomeDir()
	switch {
	case (flag == "hide" || flag == "show") && strings.Contains(strings.TrimSuffix(value, "/"), "/"):
		return filepath.Join(root, value)
	case flag == "mount" && strings.HasPrefix(value, "~/") && home != "":
		return home + value[1:]
	case flag == "mount" && !filepath.IsAbs(value):
		return root + "/" + value
	}
	return value
}

// Denied lists the hosts that the file closes, whatever else allows them.
func (f *File) Denied() []string { return f.Arguments[denyKey] }

// Apply sets flags, and returns the keys that it held back for want of trust.
// The file adds to the command line's lists, and yields to its single values.
func (f *File) Apply(flags *pflag.FlagSet, usual Defaults) (held []string, err error) {
	for _, name := range slices.Sorted(maps.Keys(f.Arguments)) {
		flag, values := flags.Lookup(name), f.Arguments[name]
		if name == denyKey || flag.Changed && !config.Repeats(flag) {
			continue
		}
		if f.Trust != Trusted && slices.ContainsFunc(values, func(value string) bool { return !keys[name](value, usual) }) {
			held = append(held, name)
			continue
		}
		typed := typedVariables(flag)
		for _, value := range values {
			if variable, _, _ := strings.Cut(value, "="); typed[variable] {
				continue
			}
			if err := f.checkLinks(name, value); err != nil {
				return nil, err
			}
			if err := flags.Set(name, value); err != nil {
				return nil, fmt.Errorf("%s: %s: %w", f.Path, name, config.Explain(flag, value, errors.Unwrap(err)))
			}
		}
	}
	return held, nil
}

// checkLinks refuses a mount by way of a link in the repository. Trust covers
// the path's text, and a pull could point the link anywhere.
func (f *File) checkLinks(flag, value string) error {
	if flag != "mount" {
		return nil
	}
	source, _, _ := strings.Cut(value, ":")
	if link, planted := workspace.Resolve(filepath.Dir(f.Path), filepath.Clean(source)); planted {
		return fmt.Errorf("%s: mount: %q is a link that the repository controls; name the folder that it leads to", f.Path, link)
	}
	return nil
}

// typedVariables returns the names that the command line gave to a flag of NAME=VALUE.
func typedVariables(flag *pflag.Flag) map[string]bool {
	typed := map[string]bool{}
	if pairs, ok := flag.Value.(interface{ Names() []string }); ok {
		for _, name := range pairs.Names() {
			typed[name] = true
		}
	}
	return typed
}
