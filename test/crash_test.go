package test

import (
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hutchbox/hutch/test/harness"
)

var (
	crashKills = flag.Uint64("crash-kills", 12, "how many times the crash test kills the server")
	crashSeed  = flag.Uint64("crash-seed", 1, "the seed of the crash test's calls")
)

// TestNothingAcknowledgedIsLostWhenTheServerIsKilled has a few clients make
// random calls, kills the server at a random moment, and checks what the next
// server has against a model.
func TestNothingAcknowledgedIsLostWhenTheServerIsKilled(t *testing.T) {
	kills, seed := *crashKills, *crashSeed
	s := harness.Start(t, harness.Options{Flags: []string{"--pool", "1"}})
	check := s.WatchLeaks(t)
	clients := make([]*crashClient, 3)
	for i := range clients {
		clients[i] = &crashClient{
			t: t, server: s, name: fmt.Sprint("client", i), random: rand.New(rand.NewPCG(seed, uint64(i+1))),
			boxes: map[string]*modelBox{}, acknowledged: map[string]int{},
		}
	}
	random := rand.New(rand.NewPCG(seed, 0))
	for kill := uint64(1); kill <= kills && !t.Failed(); kill++ {
		var wg sync.WaitGroup
		steps := make(chan struct{}, len(clients)*maxCrashSteps)
		for _, c := range clients {
			wg.Go(func() { c.work(steps) })
		}
		// Counting calls keeps the mix the same on a slow machine.
		for range random.IntN(24) {
			<-steps
		}
		time.Sleep(time.Duration(random.IntN(40_000)) * time.Microsecond)
		s.Kill(t)
		wg.Wait()
		if random.IntN(4) == 0 {
			killWhileRecovering(t, s, time.Duration(random.IntN(120))*time.Millisecond)
		}
		s.Start(t)
		for _, c := range clients {
			c.audit()
		}
		if t.Failed() {
			t.Fatalf("after kill %d with seed %d", kill, seed)
		}
	}

	acknowledged := map[string]int{}
	for _, c := range clients {
		c.clearUp()
		for call, n := range c.acknowledged {
			acknowledged[call] += n
		}
	}
	check()
	t.Logf("%d kills; acknowledged calls: %v", kills, acknowledged)
	if len(acknowledged) == 0 {
		t.Fatal("no call was ever acknowledged")
	}
}

func killWhileRecovering(t *testing.T, s *harness.Server, after time.Duration) {
	t.Helper()
	cmd := s.Command(append([]string{"serve", "--listen", s.Listen}, s.Flags...)...).Exec(t)
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	time.Sleep(after)
	_ = cmd.Process.Kill()
	_ = cmd.Wait()
}

// world is one way that a sandbox may be. Its slices are never changed.
type world struct {
	// state is "running", "paused" or "ended".
	state string
	// files lie on the disk, and memory in /dev/shm. Each holds its own name.
	files, memory []string
}

// copied is w as a fork or a snapshot has it.
func (w world) copied() world {
	if !harness.SavesMemory() {
		w.memory = nil
	}
	return w
}

// modelBox has one world, or two after a call that was not answered.
type modelBox struct {
	*harness.Sandbox
	worlds []world
	// deadline is zero until it has been seen.
	deadline  time.Time
	snapshots map[string]world
}

// crashClient makes one call at a time, on sandboxes of its own.
type crashClient struct {
	t            *testing.T
	server       *harness.Server
	name         string
	random       *rand.Rand
	boxes        map[string]*modelBox
	serial       int
	acknowledged map[string]int
	// unsure is how many sandboxes an unanswered call may have made.
	unsure int
}

const maxCrashSteps = 1000

// work makes calls until one fails, and sends maxCrashSteps ticks in all.
func (c *crashClient) work(steps chan<- struct{}) {
	going := true
	for range maxCrashSteps {
		going = going && c.step()
		steps <- struct{}{}
	}
}

// call reports whether the server acknowledged. Any other answer is a failure.
func (c *crashClient) call(what, method, path string, body, into any, headers ...string) bool {
	reply, err := c.server.Try(method, path, body, headers...)
	if err != nil {
		return false
	}
	if reply.Status/100 != 2 || into != nil && json.Unmarshal(reply.Body, into) != nil {
		c.t.Errorf("%s %s: %v", what, path, reply)
		return false
	}
	c.acknowledged[what]++
	return true
}

// change makes a call that takes box to the world next.
func (c *crashClient) change(box *modelBox, next world, what, method, path string, body any, headers ...string) bool {
	if next.state != box.worlds[0].state {
		box.deadline = time.Time{}
	}
	if !c.call(what, method, path, body, nil, headers...) {
		box.worlds = append(box.worlds, next)
		return false
	}
	box.worlds = []world{next}
	return true
}

func (c *crashClient) live() (boxes []*modelBox) {
	for _, id := range slices.Sorted(maps.Keys(c.boxes)) {
		if c.boxes[id].worlds[0].state != "ended" {
			boxes = append(boxes, c.boxes[id])
		}
	}
	return boxes
}

func (c *crashClient) adopt(box *harness.Sandbox, w world) {
	box.Server = c.server
	c.boxes[box.ID] = &modelBox{Sandbox: box, worlds: []world{w}, snapshots: map[string]world{}}
}

func (c *crashClient) step() bool {
	live := c.live()
	if len(live) == 0 || len(live) < 3 && c.random.IntN(10) == 0 {
		return c.create("base", world{state: "running"})
	}
	box := live[c.random.IntN(len(live))]
	now, roll := box.worlds[0], c.random.IntN(100)
	next := now
	switch {
	case roll < 6 || len(live) > 3:
		return c.change(box, world{state: "ended"}, "kill", http.MethodDelete, box.Path(), nil)
	case roll < 16 && len(box.snapshots) > 0:
		return c.useSnapshot(box, roll < 10)
	case now.state == "paused":
		next.state = "running"
		return c.change(box, next, "resume", http.MethodPost, "/v2"+box.Path()+"/connect", harness.Object{"timeout": 7200})
	case roll < 28:
		next.state = "paused"
		return c.change(box, next, "pause", http.MethodPost, box.Path()+"/pause", nil)
	case roll < 32:
		next.state, next.memory = "paused", nil
		return c.change(box, next, "files-only pause", http.MethodPost, box.Path()+"/pause", harness.Object{"memory": false})
	case roll < 38:
		return c.fork(box)
	case roll < 45 && len(box.snapshots) < 2:
		var snapshot struct{ SnapshotID string }
		ok := c.call("snapshot", http.MethodPost, box.Path()+"/snapshots", harness.Object{"memory": harness.SavesMemory()}, &snapshot)
		if ok {
			box.snapshots[snapshot.SnapshotID] = now.copied()
		}
		return ok
	default:
		return c.write(box, roll < 60)
	}
}

func (c *crashClient) create(template string, w world) bool {
	var box harness.Sandbox
	body := harness.Object{"templateID": template, "timeout": 7200, "metadata": harness.Object{"owner": c.name}}
	if !c.call("create", http.MethodPost, "/v2/sandboxes", body, &box) {
		c.unsure = 1
		return false
	}
	c.adopt(&box, w)
	return true
}

func (c *crashClient) useSnapshot(box *modelBox, clone bool) bool {
	ids := slices.Sorted(maps.Keys(box.snapshots))
	id := ids[c.random.IntN(len(ids))]
	if clone {
		return c.create(id, box.snapshots[id])
	}
	return c.change(box, box.snapshots[id], "rollback", http.MethodPost, "/hutch/v1"+box.Path()+"/rollback", harness.Object{"snapshotID": id})
}

func (c *crashClient) fork(box *modelBox) bool {
	var children []struct{ Sandbox *harness.Sandbox }
	if !c.call("fork", http.MethodPost, box.Path()+"/fork", harness.Object{"count": 2, "timeout": 7200, "memory": harness.SavesMemory()}, &children) {
		c.unsure = 2
		return false
	}
	for _, child := range children {
		if child.Sandbox == nil {
			c.t.Errorf("a fork of %s failed", box.ID)
			return false
		}
		c.adopt(child.Sandbox, box.worlds[0].copied())
	}
	return true
}

const diskFolder, memoryFolder = "/home/user", "/dev/shm"

func (c *crashClient) write(box *modelBox, toMemory bool) bool {
	c.serial++
	name, next := fmt.Sprintf("w%06d", c.serial), box.worlds[0]
	folder, list := diskFolder, &next.files
	if toMemory {
		folder, list = memoryFolder, &next.memory
	}
	*list = append(slices.Clone(*list), name)
	return c.change(box, next, "write", http.MethodPost, "/files?path="+folder+"/"+name, name+"\n", box.Headers("Content-Type", "application/octet-stream")...)
}

// audit compares the restarted server with the model, and settles what was unsure.
func (c *crashClient) audit() {
	t := c.t
	var listed []*harness.Sandbox
	c.server.Call(t, http.MethodGet, "/v2/sandboxes?metadata=owner%3D"+c.name, nil).Want(t, http.StatusOK).Decode(t, &listed)
	for _, box := range listed {
		if c.boxes[box.ID] != nil {
			continue
		}
		if c.unsure--; c.unsure < 0 {
			t.Errorf("%s was never asked for", box.ID)
		}
		// What was made without an answer must be whole all the same.
		box.Server = c.server
		c.server.Call(t, http.MethodGet, box.Path(), nil).Want(t, http.StatusOK).Decode(t, box)
		box.Run(t, "true").OK(t)
		box.Kill(t)
	}
	c.unsure = 0
	for id, box := range c.boxes {
		c.auditBox(box)
		ended := box.worlds[0].state == "ended"
		c.auditSnapshots(box, ended)
		if ended {
			delete(c.boxes, id)
		}
	}
}

func (c *crashClient) auditBox(box *modelBox) {
	t := c.t
	status := statusOf(t, box.Sandbox)
	if !box.deadline.IsZero() && !status.EndAt.Equal(box.deadline) {
		t.Errorf("the deadline of %s moved from %v to %v", box.ID, box.deadline, status.EndAt)
	}
	box.deadline = status.EndAt
	seen := world{state: status.State}
	if seen.state == "ended" && status.EndReason != "killed" {
		t.Errorf("%s ended by %q", box.ID, status.EndReason)
	}
	if seen.state == "running" {
		// A write that was cut may have left its file empty, or be landing now.
		script := `for d in ` + diskFolder + " " + memoryFolder + `; do for f in $d/w*; do
			read -r text < $f && [ $text = ${f##*/} ] && echo $text || { [ ! -e $f ] || rm $f; }; done 2>/dev/null; echo /; done`
		folders := strings.Split(box.Run(t, script).OK(t), "/")
		seen.files, seen.memory = strings.Fields(folders[0]), strings.Fields(folders[1])
	}
	at := slices.IndexFunc(box.worlds, func(w world) bool {
		return w.state == seen.state && (w.state != "running" || slices.Equal(w.files, seen.files) && slices.Equal(w.memory, seen.memory))
	})
	if at < 0 {
		t.Fatalf("%s is\n%+v\nand should be one of\n%+v", box.ID, seen, box.worlds)
	}
	box.worlds = box.worlds[at : at+1]
}

// auditSnapshots deletes those that were not acknowledged, or all of them.
func (c *crashClient) auditSnapshots(box *modelBox, deleteAll bool) {
	var listed []struct{ SnapshotID string }
	c.server.Call(c.t, http.MethodGet, "/snapshots?sandboxID="+box.ID, nil).Want(c.t, http.StatusOK).Decode(c.t, &listed)
	missing := maps.Clone(box.snapshots)
	for _, snapshot := range listed {
		_, known := missing[snapshot.SnapshotID]
		delete(missing, snapshot.SnapshotID)
		if deleteAll || !known {
			c.server.Call(c.t, http.MethodDelete, "/templates/"+snapshot.SnapshotID, nil).Want(c.t, http.StatusNoContent)
		}
	}
	if len(missing) > 0 {
		c.t.Errorf("%s lost the snapshots %v", box.ID, slices.Collect(maps.Keys(missing)))
	}
}

// clearUp looks inside every sandbox once more, then removes everything.
func (c *crashClient) clearUp() {
	for _, box := range c.boxes {
		if box.Connect(c.t) {
			box.worlds[0].state = "running"
		}
		box.deadline = time.Time{}
		c.auditBox(box)
		c.auditSnapshots(box, true)
		box.Kill(c.t)
	}
}
