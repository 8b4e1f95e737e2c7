package main

import (
	"encoding/json"

	"github.com/hutchbox/hutch/test/harness"
)

func init() { groups["command"] = benchCommand }

func benchCommand(b *bench) {
	s := harness.Start(b, harness.Options{Flags: []string{"--pool", "0"}})
	var times struct{ SDK, Inside samples }
	b.must(json.Unmarshal([]byte(s.Node("--import", "tsx", "bench/command.ts").Run(b).OK(b)), &times))
	b.compare("a no-op command through the SDK", times.SDK, "`bash -c true` inside", times.Inside, 1.2)
}
