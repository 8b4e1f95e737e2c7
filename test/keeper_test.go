package test

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/hutchbox/hutch/test/harness"
)

func TestSandboxesOutliveAKilledKeeper(t *testing.T) {
	harness.NeedsGVisor(t, "machines that outlive their keeper")
	s := harness.Start(t, harness.Options{Flags: []string{"--pool", "0"}})
	b := s.Create(t, nil)
	b.Run(t, `echo kept > /dev/shm/memory; sleep 1000 &> /dev/null & echo $! > ~/pid`).OK(t)
	find := func(prefix string) (pids []int) {
		for _, process := range s.Processes() {
			if strings.HasPrefix(process.Command, "hutch-gvisor "+prefix) {
				pids = append(pids, process.Pid)
			}
		}
		return pids
	}
	for _, serverToo := range []bool{false, true} {
		keepers, kernels := find("keeper"), find("kernel")
		if len(keepers) != 1 || len(kernels) == 0 {
			t.Fatalf("found keepers %v and kernels %v", keepers, kernels)
		}
		if serverToo {
			s.Kill(t)
		}
		if err := syscall.Kill(keepers[0], syscall.SIGKILL); err != nil {
			t.Fatal(err)
		}
		if serverToo {
			s.Start(t)
		}
		harness.Eventually(t, func() error {
			if slices.ContainsFunc(find("kernel"), func(pid int) bool { return slices.Contains(kernels, pid) }) {
				return fmt.Errorf("one of the kernels %v has not been replaced", kernels)
			}
			return nil
		})
		const want = "kept\nsleep\n"
		harness.Eventually(t, func() error {
			got, err := b.TryRun("", `cat /dev/shm/memory /proc/$(cat ~/pid)/comm`)
			if err == nil && got.Stdout != want {
				t.Fatalf("got %v, want %q", got, want)
			}
			return err
		})
	}
	b.Pause(t)
	b.Connect(t)
	b.Run(t, `kill $(cat ~/pid)`).OK(t)
}

func TestKillEndsASandboxWhoseKernelHangs(t *testing.T) {
	harness.NeedsGVisor(t, "a kernel of its own")
	t.Parallel()
	s := startUnpooled(t, harness.Options{})
	check := s.WatchLeaks(t)
	box := s.Create(t, nil)
	for _, process := range s.Processes() {
		if strings.HasPrefix(process.Command, "hutch-gvisor kernel") {
			if err := syscall.Kill(process.Pid, syscall.SIGSTOP); err != nil {
				t.Fatal(err)
			}
		}
	}
	paused := make(chan harness.Reply, 1)
	go func() {
		reply, _ := s.Try(http.MethodPost, box.Path()+"/pause", nil)
		paused <- reply
	}()
	harness.Eventually(t, func() error {
		if len(savesOf(t, s)) == 0 {
			return errors.New("the pause has not begun")
		}
		return nil
	})
	box.Kill(t)
	(<-paused).Want(t, http.StatusNotFound)
	if reason := statusOf(t, box).EndReason; reason != "killed" {
		t.Errorf("ended by %q", reason)
	}
	check()
}
