package main

import (
	"fmt"
	"time"

	"github.com/hutchbox/hutch/test/harness"
)

func init() { groups["create"] = benchCreate }

func benchCreate(b *bench) {
	runc := runcBaseline(b)
	create, toCommand := timeCreates(b, harness.Options{}, runc)
	b.compare("create, pool hit", create, runc.name, runc.times, 0.15)
	b.compare("create and first command, less the command: pool hit", toCommand, runc.name, runc.times, 0.3)

	runsc := runscBaseline(b)
	create, toCommand = timeCreates(b, harness.Options{Flags: []string{"--pool", "0"}}, runsc)
	b.compare("create, pool empty", create, runsc.name, runsc.times, 0)
	b.compare("create and first command, less the command: pool empty", toCommand, runsc.name, runsc.times, 1.6)
}

// timeCreates alternates creates with runs of the baseline.
func timeCreates(b *bench, options harness.Options, against *baseline) (create, toCommand samples) {
	const rounds, repeats = 40, 5
	s := harness.Start(b, options)
	defer s.KillAll(b)
	s.Create(b, nil).Kill(b)
	idle := len(s.Settle(b)["processes"])
	for range rounds {
		harness.Eventually(b, func() error {
			if now := len(s.Processes()); now != idle {
				return fmt.Errorf("the pool is not as it was: %d processes, not %d", now, idle)
			}
			return nil
		})
		against.sample()

		var box *harness.Sandbox
		start := time.Now()
		create.time(func() { box = s.Create(b, nil) })
		box.Run(b, "true").OK(b)
		whole := time.Since(start)

		var command samples
		for range repeats {
			command.time(func() { box.Run(b, "true").OK(b) })
		}
		toCommand = append(toCommand, whole-command.median())
		box.Kill(b)
	}
	return create, toCommand
}
