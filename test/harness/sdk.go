package harness

import (
	"os"
	"regexp"
	"slices"
	"strconv"
)

// Node returns a Node command whose stock SDKs are pointed at the server. It
// runs at the top of the checkout, where "e2b" and "e2b-2.45" can be imported.
func (s *Server) Node(args ...string) Cmd {
	return Cmd{Args: append([]string{"node"}, args...), Env: append(slices.Clone(s.SDKEnv), "HUTCH_TEST_TIER="+s.Tier, "HUTCH_TEST_ROOTLESS="+strconv.FormatBool(s.User)), Dir: Root()}
}

// Script runs an ES module and returns what it printed. It fails t if the module
// throws. env holds NAME=VALUE.
func (s *Server) Script(t T, source string, env ...string) string {
	t.Helper()
	cmd := s.Node("--input-type=module", "--eval", source)
	cmd.Env = append(cmd.Env, env...)
	return cmd.Run(t).OK(t)
}

var somePassed = regexp.MustCompile(`(?m)^\S+ pass [1-9]`)

// NodeTest runs a node:test file, named from the top of the checkout, and fails
// t unless it passes. $HUTCH_TEST_NODE picks its tests by a pattern.
func (s *Server) NodeTest(t T, file string, env ...string) {
	t.Helper()
	cmd := s.Node("--test-reporter=spec")
	if pattern := os.Getenv("HUTCH_TEST_NODE"); pattern != "" {
		cmd.Args = append(cmd.Args, "--test-name-pattern="+pattern)
	}
	cmd.Args = append(cmd.Args, file)
	cmd.Env = append(append(cmd.Env, "NO_COLOR=1"), env...)
	cmd.Timeout = 3 * Patience
	report := cmd.Run(t).OK(t)
	if !somePassed.MatchString(report) {
		t.Fatalf("%s ran no test:\n%s", file, report)
	}
	t.Logf("%s", report)
}
