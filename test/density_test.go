package test

import (
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/hutchbox/hutch/test/harness"
)

var forkChildren = flag.Int("fork-children", 6, "the children of the wide fork, up to 100")

func TestWideForkGivesEachChildItsOwnCopy(t *testing.T) {
	harness.NeedsGVisor(t, "memory snapshots")
	t.Parallel()
	s := startUnpooled(t, harness.Options{})
	noLeaks := s.WatchLeaks(t)
	box := s.Create(t, nil)
	leaveMarks(t, box, "a")
	children := forkInto(t, box, *forkChildren)
	drawn := map[string]bool{}
	for _, child := range children {
		drawn[child.Run(t, "od -An -N8 -tx8 /dev/urandom").OK(t)] = true
		wantMarks(t, child, "a holds-a")
	}
	if len(drawn) != len(children) {
		t.Errorf("%d children drew %d different random numbers", len(children), len(drawn))
	}
	for _, each := range append(children, box) {
		each.Kill(t)
	}
	noLeaks()
}

func TestOnlyASandboxWithMountsHasAFileServer(t *testing.T) {
	harness.NeedsGVisor(t, "a file server")
	t.Parallel()
	dir := usersDir(t)
	s := startUnpooled(t, harness.Options{Flags: []string{"--allow-mount", dir + ":rw"}})
	wantFileServers := func(want int) {
		t.Helper()
		servers := slices.DeleteFunc(s.Processes(), func(p harness.Process) bool { return !strings.HasPrefix(p.Command, "hutch-gvisor files") })
		if len(servers) != want {
			t.Fatalf("want %d file servers, got %v", want, servers)
		}
	}
	plain := s.Create(t, nil)
	// Its kernel answers for the empty mount, under a filter that kills it for a stray call.
	const poke = `cd /.hutch/shares; stat -f . && stat . >/dev/null || exit
		{ touch new; mkdir new; ln -s a new; mkfifo new; chmod 777 .; chown 1 .; touch .; sync .; cat gone; } 2>/dev/null; ls -A`
	if got := plain.RunAs(t, "root", poke+" | wc -l").OK(t); !strings.HasSuffix(got, "\n0") {
		t.Errorf("the empty mount shows %q", got)
	}
	plain.Run(t, "cd /.hutch/shares; sleep 600 >/dev/null 2>&1 &").OK(t)
	plain.Pause(t)
	plain.Connect(t)
	forkInto(t, plain, 1)[0].Run(t, "ls /.hutch/shares").OK(t)
	wantFileServers(0)

	request := sized("mounts", dir+":/mnt/host:rw")
	request["templateID"] = takeSnapshot(t, plain, harness.Object{})
	s.Create(t, request).Run(t, "echo through >/mnt/host/note").OK(t)
	wantFileServers(1)
	if got, _ := os.ReadFile(dir + "/note"); string(got) != "through\n" {
		t.Errorf("a copy with a mount wrote %q", got)
	}
}

func TestLongPausedSandboxShrinksAndResumesWhole(t *testing.T) {
	harness.NeedsGVisor(t, "memory snapshots")
	t.Parallel()
	s := startUnpooled(t, harness.Options{Flags: []string{"--compress-after", "1s"}})
	noLeaks := s.WatchLeaks(t)
	box := s.Create(t, nil)
	leaveMarks(t, box, "a")
	box.Pause(t)
	harness.Eventually(t, func() error {
		pages, _ := filepath.Glob(filepath.Join(s.Data, "saves", "*", "memory.pages*"))
		if len(pages) != 1 || filepath.Ext(pages[0]) != ".zst" {
			return fmt.Errorf("the memory is in %q", pages)
		}
		return nil
	})
	s.Kill(t)
	s.Start(t)
	box.Connect(t)
	wantMarks(t, box, "a holds-a")
	box.Kill(t)
	noLeaks()
}

// limitedCgroup makes a memory cgroup beneath the tests' own, and returns its
// folder and a program that runs hutch in it.
func limitedCgroup(t *testing.T) (dir, program string) {
	own, _ := os.ReadFile("/proc/self/cgroup")
	place := regexp.MustCompile(`(?m)^\d+:memory:(.*)$`).FindSubmatch(own)
	if place == nil || os.Geteuid() != 0 {
		t.Skip("a cgroup of the test's own needs root and cgroup v1")
	}
	dir, err := os.MkdirTemp(filepath.Join("/sys/fs/cgroup/memory", string(place[1])), "hutch-test-")
	if err == nil {
		err = os.Chmod(dir, 0o755) // the keeper is another user
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		harness.Eventually(t, func() (err error) {
			var groups []string
			_ = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
				if err == nil && entry.IsDir() {
					groups = append(groups, path)
				}
				return nil
			})
			for _, group := range slices.Backward(groups) {
				err = errors.Join(err, os.Remove(group))
			}
			return err
		})
	})
	program = filepath.Join(harness.Dir(t), "hutch")
	script := fmt.Sprintf("#!/bin/sh\necho $$ >%s/cgroup.procs && exec %s \"$@\"\n", dir, harness.Program("hutch"))
	if err := os.WriteFile(program, []byte(script), 0o755); err != nil {
		t.Fatal(err)
	}
	return dir, program
}

// grower takes 768 MiB, which is within its sandbox's limit, and checks that it has them.
const grower = `
import time
held = []
for i in range(192):
    held.append(bytes([i + 1]) * (4 << 20)), time.sleep(0.03)
assert all(block[-1] == i + 1 for i, block in enumerate(held))
`

func TestNearTheHostsMemoryLimitSandboxesArePausedOrRefusedNotKilled(t *testing.T) {
	harness.NeedsGVisor(t, "a pause that frees memory")
	group, program := limitedCgroup(t)
	setLimit := func(mib int) {
		if err := os.WriteFile(group+"/memory.limit_in_bytes", []byte(strconv.Itoa(mib<<20)), 0); err != nil {
			t.Fatal(err)
		}
	}
	setLimit(768)
	s := startUnpooled(t, harness.Options{Program: program, Flags: []string{"--queue-timeout", "2s", "--memory-reserve", "384m"}})
	bystander, hog := s.Create(t, nil), s.Create(t, nil)
	leaveMarks(t, bystander, "a")
	hog.Run(t, "(sleep 1; "+python(grower)+"; echo $? >status) >/dev/null 2>&1 &").OK(t)

	awaitState(t, hog, "paused")
	wantMarks(t, bystander, "a holds-a")
	// With this limit there is room for what runs, and not for the hog.
	setLimit(576)
	s.Call(t, http.MethodPost, "/v2"+hog.Path()+"/connect", harness.Object{"timeout": 600}).Want(t, http.StatusServiceUnavailable, "--memory-reserve")

	setLimit(2048)
	if got := hog.Run(t, "until [ -s status ]; do sleep 0.1; done; cat status").OK(t); got != "0" {
		t.Errorf("woken with room to grow, the hog ended with status %s", got)
	}
	hog.Kill(t)
	wantMarks(t, bystander, "a holds-a")
}
