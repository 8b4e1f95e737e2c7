package test

import (
	"errors"
	"fmt"
	"net/http"
	"sync"
	"testing"

	"github.com/hutchbox/hutch/test/harness"
)

func TestBurstOfCreatesAllSucceedAndLeaveNothing(t *testing.T) {
	const count = 200
	s := harness.Start(t, harness.Options{})
	noLeaks := s.WatchLeaks(t)
	idle := s.Footprint()

	boxes := make([]*harness.Sandbox, count)
	atOnce := func(step func(i int) error) {
		t.Helper()
		errs := make([]error, count)
		var all sync.WaitGroup
		for i := range count {
			all.Go(func() { errs[i] = step(i) })
		}
		all.Wait()
		if err := errors.Join(errs...); err != nil {
			t.Fatalf("%.3000v", err)
		}
	}
	atOnce(func(i int) (err error) {
		boxes[i], err = s.TryCreate(nil)
		return err
	})
	atOnce(func(i int) error {
		got, err := boxes[i].TryRun("", `printf %s "$E2B_SANDBOX_ID"`)
		if err == nil && got.Stdout != boxes[i].ID {
			err = fmt.Errorf("%s answered %v", boxes[i].ID, got)
		}
		return err
	})

	// The check for leaks means something only if it sees sandboxes.
	busy := s.Footprint()
	kinds := []string{"processes", "mounts"}
	if !harness.OnContainers() {
		kinds = append(kinds, "files")
	}
	if len(idle["cgroups"]) > 0 {
		kinds = append(kinds, "cgroups")
	}
	for _, kind := range kinds {
		if len(busy[kind]) < count {
			t.Errorf("%d sandboxes show only %d %s", count, len(busy[kind]), kind)
		}
	}

	atOnce(func(i int) error {
		reply, err := s.Try(http.MethodDelete, boxes[i].Path(), nil)
		if err == nil && reply.Status != http.StatusNoContent {
			err = fmt.Errorf("kill: %v", reply)
		}
		return err
	})
	noLeaks()
}
