package main

import (
	"crypto/sha256"
	"encoding/base64"
	"flag"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/test/harness"
)

func init() { groups["scale"], onRequest["scale"] = benchScale, true }

var (
	runningCount = flag.Int("running", 1000, "scale: the running sandboxes")
	pausedCount  = flag.Int("paused", 10000, "scale: the paused sandboxes")
)

// What a sandbox is allowed for, in judging whether the host has room.
const (
	runningMemory      = 15e6
	runningThreads     = 22
	runningDescriptors = 8 // in the keeper
	runningDisk        = 1e6
	pausedDisk         = 2e6
)

// fleet is a server with many sandboxes.
type fleet struct {
	*harness.Server
	running, paused []*harness.Sandbox
}

// cost is the time of one operation. If it goes over every sandbox, it may grow with their number.
type cost struct {
	name    string
	overAll bool
	times   samples
}

// benchScale times the same operations with a tenth of the sandboxes and with all.
func benchScale(b *bench) {
	f := &fleet{Server: harness.Start(b, harness.Options{Flags: []string{"--pool", "0", "--compress-after", "1s"}})}
	noLeaks := f.WatchLeaks(b)
	running, paused := roomFor(b, f.Data)
	f.grow(b, running/10, paused/10)
	few, small := len(f.running)+len(f.paused), f.costs(b)
	f.grow(b, running, paused)
	b.print(row{name: fmt.Sprintf("%d running and %d paused sandboxes", running, paused),
		result: fmt.Sprintf("%.2f MiB on disk for each paused one", diskUnder(b, filepath.Join(f.Data, "saves"))/float64(paused))})
	for i, large := range f.costs(b) {
		name := large.name
		if large.overAll {
			name += ", for each sandbox"
			large.times, small[i].times = large.times.per(running+paused), small[i].times.per(few)
		}
		b.compare(name, large.times, "with a tenth as many", small[i].times, 1.2) // a fifth is left for noise
	}
	b.killAll(slices.Concat(f.running, f.paused))
	noLeaks()
}

// roomFor returns the numbers asked for, or as many as the host allows.
func roomFor(b *bench, data string) (running, paused int) {
	var disk unix.Statfs_t
	var files unix.Rlimit
	b.must(unix.Statfs(data, &disk))
	b.must(unix.Getrlimit(unix.RLIMIT_NOFILE, &files))
	text, err := os.ReadFile("/proc/sys/kernel/pid_max")
	b.must(err)
	pids, err := strconv.Atoi(strings.TrimSpace(string(text)))
	b.must(err)

	running, paused = *runningCount, *pausedCount
	limit := func(count *int, most int, what string) {
		if most < *count {
			b.print(row{name: fmt.Sprintf("%s allows only %d of %d sandboxes", what, max(most, 0), *count)})
			*count = most
		}
	}
	limit(&running, int((memory("MemAvailable")-2e9)/runningMemory), "free memory")
	limit(&running, (pids-2000)/runningThreads, "kernel.pid_max")
	limit(&running, int(files.Max-200)/runningDescriptors, "the limit on open files")
	limit(&paused, int((float64(disk.Bavail)*float64(disk.Bsize)-10e9-float64(running)*runningDisk)/pausedDisk), "free disk")
	if running < 10 || paused < 10 {
		b.Fatalf("it takes at least 10 running and 10 paused sandboxes")
	}
	return running, paused
}

// grow returns once there are that many, and the paused ones are compressed.
func (f *fleet) grow(b *bench, running, paused int) {
	for len(f.paused) < paused {
		f.paused = append(f.paused, b.createAll(f.Server, min(paused-len(f.paused), 500), func(box *harness.Sandbox) error {
			return change(box, http.MethodPost, "/pause", harness.Object{})
		})...)
		harness.Eventually(b, func() error {
			if whole, _ := filepath.Glob(filepath.Join(f.Data, "saves", "*", "memory.pages")); len(whole) > 0 {
				return fmt.Errorf("%d saves are not compressed", len(whole))
			}
			return nil
		})
		b.Logf("%d paused", len(f.paused))
	}
	f.running = append(f.running, b.createAll(f.Server, running-len(f.running), nil)...)
}

func (f *fleet) costs(b *bench) (costs []cost) {
	measure := func(name string, overAll bool, rounds int, work func(round int)) {
		c := cost{name: name, overAll: overAll}
		for round := range rounds {
			rest()
			c.times.time(func() { work(round) })
		}
		costs = append(costs, c)
	}
	get := func(path string) harness.Reply { return f.Call(b, http.MethodGet, path, nil).Want(b, http.StatusOK) }
	// spread picks another running sandbox for each round.
	spread := func(round int) *harness.Sandbox { return f.running[round*7919%len(f.running)] }

	measure("restart after SIGKILL until a sandbox answers", true, 3, func(round int) {
		f.Kill(b)
		f.Start(b)
		askGuest(b, spread(round))
	})
	b.each(len(f.running), fleetWidth, func(i int) error {
		_, err := f.Try(http.MethodGet, "/health", nil, f.running[i].Headers()...)
		return err
	})
	// Wait out the restart's work, and the frequent sampling that follows a request.
	time.Sleep(min(time.Duration(len(f.running))*time.Second, 70*time.Second))
	measure("list all", true, 5, func(int) {
		listed := 0
		for next, more := "", true; more; more = next != "" {
			var page []struct{}
			reply := get("/v2/sandboxes?nextToken=" + url.QueryEscape(next))
			reply.Decode(b, &page)
			listed, next = listed+len(page), reply.Header.Get("X-Next-Token")
		}
		if want := len(f.running) + len(f.paused); listed != want {
			b.Fatalf("listed %d of %d sandboxes", listed, want)
		}
	})
	measure("list the first ten", false, 21, func(int) { get("/v2/sandboxes?limit=10") })
	measure("search by metadata", true, 11, func(int) { get("/v2/sandboxes?metadata=" + url.QueryEscape("no=such")) })
	measure("a signed URL that names no sandbox", true, min(21, len(f.running)), func(round int) {
		const path = "/etc/hostname"
		sum := sha256.Sum256([]byte(path + ":read::" + spread(round).AccessToken))
		get("/files?" + url.Values{"path": {path}, "signature": {"v1_" + base64.RawStdEncoding.EncodeToString(sum[:])}}.Encode())
	})
	measure("move a deadline", false, 41, func(round int) {
		b.must(change(spread(round), http.MethodPost, "/timeout", harness.Object{"timeout": 86400}))
	})
	var extra []*harness.Sandbox
	measure("create, pool empty", false, 21, func(int) { extra = append(extra, f.Create(b, nil)) })
	measure("from a deadline until the sandbox has ended", false, len(extra), func(round int) {
		b.must(change(extra[round], http.MethodPost, "/timeout", harness.Object{"timeout": 0}))
		for start := time.Now(); f.Call(b, http.MethodGet, extra[round].Path(), nil).Status != http.StatusNotFound; {
			if time.Since(start) > harness.Patience {
				b.Fatalf("a sandbox outlived its deadline")
			}
		}
	})
	measure("housekeeping", true, 3, func(int) { f.Call(b, http.MethodPost, "/hutch/v1/collect", nil).Want(b, http.StatusOK) })
	return costs
}
