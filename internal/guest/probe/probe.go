// Package probe makes, inside a sandbox, the attempts that hutch verify judges
// on the host. It is an ordinary command there, with no rights of its own, and
// every workload in it ends by itself.
package probe

import (
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"strconv"
	"syscall"
	"time"

	"github.com/hutchbox/hutch/internal/guestapi"
)

// longest is how long a probe may live.
const longest = 10 * time.Minute

// verbs gives each verb's number of arguments, and its work.
var verbs = map[string]struct {
	arguments int
	run       func(args []string) error
}{
	"echo":      {1, func(a []string) error { fmt.Println(a[0]); return nil }},
	"cpus":      {0, func([]string) error { fmt.Println(runtime.NumCPU()); return nil }},
	"relay":     {1, func(a []string) error { return relay(number(a[0])) }},
	"sleep":     {1, func(a []string) error { ready(); time.Sleep(milliseconds(a[0])); return nil }},
	"alive":     {1, func(a []string) error { return syscall.Kill(number(a[0]), 0) }},
	"read":      {1, func(a []string) error { return read(a[0]) }},
	"write":     {2, func(a []string) error { return os.WriteFile(a[0], []byte(a[1]), 0o644) }},
	"files":     {0, func([]string) error { return searchFiles() }},
	"processes": {0, func([]string) error { return searchProcesses() }},
	"serve":     {2, func(a []string) error { return serve(a[0], a[1]) }},
	"ask":       {2, func(a []string) error { return ask(a[0], a[1]) }},
	"lookup":    {1, func(a []string) error { return lookup(a[0]) }},
	"request":   {3, func(a []string) error { return request(a[0], a[1], a[2]) }},
	"spin":      {1, func(a []string) error { return spin(number(a[0])) }},
	"allocate":  {2, func(a []string) error { return allocate(number(a[0]), milliseconds(a[1])) }},
	"fill":      {2, func(a []string) error { return fill(a[0], number(a[1])) }},
	"fork":      {1, func(a []string) error { return fork(number(a[0])) }},
}

// Main runs the verb that args name, and returns the exit status.
func Main(args []string) int {
	if len(args) == 0 || verbs[args[0]].run == nil || verbs[args[0]].arguments != len(args)-1 {
		quit(errors.New("this probe is for the hutch verify of its own release; install hutch's programs together"))
	}
	time.AfterFunc(longest, func() { quit(errors.New("the probe has run too long")) })
	if err := verbs[args[0]].run(args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		return guestapi.ProbeRefused
	}
	return 0
}

// quit ends a probe that could not make its attempt.
func quit(err error) {
	fmt.Fprintln(os.Stderr, err)
	os.Exit(2)
}

func number(text string) int {
	n, err := strconv.Atoi(text)
	if err != nil {
		quit(err)
	}
	return n
}

func milliseconds(text string) time.Duration { return time.Duration(number(text)) * time.Millisecond }

func ready() { fmt.Println("ready") }

// relay copies its input to both outputs, and exits with status.
func relay(status int) error {
	if _, err := io.Copy(io.MultiWriter(os.Stdout, os.Stderr), os.Stdin); err != nil {
		return err
	}
	os.Exit(status)
	return nil
}
