package gvisor_test

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/datadir"
	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/runtime/contract"
	"github.com/hutchbox/hutch/internal/runtime/gvisor"
	"github.com/hutchbox/hutch/internal/runtime/hostside"
	"github.com/hutchbox/hutch/internal/sandbox"
)

// keepers returns the keepers that work in the rig's data directory.
func keepers(r *contract.Rig) []int {
	return slices.DeleteFunc(contract.Processes("hutch-gvisor\x00keeper"), func(pid int) bool {
		cwd, _ := os.Readlink(fmt.Sprintf("/proc/%d/cwd", pid))
		return !strings.HasPrefix(cwd, string(r.Data))
	})
}

func theKeeper(r *contract.Rig) int {
	r.T.Helper()
	pids := keepers(r)
	if len(pids) != 1 {
		r.T.Fatalf("the keepers are %v, want one", pids)
	}
	return pids[0]
}

func killKeeper(r *contract.Rig) {
	r.T.Helper()
	r.Must(syscall.Kill(theKeeper(r), syscall.SIGKILL))
}

func processOf(r *contract.Rig, role, id string) int {
	r.T.Helper()
	pids := contract.Processes(role + "\x00" + id)
	if len(pids) != 1 {
		r.T.Fatalf("the %s processes of %s are %v, want one", role, id, pids)
	}
	return pids[0]
}

func TestANewKeeperRewiresMachinesUnderALiveServer(t *testing.T) {
	t.Parallel()
	r := contract.NewRig(t, tier())
	spec := r.Spec()
	spec.Shares = []sandbox.Share{{Name: "work", Source: r.ShareDir()}}
	g := r.Boot(spec)
	g.StartCounter()
	for round := 1; round <= 2; round++ {
		killKeeper(r)
		select {
		case <-g.Link.Broken():
		case <-r.Ctx.Done():
			t.Fatal("the old wire stayed up")
		}
		g = r.Attach(g.Machine)
		g.WantCounting()
		g.Want(`cd `+guestapi.SharesDir+`/work; echo >> lines; wc -l < lines`, strconv.Itoa(round))
	}
	r.Crash(g.ID())
	r.AwaitEnd(g, sandbox.EndCrash)
}

func TestANewKeeperRewiresMachinesThatHadNoServer(t *testing.T) {
	t.Parallel()
	r := contract.NewRig(t, tier())
	running, frozen, doomed := r.Boot(r.Spec()), r.Boot(r.Spec()), r.Boot(r.Spec())
	running.StartCounter()
	r.Must(frozen.Freeze(r.Ctx))
	for _, g := range []*contract.Guest{running, frozen, doomed} {
		g.Detach()
	}
	found := r.Reopen(func() {
		killKeeper(r)
		r.Crash(doomed.ID())
	})
	if len(found) != 3 {
		t.Fatalf("adopted %d machines of 3", len(found))
	}
	r.AwaitEnd(found[doomed.ID()], sandbox.EndCrash)
	r.Attach(found[running.ID()]).WantCounting()
	r.WantFrozen(found[frozen.ID()]).Want(`echo thawed`, "thawed")
}

func TestAKeeperLeavesWhenItsLastMachineEndsUnwatched(t *testing.T) {
	t.Parallel()
	r := contract.NewRig(t, tier())
	g := r.Boot(r.Spec())
	found := r.Reopen(func() {
		theKeeper(r)
		r.Crash(g.ID())
		r.Eventually(func() error {
			if pids := keepers(r); len(pids) > 0 {
				return fmt.Errorf("keeper %v stays", pids)
			}
			return nil
		})
	})
	r.AwaitEnd(found[g.ID()], sandbox.EndCrash)
}

func TestAKernelHasNothingOfTheHost(t *testing.T) {
	r := contract.NewRig(t, tier())
	stray, err := unix.Open(programs, unix.O_RDONLY, 0) // every child would inherit it
	r.Must(err)
	defer unix.Close(stray)
	first := r.Boot(r.Spec())
	last := r.Boot(r.Spec())
	if slices.Contains(contract.Descriptors(theKeeper(r)), programs) {
		t.Error("the keeper holds a descriptor that the server leaked")
	}

	private := map[string]string{}
	for _, g := range []*contract.Guest{first, last} {
		for _, role := range []string{"kernel", "files"} {
			pid := processOf(r, role, g.ID())
			status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
			r.Must(err)
			want := []string{"Seccomp:\t2", "NoNewPrivs:\t1", map[string]string{"kernel": "CapPrm:\t0000000000080000", "files": "CapPrm:\t000000000000000a"}[role]}
			if os.Geteuid() == 0 {
				want = append(want, fmt.Sprintf("Uid:\t%d\t", hostside.DefaultUID), "Groups:\t \n")
			}
			for _, line := range want {
				if !strings.Contains(string(status), line) {
					t.Errorf("%s lacks %q:\n%s", role, line, status)
				}
			}
			entries, err := os.ReadDir(fmt.Sprintf("/proc/%d/root", pid))
			if err != nil || len(entries) != 1 || entries[0].Name() != "proc" {
				t.Errorf("the root of %s holds %v (%v)", role, entries, err)
			}
			mine := contract.Descriptors(pid)
			for _, kind := range []string{"user", "mnt", "pid", "net", "ipc", "uts"} {
				namespace, err := os.Readlink(fmt.Sprintf("/proc/%d/ns/%s", pid, kind))
				r.Must(err)
				mine = append(mine, namespace)
			}
			for _, target := range mine {
				switch {
				case strings.HasPrefix(target, "anon_inode:"), strings.HasPrefix(target, "/memfd:"), target == os.DevNull,
					strings.HasSuffix(target, ".erofs"), target == image, target == "/proc/self/fd":
				case strings.Contains(target, ":["), strings.HasSuffix(target, "(deleted)"):
					if owner := private[target]; owner != "" && owner != role+g.ID() {
						t.Errorf("%s and %s share %s", owner, role+g.ID(), target)
					}
					private[target] = role + g.ID()
				default:
					t.Errorf("%s holds %s", role, target)
				}
			}
		}
	}
}

func TestMachinesMadeAtOnceLeaveNoDescriptor(t *testing.T) {
	r := contract.NewRig(t, tier())
	seed := r.Boot(r.Spec())
	dir := seed.Snapshot(sandbox.Parts{Memory: true})
	r.Must(seed.Destroy(r.Ctx))
	seed.Detach()
	count := func() [2]int {
		return [2]int{len(contract.Descriptors(os.Getpid())), len(contract.Descriptors(theKeeper(r)))}
	}
	before := count()
	var all errgroup.Group
	for range 8 {
		all.Go(func() error {
			m, err := r.Start(r.From(dir, true))
			if err != nil {
				return err
			}
			wire, err := m.Wire(r.Ctx)
			return errors.Join(err, wire.Close(), m.Destroy(r.Ctx))
		})
	}
	r.Must(all.Wait())
	r.Eventually(func() error {
		if now := count(); now[0] > before[0] || now[1] > before[1] {
			return fmt.Errorf("the server and the keeper had %v descriptors, and have %v", before, now)
		}
		return nil
	})
}

func TestTheLayerCapsItsNumberOfFiles(t *testing.T) {
	t.Parallel()
	r := contract.NewRig(t, tier())
	r.Boot(r.Spec()).Want(`python3 -SIc '
import os
try:
    for i in range(20000):
        os.mknod(f"/tmp/{i}")
except OSError as error:
    print(error.strerror, i > 16000)'`, "No space left on device True")
}

// serverVariable makes this program a server, to be killed. It holds a data
// directory, and the machines' specs come on standard input.
const serverVariable = "HUTCH_TEST_SERVER"

// serveUntilKilled starts a machine for each spec on standard input, and then
// prints the id.
func serveUntilKilled(data string) error {
	ctx := context.Background()
	runtime, err := gvisor.Open(ctx, gvisor.Options{
		Data: datadir.Dir(data), Live: datadir.Dir(data).Live(), Attached: os.Args[1] == "true",
		Settings: gvisor.Settings{Programs: programs},
	})
	for specs := json.NewDecoder(os.Stdin); err == nil; {
		var spec sandbox.MachineSpec
		if err = specs.Decode(&spec); err == nil {
			_, err = runtime.Start(ctx, spec)
			fmt.Println(spec.ID)
		}
	}
	return err
}

// server is a process that runs serveUntilKilled.
type server struct {
	rig     *contract.Rig
	cmd     *exec.Cmd
	specs   io.Writer
	started *bufio.Scanner
}

func startServer(r *contract.Rig, attached bool) server {
	cmd := exec.Command("/proc/self/exe", strconv.FormatBool(attached))
	cmd.Env = []string{serverVariable + "=" + string(r.Data), programsVariable + "=" + programs}
	cmd.Stderr = r.T.Output()
	specs, err := cmd.StdinPipe()
	r.Must(err)
	started, err := cmd.StdoutPipe()
	r.Must(err)
	r.Must(cmd.Start())
	s := server{r, cmd, specs, bufio.NewScanner(started)}
	r.T.Cleanup(s.kill)
	return s
}

func (s server) begin() (id string) {
	spec := s.rig.Spec()
	s.rig.Must(json.NewEncoder(s.specs).Encode(spec))
	return spec.ID
}

func (s server) start() (id string) {
	if id = s.begin(); !s.started.Scan() {
		s.rig.T.Fatal("the server failed")
	}
	return id
}

func (s server) kill() {
	_ = s.cmd.Process.Kill()
	_ = s.cmd.Wait()
}

func TestAServerKilledDuringAStartLeavesNothingHalfMade(t *testing.T) {
	t.Parallel()
	r := contract.NewRig(t, tier())
	for _, wait := range []time.Duration{0, time.Millisecond, 10 * time.Millisecond, 40 * time.Millisecond} {
		var whole, cut string
		found := r.Reopen(func() {
			s := startServer(r, false)
			whole, cut = s.start(), s.begin()
			time.Sleep(wait)
			s.kill()
		})
		if found[whole] == nil {
			t.Fatal("an acknowledged machine was lost")
		}
		for _, m := range found {
			r.Must(r.Attach(m).Destroy(r.Ctx)) // whatever is adopted works
		}
		if left := r.Traces(whole, cut); left != nil {
			t.Fatalf("killed after %v, left %v", wait, left)
		}
	}
}

func TestAttachedMachinesEndWithAKilledProcess(t *testing.T) {
	t.Parallel()
	r := contract.NewRig(t, tier())
	for _, keeperToo := range []bool{false, true} {
		found := r.Reopen(func() {
			s := startServer(r, true)
			id := s.start()
			if keeperToo {
				r.Must(s.cmd.Process.Signal(syscall.SIGSTOP))
				killKeeper(r)
			}
			s.kill()
			r.Eventually(func() error {
				if pids := append(contract.Processes(id), keepers(r)...); len(pids) > 0 {
					return fmt.Errorf("processes %v are left", pids)
				}
				return nil
			})
		})
		for _, m := range found {
			r.AwaitEnd(m, sandbox.EndCrash)
			r.Must(m.Destroy(r.Ctx))
		}
	}
}

func TestAttachedMachinesEndAtClose(t *testing.T) {
	t.Parallel()
	r := contract.NewRig(t, tier(func(o *gvisor.Options) { o.Attached = true }))
	g := r.Boot(r.Spec())
	r.Reopen(func() {
		r.AwaitEnd(g, sandbox.EndKilled)
		if left := r.Traces(g.ID()); left != nil {
			t.Errorf("Close left %v", left)
		}
	})
}
