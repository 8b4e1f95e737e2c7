package main

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/hutchbox/hutch/test/harness"
)

func init() { groups["density"] = benchDensity }

func benchDensity(b *bench) {
	const count = 200
	s := harness.Start(b, harness.Options{})
	noLeaks := s.WatchLeaks(b)
	before := memory("MemAvailable")
	perSandbox := func() float64 {
		s.Settle(b)
		return (before - memory("MemAvailable")) / count / 1e6
	}

	boxes, errs, times := make([]*harness.Sandbox, count), make([]error, count), make(samples, count)
	var all sync.WaitGroup
	start := time.Now()
	for i := range count {
		all.Go(func() {
			boxes[i], errs[i] = s.TryCreate(nil)
			times[i] = time.Since(start)
		})
	}
	all.Wait()
	b.must(errors.Join(errs...))

	fresh := perSandbox()
	b.print(row{name: "host memory for each idle sandbox", result: fmt.Sprintf("%.1f MB", fresh), target: "at most 22 MB", met: fresh <= 22})
	for _, box := range boxes {
		box.Run(b, "true").OK(b)
	}
	b.print(row{name: "the same, just after a command in each", result: fmt.Sprintf("%.1f MB", perSandbox())})

	for _, box := range boxes {
		box.Kill(b)
	}
	noLeaks()
	// A failed create or a leak has ended the group before this.
	b.print(row{name: "200 creates at once", times: times, result: fmt.Sprintf("all in %.1f s", times.percentile(100).Seconds()), target: "none fails, nothing is left", met: true})
}
