package main

import (
	"fmt"
	"time"

	"github.com/hutchbox/hutch/test/harness"
)

func init() { groups["first-command"] = benchFirstCommand }

func benchFirstCommand(b *bench) {
	const name = "create and first command, less the command: "
	runc := runcBaseline(b)
	hits := timeFirstCommands(b, harness.Options{}, runc)
	b.compare(name+"pool hit", hits, runc.name, runc.times, 0.3)
	runsc := runscBaseline(b)
	misses := timeFirstCommands(b, harness.Options{Flags: []string{"--pool", "0"}}, runsc)
	b.compare(name+"pool empty", misses, runsc.name, runsc.times, 1.6)
}

// timeFirstCommands alternates creates with runs of the baseline.
func timeFirstCommands(b *bench, options harness.Options, against *baseline) (times samples) {
	const rounds, repeats = 25, 5
	s := harness.Start(b, options)
	defer s.KillAll(b)
	s.Create(b, nil).Kill(b)
	idle := machines(s.Settle(b))
	for range rounds {
		awaitPool(b, s, idle)
		against.sample()
		start := time.Now()
		box := s.Create(b, nil)
		b.must(runTrue(box))
		whole := time.Since(start)

		var command samples
		for range repeats {
			rest() // the pool refills once the first command has ended
			command.time(func() { b.must(runTrue(box)) })
		}
		times = append(times, whole-command.median())
		box.Kill(b)
	}
	return times
}

// awaitPool waits until the server has as many machines as when it was idle.
func awaitPool(b *bench, s *harness.Server, idle int) {
	harness.Eventually(b, func() error {
		if now := machines(s.Footprint()); now != idle {
			return fmt.Errorf("the pool is not as it was: %d machines, not %d", now, idle)
		}
		return nil
	})
}
