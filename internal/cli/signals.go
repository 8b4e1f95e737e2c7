package cli

import (
	"context"
	"math"
	"os"
	"os/signal"
	"syscall"
	"time"
)

// Linux's numbers, which the guest has even when this is not Linux.
const (
	guestKill = 9
	guestPipe = 13
)

// passedOn gives the guest's number for each signal that the command gets.
var passedOn = map[os.Signal]int{
	syscall.SIGHUP: 1, syscall.SIGINT: 2, syscall.SIGQUIT: 3, syscall.SIGABRT: 6,
	syscall.SIGUSR1: 10, syscall.SIGUSR2: 12, syscall.SIGALRM: 14, syscall.SIGTERM: 15,
}

// endingSignals ask a program to stop.
var endingSignals = []os.Signal{syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM}

func signalStatus(sig os.Signal) exitStatus { return exitStatus(exitSignalled + passedOn[sig]) }

// catchSignals starts catching the signals that are passed on, except those that
// hutch was started to ignore, as by nohup.
func catchSignals() (signals chan os.Signal, stop func()) {
	signals = make(chan os.Signal, 16)
	for sig := range passedOn {
		if !signal.Ignored(sig) {
			signal.Notify(signals, sig)
		}
	}
	return signals, func() { signal.Stop(signals) }
}

// interruptible runs step until a signal cancels it. The context that step gets
// stays live after it has succeeded.
func interruptible(ctx context.Context, signals <-chan os.Signal, step func(context.Context) error) error {
	ctx, cancel := context.WithCancel(ctx)
	abort := time.AfterFunc(math.MaxInt64, cancel)
	defer abort.Stop()
	var err error
	done := make(chan struct{})
	go func() {
		defer close(done)
		err = step(ctx)
	}()
	select {
	case <-done:
		return err
	case sig := <-signals:
		// A step that is about to succeed should, so that its work can be undone.
		abort.Reset(time.Second)
		<-done
		return signalStatus(sig)
	}
}
