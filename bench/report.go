package main

import (
	"fmt"
	"math"
	"slices"
	"time"
)

const tableHead = "| | p50 | p95 | against | p50 | p95 | result | target |\n|---|--:|--:|---|--:|--:|--:|---|\n"

// samples are the times of one operation.
type samples []time.Duration

// time runs work and adds how long it took.
func (s *samples) time(work func()) {
	start := time.Now()
	work()
	*s = append(*s, time.Since(start))
}

// percentile uses the nearest rank.
func (s samples) percentile(p float64) time.Duration {
	return slices.Sorted(slices.Values(s))[int(math.Ceil(p/100*float64(len(s))))-1]
}

func (s samples) median() time.Duration { return s.percentile(50) }

// per divides each sample among count items.
func (s samples) per(count int) (shares samples) {
	for _, d := range s {
		shares = append(shares, d/time.Duration(count))
	}
	return shares
}

// cells gives no p95 where there are too few samples to have one.
func (s samples) cells() string {
	switch {
	case len(s) == 0:
		return " | "
	case len(s) < 20:
		return millis(s.median()) + " | "
	}
	return millis(s.median()) + " | " + millis(s.percentile(95))
}

func millis(d time.Duration) string {
	ms := d.Seconds() * 1000
	if math.Abs(ms) >= 100 {
		return fmt.Sprintf("%.0f ms", ms)
	}
	if math.Abs(ms) >= 10 {
		return fmt.Sprintf("%.1f ms", ms)
	}
	if math.Abs(ms) >= 0.1 {
		return fmt.Sprintf("%.2f ms", ms)
	}
	return fmt.Sprintf("%.2f µs", ms*1000)
}

// row is one line of the table. Any part may be empty.
type row struct {
	name     string
	times    samples
	against  string
	baseline samples
	result   string
	// target is the goal in words, and met whether result reaches it.
	target string
	met    bool
}

func (b *bench) print(r row) {
	if r.target != "" && r.met {
		r.target += ": met"
	} else if r.target != "" {
		r.target += ": **missed**"
	}
	fmt.Printf("| %s | %s | %s | %s | %s | %s |\n", r.name, r.times.cells(), r.against, r.baseline.cells(), r.result, r.target)
}

// compare prints the ratio of two medians. atMost is its target, or 0 for none.
func (b *bench) compare(name string, times samples, against string, baseline samples, atMost float64) {
	ratio := times.median().Seconds() / baseline.median().Seconds()
	r := row{name: name, times: times, against: against, baseline: baseline, result: fmt.Sprintf("%.2f x", ratio), met: ratio <= atMost}
	if atMost > 0 {
		r.target = fmt.Sprintf("at most %g x", atMost)
	}
	b.print(r)
}
