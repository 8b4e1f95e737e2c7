package main

import (
	"encoding/json"

	"github.com/hutchbox/hutch/internal/template"
	"github.com/hutchbox/hutch/test/harness"
)

func init() { groups["interpreter"] = benchInterpreter }

func benchInterpreter(b *bench) {
	s := harness.Start(b, harness.Options{Templates: []string{template.Interpreter}})
	cmd := s.Node("--import", "tsx", "bench/interpreter.ts")
	cmd.Env = append(cmd.Env, "IPYTHONDIR="+harness.Dir(b))
	cmd.Timeout = 5 * harness.Patience
	var times struct{ First, Cell, NativeFirst, NativeCell samples }
	b.must(json.Unmarshal([]byte(cmd.Run(b).OK(b)), &times))
	b.compare("create until the first cell returns, pool hit", times.First, "a cold Jupyter kernel on the host", times.NativeFirst, 0.1)
	b.compare("a trivial cell through the SDK", times.Cell, "the same on a native kernel", times.NativeCell, 2)
}
