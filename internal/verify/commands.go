package verify

import (
	"context"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/hutchbox/hutch/internal/client"
)

func checkCommands(t *trial) string {
	const status = 42
	b, sent := t.create(), newCanary()+" \x00 é\n"+newCanary()
	command := probe("relay", status)
	command.Stdin = true
	process, err := b.Start(t.ctx, command)
	t.must("start a command", err)
	t.must("send input", process.Input(t.ctx, []byte(sent)))
	t.must("end the input", process.CloseInput(t.ctx))
	switch o := b.wait(process); {
	case o.stdout != sent || o.stderr != sent:
		t.failf("the input %q came back as %q and %q", sent, o.stdout, o.stderr)
	case o.Code != status:
		t.failf("the exit status %d came back as %d", status, o.Code)
	}
	return "random input came back on both streams, with the status 42"
}

func checkTimeouts(t *trial) string {
	b := t.create()
	alive := func(p *client.Process) bool { return b.attempt("alive", p.PID).succeeded() }
	untimed, _ := b.launch("sleep", life.Milliseconds())
	timed, timeout := b.launchTimed()
	if !t.soon(func() bool { return !alive(timed) }) {
		t.failf("a command with a timeout of %s still ran after %s", timeout, t.patience)
	}
	t.control(alive(untimed), "a command with no timeout is gone too")
	t.must("kill a command", untimed.Signal(t.ctx, int(syscall.SIGKILL)))
	if !t.soon(func() bool { return !alive(untimed) }) {
		t.failf("a command that was killed still ran after %s", t.patience)
	}
	return fmt.Sprintf("one given %s ended with nobody attached; one beside it ran until it was killed", timeout)
}

// launchTimed starts a sleeper with the shortest timeout that it can start within.
func (b *box) launchTimed() (*client.Process, time.Duration) {
	for timeout := 500 * time.Millisecond; ; timeout *= 2 {
		ctx, cancel := context.WithTimeout(b.t.ctx, timeout)
		process, _, err := b.launchWithin(ctx, "sleep", life.Milliseconds())
		cancel()
		if err == nil {
			return process, timeout
		}
		b.t.control(timeout < 30*time.Second, "no command started within %s: %v", timeout, err)
	}
}

// checkLatency catches an install that is broken or starved. It is no benchmark.
func checkLatency(t *trial) string {
	const nap = 50 * time.Millisecond
	var b *box
	echo := func() { t.control(b.get("echo", "word") == "word", "the command that is timed does not run") }
	create := median(3, func() {
		b = t.create()
		echo()
	})
	command := median(9, echo)
	slept := median(1, func() { b.get("sleep", nap.Milliseconds()) })
	t.control(slept >= nap, "a sleep of %s was timed at %s", nap, slept)
	saw := fmt.Sprintf("medians: %s from create to first output with no pool, %s for a command", create, command)
	if createBound, commandBound := t.patience/2, t.patience/10; create > createBound || command > commandBound {
		t.failf("%s; the bounds are %s and %s", saw, createBound, commandBound)
	}
	return saw
}

func median(runs int, work func()) time.Duration {
	times := make([]time.Duration, runs)
	for i := range times {
		began := time.Now()
		work()
		times[i] = time.Since(began).Round(time.Millisecond)
	}
	slices.Sort(times)
	return times[runs/2]
}
