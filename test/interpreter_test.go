package test

import (
	"errors"
	"image/png"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hutchbox/hutch/internal/template"
	"github.com/hutchbox/hutch/test/harness"
)

func TestCodeInterpreter(t *testing.T) {
	s := harness.Start(t, harness.Options{Templates: []string{template.Interpreter}})

	t.Run("the stock SDK", func(t *testing.T) { s.NodeTest(t, "test/sdk/interpreter.test.mjs") })

	// example returns the directory that it ran in.
	example := func(t *testing.T, name string) string {
		cmd := s.Node(harness.Root("node_modules/.bin/tsx"), harness.Root("examples", name, "main.ts"))
		cmd.Dir = harness.Dir(t)
		printed := cmd.Run(t).OK(t)
		if readme, err := os.ReadFile(harness.Root("examples", name, "README.md")); err != nil || !strings.HasSuffix(string(readme), "```\n"+printed+"\n```\n") {
			t.Errorf("it did not print what its README shows (%v):\n%s", err, printed)
		}
		return cmd.Dir
	}
	t.Run("the fixes example", func(t *testing.T) {
		harness.NeedsGVisor(t, "memory snapshots")
		example(t, "fixes")
	})
	t.Run("the chart example", func(t *testing.T) {
		file, err := os.Open(filepath.Join(example(t, "chart"), "chart.png"))
		if err != nil {
			t.Fatal(err)
		}
		defer file.Close()
		if picture, err := png.Decode(file); err != nil || picture.Bounds().Dx() < 300 {
			t.Errorf("chart.png is no picture of a chart: %v", err)
		}
	})
}

func TestTheFirstInterpreterCreateStartsItsBuildAndSaysSo(t *testing.T) {
	tools := harness.Dir(t)
	endless := "#!/bin/sh\necho 'I: installing remaining packages' >&2\nexec sleep 600\n"
	if err := os.WriteFile(filepath.Join(tools, "mmdebstrap"), []byte(endless), 0o755); err != nil {
		t.Fatal(err)
	}
	s := harness.Start(t, harness.Options{Flags: []string{"--queue-timeout", "100ms", "--pool", "0"}, Env: []string{"PATH=" + tools + ":" + os.Getenv("PATH")}})
	create := func(says ...string) {
		s.Call(t, "POST", "/v2/sandboxes", harness.Object{"templateID": template.Interpreter}).Want(t, http.StatusServiceUnavailable, says...)
	}
	create("code-interpreter-v1 is being built")
	harness.Eventually(t, func() error {
		if !strings.Contains(s.Log(), `template=code-interpreter-v1 step="installing packages"`) {
			return errors.New("the build has not logged its progress")
		}
		return nil
	})
	create("installing packages")
}
