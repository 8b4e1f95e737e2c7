package cli

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"github.com/hutchbox/hutch/internal/datadir"
	"github.com/hutchbox/hutch/internal/repopolicy"
	"github.com/hutchbox/hutch/internal/size"
)

type policyRig struct {
	data datadir.Dir
	root string
}

func newPolicyRig(t *testing.T) policyRig { return policyRig{datadir.Dir(t.TempDir()), t.TempDir()} }

// apply returns the flags of a run that was given args, with text as its hutch.toml.
func (r policyRig) apply(t *testing.T, text string, trust bool, args ...string) (flags *pflag.FlagSet, held []string, err error) {
	t.Helper()
	flags = runCommand().Flags()
	if err := os.WriteFile(filepath.Join(r.root, repopolicy.Name), []byte(text), 0o644); err != nil || flags.Parse(args) != nil {
		t.Fatal(err, args)
	}
	file, err := repopolicy.Read(r.data, r.root, flags)
	if err == nil && trust {
		if err = file.Grant(); err == nil {
			file, err = repopolicy.Read(r.data, r.root, flags)
		}
	}
	if err == nil {
		held, err = file.Apply(flags, repopolicy.Defaults{CPUs: 4, Memory: 8 * size.GiB, Disk: 64 * size.GiB})
	}
	return flags, held, err
}

func TestAnUntrustedFileSetsOnlyWhatTightens(t *testing.T) {
	t.Setenv("MINE", "x")
	for tightens, lines := range map[bool][]string{
		true: {
			`hide = ["a"]`, `timeout = "1h"`, `max-requests = 5`, `max-secret-uses = 5`, `max-bytes-sent = "1m"`, `cpus = 4`, `memory = "8g"`,
			`disk = "1g"`, `egress = "Closed"`, `isolation = "gvisor"`, `agent = "none"`, `no-toolchains = true`,
		},
		false: {
			`cpus = 5`, `cpus = "0x10"`, `memory = "9g"`, `disk = "1t"`, `egress = "open"`, `egress = "ask"`, `egress = "learn"`, `isolation = "container"`,
			`agent = "claude"`, `agent = "None"`, `no-toolchains = false`, `allow = ["@packages"]`, `secret = ["MINE@a.test"]`, `passthrough = ["a.test"]`, `publish = [3000]`,
			`env = ["MINE"]`, `env = { A = "b" }`, `show = [".env"]`, `mount = ["~/.ssh"]`, `template = "base"`, `user = "root"`,
			`egress-allow-private = ["127.0.0.1/32"]`, `egress-host = ["a.test=127.0.0.1"]`,
		},
	} {
		for _, line := range lines {
			name, _, _ := strings.Cut(line, " ")
			r := newPolicyRig(t)
			if flags, held, err := r.apply(t, line, false); err != nil || flags.Changed(name) != tightens || slices.Contains(held, name) == tightens {
				t.Errorf("untrusted, %s: set %v, held %v, %v", line, flags.Changed(name), held, err)
			}
			if tightens {
				continue
			}
			if flags, held, err := r.apply(t, line, true); err != nil || !flags.Changed(name) || held != nil {
				t.Errorf("trusted, %s: set %v, held %v, %v", line, flags.Changed(name), held, err)
			}
		}
	}
}

func TestTrustCoversOneContentInOneFolder(t *testing.T) {
	const text = `allow = ["a.test"]`
	r := newPolicyRig(t)
	trusted := func(r policyRig, text string, grant bool) bool {
		_, held, err := r.apply(t, text, grant)
		return err == nil && held == nil
	}
	if !trusted(r, text, true) || !trusted(r, text, false) {
		t.Error("trust did not last")
	}
	if trusted(r, text+"\n", false) || trusted(policyRig{r.data, t.TempDir()}, text, false) {
		t.Error("trust spread to other content, or another folder")
	}
	if err := repopolicy.Revoke(r.data, r.root); err != nil || trusted(r, text, false) {
		t.Errorf("trust outlasted its revoking: %v", err)
	}
}

func TestTheCommandLineWinsAndListsAddUp(t *testing.T) {
	r := newPolicyRig(t)
	text := "\ufeffmemory = '1g'\r\nallow = ['b.test']\r\nmount = 'data:/data'\r\n[env]\r\nA = 'file'\r\nB = 'file'\r\n"
	flags, _, err := r.apply(t, text, true, "--memory=2g", "--allow=a.test", "--env=A=typed")
	if err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string]string{"memory": "2GiB", "allow": "[a.test,b.test]", "mount": r.root + "/data:/data", "env": "A=typed"} {
		if got := flags.Lookup(name).Value.String(); !strings.Contains(got, want) {
			t.Errorf("%s is %s, want %s", name, got, want)
		}
	}
}

func TestTrustDoesNotCoverWhereTheRepositorysLinksLead(t *testing.T) {
	r := newPolicyRig(t)
	if err := os.Symlink(filepath.Dir(t.TempDir()), filepath.Join(r.root, "data")); err != nil {
		t.Fatal(err)
	}
	for _, mount := range []string{"data", "data/inner:/data:rw", r.root + "/data", "missing/../data"} {
		if _, _, err := r.apply(t, "mount = '"+mount+"'", true); err == nil || !strings.Contains(err.Error(), "is a link") {
			t.Errorf("%s: %v", mount, err)
		}
	}
}

func TestABadHutchTomlNamesItsFault(t *testing.T) {
	r := newPolicyRig(t)
	for text, want := range map[string]string{
		`name = "x"`:                `unknown setting "name"`,
		`data = "/tmp"`:             `unknown setting "data"`,
		`memory = "lots"`:           `memory: "lots"`,
		`cpus = [1, 2]`:             "give one value",
		`egress-deny = ["a b c"]`:   "egress-deny",
		"\nhide = “x”":              "hutch.toml:2",
		strings.Repeat("#", 65<<10): "64 KiB",
	} {
		if _, _, err := r.apply(t, text, false); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.30q: got %v, want %q", text, err, want)
		}
	}
	root := t.TempDir()
	if err := os.Symlink(filepath.Join(r.root, repopolicy.Name), filepath.Join(root, repopolicy.Name)); err != nil {
		t.Fatal(err)
	}
	if _, err := repopolicy.Read(r.data, root, runCommand().Flags()); err == nil || !strings.Contains(err.Error(), "not a link") {
		t.Errorf("a link: %v", err)
	}
}
