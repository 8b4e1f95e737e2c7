package interpreter

import (
	"context"
	"syscall"
	"time"
)

const (
	// interruptEvery leaves a cell time to clean up between interrupts.
	interruptEvery = 3 * time.Second
	// interruptsIgnored is how many a cell may ignore while another one waits.
	interruptsIgnored = 10
)

// cell is one run of code.
type cell struct {
	code  string
	setup setup
	// publish is given the cell's messages. A cell without it is hutch's own.
	publish func(message)
	// wanted reports whether another cell waits for the kernel.
	wanted func() bool
}

// run returns when the kernel is idle again, or dead. If ctx ends first, it
// interrupts the cell.
func (k *kernel) run(ctx context.Context, c cell) *failure {
	if k.language != rLanguage {
		return k.execute(ctx, c)
	}
	quietly := func(code string) *failure {
		if code == "" {
			return nil
		}
		return k.execute(context.WithoutCancel(ctx), cell{code: code})
	}
	before, after := c.setup.inR()
	c.setup = setup{}
	if lost := quietly(before); lost != nil {
		return lost
	}
	if lost := k.execute(ctx, c); lost != nil {
		return lost
	}
	return quietly(after)
}

func (k *kernel) execute(ctx context.Context, c cell) *failure {
	l := k.listen()
	defer k.forget(l)
	own := c.publish == nil
	// If this fails, the kernel has hung up, and receive will see to its end.
	_ = k.request(l.request, "execute_request", map[string]setup{"hutch": c.setup}, map[string]any{
		"code": c.code, "silent": own, "store_history": !own,
		"user_expressions": struct{}{}, "allow_stdin": false, "stop_on_error": false,
	})

	// A kernel ignores interrupts until it has begun the cell.
	var abandoned <-chan struct{}
	var again <-chan time.Time
	for interrupts := 0; ; {
		select {
		case m := <-l.messages:
			switch {
			case m.idle():
				// What the kernel printed for itself matters only if it dies.
				k.command.Discard()
				return nil
			case own:
			case m.kind == "execute_input":
				abandoned = ctx.Done()
			default:
				c.publish(m)
			}
		case <-abandoned:
			abandoned, again = nil, time.After(20*time.Millisecond)
		case <-again:
			if interrupts++; interrupts > interruptsIgnored && c.wanted() {
				k.stop(&failure{Name: restarting, Value: "an earlier cell ignored every interrupt, so its kernel was ended, and its variables are lost"})
			}
			k.command.Signal(syscall.SIGINT)
			again = time.After(interruptEvery)
		case <-k.command.Done():
			return k.lastWords(l, c)
		}
	}
}

// lastWords passes on what a dead kernel had already published.
func (k *kernel) lastWords(l *listener, c cell) *failure {
	for {
		select {
		case m := <-l.messages:
			if c.publish != nil {
				c.publish(m)
			}
		case <-time.After(20 * time.Millisecond):
			return k.death()
		}
	}
}
