package main

import (
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// procField returns what follows "name:" in a file of /proc.
func procField(file, name string) string {
	text, _ := os.ReadFile(file)
	for line := range strings.Lines(string(text)) {
		if key, value, _ := strings.Cut(line, ":"); strings.TrimSpace(key) == name {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

// memory returns a field of /proc/meminfo, in bytes.
func memory(name string) float64 {
	kib, _ := strconv.ParseFloat(strings.TrimSuffix(procField("/proc/meminfo", name), " kB"), 64)
	return kib * 1024
}

func describeMachine() string {
	var system unix.Utsname
	_ = unix.Uname(&system)
	return fmt.Sprintf("%d CPUs (%s), %.0f GiB, Linux %s, %s", runtime.NumCPU(), procField("/proc/cpuinfo", "model name"),
		memory("MemTotal")/(1<<30), unix.ByteSliceToString(system.Release[:]), runtime.GOARCH)
}

// rests counts the calls of rest, and those that found no calm.
var rests struct{ all, restless int }

// rest waits briefly until the machine's CPUs are idle. Without it, what one
// side leaves to finish later is charged to the other.
func rest() {
	const window, tries = 30 * time.Millisecond, 12
	rests.all++
	for range tries {
		before := busyTicks()
		time.Sleep(window)
		if busyTicks() == before {
			return
		}
	}
	rests.restless++
}

// busyTicks is the user, nice and system time of all CPUs together.
func busyTicks() (ticks [3]int64) {
	text, _ := os.ReadFile("/proc/stat")
	_, _ = fmt.Sscanf(string(text), "cpu %d %d %d", &ticks[0], &ticks[1], &ticks[2])
	return ticks
}

// freeMemory is MemAvailable and the free pages in each CPU's own list. That
// leaves those out, and they can be hundreds of megabytes.
func freeMemory() float64 {
	free := memory("MemAvailable")
	zones, _ := os.ReadFile("/proc/zoneinfo")
	for line := range strings.Lines(string(zones)) {
		if count, ok := strings.CutPrefix(strings.TrimSpace(line), "count:"); ok {
			pages, _ := strconv.Atoi(strings.TrimSpace(count))
			free += float64(pages * os.Getpagesize())
		}
	}
	return free
}
