package test

import (
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/hutchbox/hutch/test/harness"
	"github.com/hutchbox/hutch/test/model"
)

// runWithModel runs an example against a scripted model, checks that it prints
// what its README shows and leaves no sandbox, and returns the tools' results.
func runWithModel(t *testing.T, s *harness.Server, name string, script model.Script, env ...string) []string {
	t.Helper()
	m := model.New(script)
	mock := httptest.NewServer(m)
	defer mock.Close()
	cmd := s.Node(harness.Root("node_modules/.bin/tsx"), harness.Root("examples", name, "main.ts"))
	cmd.Env = append(append(cmd.Env, "OPENAI_BASE_URL="+mock.URL+"/v1", "OPENAI_API_KEY=scripted", "MODEL=scripted"), env...)
	printed := cmd.Run(t).OK(t)
	if readme, err := os.ReadFile(harness.Root("examples", name, "README.md")); err != nil || !strings.HasSuffix(string(readme), "```\n"+printed+"\n```\n") {
		t.Errorf("it did not print what its README shows (%v):\n%s\nthe tools' results: %q", err, printed, m.Results())
	}
	wantNoneListed(t, s, "/v2/sandboxes")
	return m.Results()
}

func TestOpenAIAgentsExample(t *testing.T) {
	t.Parallel()
	s, _ := tenant(t, harness.Shared(t))
	python := model.Use("exec_command", harness.Object{"cmd": "python3 mean.py"})
	results := runWithModel(t, s, "openai-agents", model.Steps(
		python,
		model.Use("exec_command", harness.Object{"cmd": "sed -i 's|/ 2|/ len(values)|' mean.py"}),
		python,
		model.Say("It divided by 2, not by the number of values."),
	))
	if len(results) != 3 || !strings.Contains(results[0], "\n7.5") || !strings.Contains(results[2], "\n5.0") {
		t.Errorf("the model saw %q", results)
	}
	s.Call(t, "GET", "/hutch/v1/audit?kind=command", nil).Want(t, 200, "python3 mean.py")
}

func TestMCPClientExample(t *testing.T) {
	t.Parallel()
	s, _ := tenant(t, harness.Shared(t))
	script := model.Steps(
		model.Use("write_file", harness.Object{"path": "primes.py", "content": "print(sum(all(n % d for d in range(2, n)) for n in range(2, 1000)))\n"}),
		model.Use("run_command", harness.Object{"command": "python3 primes.py"}),
		model.Say("There are 168."),
	)
	runWithModel(t, s, "mcp", script, "HUTCH_URL="+s.URL, "HUTCH_API_KEY="+s.Key)
	// The client passes on only a few variables, and HOME leads to a fresh data directory.
	runWithModel(t, s, "mcp", script, "HOME="+harness.Dir(t), "PATH="+filepath.Dir(harness.Program("hutch"))+":"+os.Getenv("PATH"))
}

func TestRolloutsExample(t *testing.T) {
	harness.NeedsGVisor(t, "memory snapshots")
	t.Parallel()
	s, _ := tenant(t, harness.Shared(t))
	fixes := map[string]string{
		"1": "year % 4 == 0",
		"2": "year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)",
		"3": "year %",
		"4": "True",
	}
	attempt := regexp.MustCompile(`Attempt (\d)`)
	runWithModel(t, s, "rollouts", func(r model.Request) model.Turn {
		fix := fixes[attempt.FindStringSubmatch(r.Body)[1]]
		return model.Steps(model.Use("bash", harness.Object{"command": "sed -i 's/False/" + fix + "/' leap.py"}), model.Say("Fixed."))(r)
	})
}
