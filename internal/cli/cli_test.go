package cli

import (
	"errors"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/hutchbox/hutch/internal/client"
)

func TestMistakesGetOneLineAndNeedNoServer(t *testing.T) {
	t.Setenv("HUTCH_DATA", t.TempDir())
	t.Setenv("XDG_CONFIG_HOME", t.TempDir())
	t.Setenv("HUTCH_URL", "")
	for _, c := range []struct {
		args   string
		status int
		want   string
	}{
		{"craete --memory 2g", exitUsage, "did you mean `hutch create`?"},
		{"--bogus", exitUsage, "unknown flag"},
		{"create -e A=\xff", exitUsage, "UTF-8"},
		{"ps", exitUsage, "`hutch ls`"},
		{"volume craete x", exitUsage, "`hutch volume create`"},
		{"ls --jsno", exitUsage, "did you mean --json?"},
		{"ls --state asleep", exitUsage, "running, paused, ended"},
		{"ls -m task", exitUsage, "KEY=VALUE"},
		{"pause", exitUsage, "`hutch pause SANDBOX...`"},
		{"inspect a b", exitUsage, `unexpected argument "b"`},
		{"kill --all x", exitUsage, "not both"},
		{"create --cpus 1.5", exitUsage, "whole number"},
		{"create --cpus 0", exitUsage, "--cpus must be above zero"},
		{"create --timeout 0", exitUsage, "5m"},
		{"create -e HUTCH_TEST_UNSET", exitUsage, "export it"},
		{"create --volume cache", exitUsage, "cache:/data"},
		{"create --allow exa_mple..com", exitUsage, "--allow"},
		{"create --allow localhost:5432", exitUsage, "only for `hutch run`"},
		{"create --allow @packages", exitUsage, "only `hutch run`"},
		{"create --secret KEY", exitUsage, "VAR@HOST"},
		{"audit --since 2026", exitUsage, "2026-01-31"},
		{"exec x --nope y", exitOwnFailure, "--nope"},
		{"ls", exitFailure, "`hutch serve`"},
	} {
		root := newRoot()
		root.SetArgs(strings.Fields(c.args))
		var said strings.Builder
		cmd, err := root.ExecuteC()
		status := report(&said, cmd, err)
		if text := said.String(); status != c.status || !strings.Contains(text, c.want) || strings.Count(text, "\n") != 1 {
			t.Errorf("hutch %s: status %d, %q; want %d, %q", c.args, status, text, c.status, c.want)
		}
	}
}

func TestEnvIsReadBackAsItWas(t *testing.T) {
	for _, value := range []string{"plain", "", "http://[::1]:7070", "/a b/it's", "$(false)`false`\\\"\n~*", "~"} {
		text, _ := formatEnv(map[string]string{"V": value}, "sh")
		got, err := exec.CommandContext(t.Context(), "sh", "-c", `eval "$0"; printenv V`, text).Output()
		if err != nil || string(got) != value+"\n" {
			t.Errorf("%q gave %q, %v", text, got, err)
		}
	}
	for value, want := range map[string]string{"http://h:1": "V=http://h:1\n", "/a #b/$c": "V='/a #b/$c'\n", "it's": "V=\"it's\"\n", "'$x": ""} {
		if got, err := formatEnv(map[string]string{"V": value}, "dotenv"); got != want || (err != nil) != (want == "") {
			t.Errorf("%q gave %q, %v", value, got, err)
		}
	}
}

func TestDurationsAsPeopleTypeThem(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"90": 90 * time.Second, "0.5": 500 * time.Millisecond, " 1h30m": 90 * time.Minute, "1.5d": 36 * time.Hour,
		"-1s": 0, "0": 0, "soon": 0, "d": 0, "1m2d": 0, "": 0,
	} {
		var d duration
		if err := d.Set(text); time.Duration(d) != want || (err != nil) != (want == 0) {
			t.Errorf("%q gave %v, %v", text, time.Duration(d), err)
		}
	}
}

func TestNoFailureWrapsRoundToSuccess(t *testing.T) {
	for _, exit := range []client.Exit{{Code: 256}, {Code: -1}, {Signal: 128}, {Code: -256}} {
		if status, _ := errors.AsType[exitStatus](statusOf(exit)); status < 1 || status > 255 {
			t.Errorf("%+v gave %d", exit, status)
		}
	}
}

func TestOnlyLinksWithinTheCopyStay(t *testing.T) {
	for link, want := range map[[2]string]bool{
		{"l", "a/b"}: true, {"d/l", "../a"}: true, {"d/e/l", ".././../a"}: true,
		{"l", "../a"}: false, {"l", "/a"}: false, {"d/l", "../../a"}: false, {"l", "other/../a"}: false, {"l", ".//../a"}: false,
	} {
		if got := staysInside(link[0], link[1]); got != want {
			t.Errorf("%s -> %s: got %v", link[0], link[1], got)
		}
	}
}
