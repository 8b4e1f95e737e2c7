package test

import (
	"image/png"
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
	t.Run("the fixes example", func(t *testing.T) { example(t, "fixes") })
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
