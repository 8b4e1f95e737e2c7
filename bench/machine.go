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

// rest waits, for up to a second, until nothing else on the machine is running.
// Without it, what one side leaves to finish later is charged to the other.
func rest() {
	const calmSamples = 10
	deadline := time.Now().Add(time.Second)
	for calm := 0; calm < calmSamples && time.Now().Before(deadline); {
		time.Sleep(2 * time.Millisecond)
		load, _ := os.ReadFile("/proc/loadavg")
		if calm++; !strings.Contains(string(load), " 1/") {
			calm = 0
		}
	}
}
