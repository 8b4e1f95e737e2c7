package client

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"time"

	"connectrpc.com/connect"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/guestapi/processpb"
	"github.com/hutchbox/hutch/internal/ids"
)

const (
	retryInterval = 250 * time.Millisecond
	// maxFruitless is how many attaches in a row may fail in a running sandbox.
	maxFruitless = 40
)

// Command is a program to run in a sandbox, with no shell.
type Command struct {
	Args []string
	Env  map[string]string
	// Dir and User default to the template's.
	Dir, User string
	// Terminal, if set, is the size of the terminal to run it on.
	Terminal *Size
	// Stdin gives it a pipe in place of the null device.
	Stdin bool
	// EndWithLeader ends it when the program exits, even if a child in the
	// background still holds its output open.
	EndWithLeader bool
}

// Size is a terminal's size in characters.
type Size struct{ Columns, Rows int }

func (s *Size) message() *processpb.PTY {
	if s == nil {
		return nil
	}
	return &processpb.PTY{Size: &processpb.PTY_Size{Cols: uint32(s.Columns), Rows: uint32(s.Rows)}}
}

// StartError reports a program that is missing (127) or cannot be run (126).
type StartError struct {
	Code    int
	Message string
}

func (e *StartError) Error() string { return e.Message }

// Process is a command that has started. One goroutine may Wait while another
// writes input and others signal or resize.
type Process struct {
	PID      uint32
	sandbox  *Sandbox
	selector *processpb.ProcessSelector
	terminal bool
	events   events
	// received and sent count the bytes of output and input so far.
	received, sent uint64
}

// events is the stream of either Start or Connect.
type events struct {
	next  func() (*processpb.ProcessEvent, error)
	close func() error
}

func eventsOf[T any](stream *connect.ServerStreamForClient[T], event func(*T) *processpb.ProcessEvent) events {
	return events{close: stream.Close, next: func() (*processpb.ProcessEvent, error) {
		if stream.Receive() {
			return event(stream.Msg()), nil
		}
		if err := stream.Err(); err != nil {
			return nil, err
		}
		return nil, io.ErrUnexpectedEOF
	}}
}

// Start starts a command, which outlives ctx. If ctx has a deadline, the sandbox
// kills the command's leader then, even if this program has gone.
func (s *Sandbox) Start(ctx context.Context, command Command) (*Process, error) {
	// Unlike a pid, a tag never names another process after a fresh boot.
	tag := ids.New("hutch-")
	request := &processpb.StartRequest{
		Process: &processpb.ProcessConfig{Cmd: command.Args[0], Args: command.Args[1:], Envs: command.Env},
		Pty:     command.Terminal.message(),
		Tag:     &tag,
		Stdin:   &command.Stdin,

		EndWithLeader: command.EndWithLeader,
	}
	if command.Dir != "" {
		request.Process.Cwd = &command.Dir
	}
	stream, err := s.processesAs(command.User).Start(ctx, request)
	if err != nil {
		return nil, s.explain(ctx, err)
	}
	p := &Process{
		sandbox:  s,
		selector: &processpb.ProcessSelector{Selector: &processpb.ProcessSelector_Tag{Tag: tag}},
		terminal: command.Terminal != nil,
		events:   eventsOf(stream, (*processpb.StartResponse).GetEvent),
	}
	first, err := p.events.next()
	if err != nil {
		_ = stream.Close()
		return nil, s.explain(ctx, err)
	}
	p.PID = first.GetStart().GetPid()
	return p, nil
}

// explain rewords the error from a call to the daemon.
func (s *Sandbox) explain(ctx context.Context, err error) error {
	failure, ok := errors.AsType[*connect.Error](err)
	if !ok {
		return err
	}
	if code, _ := strconv.Atoi(failure.Meta().Get("Hutch-Exit-Code")); code == 126 || code == 127 {
		return &StartError{Code: code, Message: failure.Message()}
	}
	if !refused(err) {
		if _, stateErr := s.state(ctx); stateErr != nil {
			return stateErr
		}
	}
	return errors.New(failure.Message())
}

// refused reports that the daemon got the call and that repeating it is useless.
func refused(err error) bool {
	code := connect.CodeOf(err)
	return connect.IsWireError(err) &&
		code != connect.CodeUnavailable && code != connect.CodeCanceled && code != connect.CodeAborted
}

// state describes the sandbox, or returns an *EndedError.
func (s *Sandbox) state(ctx context.Context) (apiv1.SandboxDetail, error) {
	inspection, err := Decode[apiv1.Inspection](s.client.InspectSandbox(ctx, s.ID))
	if err == nil && inspection.Sandbox.State == "ended" {
		err = Ended(inspection.Sandbox)
	}
	return inspection.Sandbox, err
}

// Exit is how a command ended. Signal is Linux's number, or 0 if it exited.
type Exit struct{ Code, Signal int }

// Output is where Wait delivers.
type Output struct {
	// A terminal's output goes to Stdout. A slow writer slows the command.
	Stdout, Stderr io.Writer
	// Waiting is called again and again, with the reason, while the command is
	// out of reach. Attached is called once it is back.
	Waiting  func(reason string)
	Attached func()
}

// Wait delivers the command's output until it ends. While the sandbox is paused
// or the server is away it waits, for as long as ctx allows, and then carries on
// from the byte where it stopped. The writers' errors are theirs to act on.
func (p *Process) Wait(ctx context.Context, out Output) (Exit, error) {
	for {
		exit, err := p.deliver(out)
		p.Detach()
		if err == nil {
			return exit, nil
		}
		if refused(err) && ctx.Err() == nil {
			return Exit{}, p.sandbox.explain(ctx, err)
		}
		if err := p.reattach(ctx, out.Waiting); err != nil {
			return Exit{}, err
		}
		out.Attached()
	}
}

// Detach lets go of a command that will not be waited for. It keeps running.
func (p *Process) Detach() { _ = p.events.close() }

func (p *Process) deliver(out Output) (Exit, error) {
	for {
		event, err := p.events.next()
		if err != nil {
			return Exit{}, err
		}
		if end := event.GetEnd(); end != nil {
			return Exit{Code: int(end.GetExitCode()), Signal: int(end.GetSignal())}, nil
		}
		switch output := event.GetData().GetOutput().(type) {
		case *processpb.ProcessEvent_DataEvent_Stdout:
			_, _ = out.Stdout.Write(output.Stdout)
		case *processpb.ProcessEvent_DataEvent_Pty:
			_, _ = out.Stdout.Write(output.Pty)
		case *processpb.ProcessEvent_DataEvent_Stderr:
			_, _ = out.Stderr.Write(output.Stderr)
		}
		p.received = max(p.received, event.GetData().GetOffset())
	}
}

func (p *Process) reattach(ctx context.Context, waiting func(reason string)) error {
	for fruitless := 0; ; {
		if err := sleep(ctx, retryInterval); err != nil {
			return err
		}
		detail, err := p.sandbox.state(ctx)
		switch status := Status(err); {
		case errors.Is(err, ErrUnreachable), status >= 500, status == http.StatusTooManyRequests:
			waiting("the server is not answering")
			continue
		case err != nil:
			return err
		case detail.State == "paused" && !detail.Drained:
			// Somebody meant that, so it is not ours to undo.
			waiting(fmt.Sprintf("the sandbox is paused until `hutch resume %s`", p.sandbox.ID))
			continue
		}
		switch err := p.attach(ctx); {
		case err == nil:
			return nil
		case refused(err) && connect.CodeOf(err) == connect.CodeNotFound:
			return errors.New("the command is gone: its sandbox was rolled back, or resumed without its memory")
		case refused(err) || fruitless == maxFruitless:
			return fmt.Errorf("cannot attach to the command again: %w", p.sandbox.explain(ctx, err))
		}
		fruitless++
		waiting("the sandbox is not answering")
	}
}

func (p *Process) attach(ctx context.Context) error {
	stream, err := p.sandbox.processes.Connect(ctx, &processpb.ConnectRequest{Process: p.selector, Offset: &p.received})
	if err != nil {
		return err
	}
	p.events = eventsOf(stream, (*processpb.ConnectResponse).GetEvent)
	if _, err = p.events.next(); err != nil {
		p.Detach()
	}
	return err
}

// Signal sends the signal with this Linux number to the command's process
// group. A command that has already ended is no error.
func (p *Process) Signal(ctx context.Context, number int) error {
	_, err := p.sandbox.processes.SendSignal(ctx, &processpb.SendSignalRequest{Process: p.selector, Signal: processpb.Signal(number)})
	if refused(err) && connect.CodeOf(err) == connect.CodeNotFound {
		return nil
	}
	return err
}

// Resize changes the size of the command's terminal.
func (p *Process) Resize(ctx context.Context, size Size) error {
	_, err := p.sandbox.processes.Update(ctx, &processpb.UpdateRequest{Process: p.selector, Pty: size.message()})
	return err
}

// Input writes to the command's standard input or terminal, and returns once
// the command has room for it all. It waits out a pause or a restart, and fails
// if the command takes no more.
func (p *Process) Input(ctx context.Context, data []byte) error {
	input := &processpb.ProcessInput{Input: &processpb.ProcessInput_Stdin{Stdin: data}}
	if p.terminal {
		input.Input = &processpb.ProcessInput_Pty{Pty: data}
	}
	// The offset makes it safe to repeat a call whose outcome was lost.
	request := &processpb.SendInputRequest{Process: p.selector, Input: input, Offset: new(p.sent)}
	p.sent += uint64(len(data))
	return persist(ctx, func() error {
		_, err := p.sandbox.processes.SendInput(ctx, request)
		return err
	})
}

// CloseInput ends the command's standard input.
func (p *Process) CloseInput(ctx context.Context) error {
	return persist(ctx, func() error {
		_, err := p.sandbox.processes.CloseStdin(ctx, &processpb.CloseStdinRequest{Process: p.selector})
		return err
	})
}

// persist repeats call until the daemon answers it.
func persist(ctx context.Context, call func() error) error {
	for {
		if err := call(); err == nil || refused(err) {
			return err
		}
		if err := sleep(ctx, retryInterval); err != nil {
			return err
		}
	}
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
