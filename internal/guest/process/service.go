package process

import (
	"context"
	"net/http"
	"syscall"
	"time"

	"connectrpc.com/connect"

	"github.com/hutchbox/hutch/internal/guest/account"
	"github.com/hutchbox/hutch/internal/guest/rpc"
	"github.com/hutchbox/hutch/internal/guestapi/processpb"
)

const maxSignal = 64

// Register adds the process API to mux.
func Register(mux *http.ServeMux, table *Table, defaults *account.Defaults) {
	path, handler := processpb.NewProcessHandler(&service{table, defaults}, rpc.Options(), connect.WithCodec(jsonCodec{}))
	mux.Handle(path, handler)
	mux.Handle(processpb.ProcessStartProcedure, withDelivery(handler))
	mux.Handle(processpb.ProcessConnectProcedure, withDelivery(handler))
}

type service struct {
	table    *Table
	defaults *account.Defaults
}

func (s *service) List(context.Context, *processpb.ListRequest) (*processpb.ListResponse, error) {
	reply := &processpb.ListResponse{}
	for _, c := range s.table.all() {
		if config := c.liveConfig(); config != nil && !c.unlisted.Load() {
			reply.Processes = append(reply.Processes, &processpb.ProcessInfo{Config: config, Pid: uint32(c.pid), Tag: c.tag})
		}
	}
	return reply, nil
}

func (s *service) Start(ctx context.Context, request *processpb.StartRequest, stream *connect.ServerStream[processpb.StartResponse]) error {
	caller, err := s.defaults.Caller(rpc.Username(ctx))
	if err != nil {
		return err
	}
	c, err := s.table.spawn(caller, request)
	if err != nil {
		return err
	}
	// Attaching before any output is read means that none can be cut.
	d := deliveryOf(ctx)
	err = d.attach(c, nil)
	c.begin()
	if deadline, ok := ctx.Deadline(); ok {
		c.killLeaderAfter(time.Until(deadline))
	}
	if err != nil {
		return err
	}
	return d.stream(ctx, c, func(event *processpb.ProcessEvent) error {
		return stream.Send(&processpb.StartResponse{Event: event})
	})
}

func (s *service) Connect(ctx context.Context, request *processpb.ConnectRequest, stream *connect.ServerStream[processpb.ConnectResponse]) error {
	c, err := s.find(request.GetProcess())
	if err != nil {
		return err
	}
	d := deliveryOf(ctx)
	if err := d.attach(c, request.Offset); err != nil {
		return err
	}
	return d.stream(ctx, c, func(event *processpb.ProcessEvent) error {
		return stream.Send(&processpb.ConnectResponse{Event: event})
	})
}

func (s *service) Update(_ context.Context, request *processpb.UpdateRequest) (*processpb.UpdateResponse, error) {
	c, err := s.findRunning(request.GetProcess())
	if size := request.GetPty().GetSize(); err == nil && size != nil {
		if !c.streams.terminal {
			return nil, rpc.Errorf(connect.CodeInternal, "process %d has no terminal to resize", c.pid)
		}
		err = c.streams.resize(size)
	}
	return &processpb.UpdateResponse{}, err
}

func (s *service) SendInput(ctx context.Context, request *processpb.SendInputRequest) (*processpb.SendInputResponse, error) {
	c, err := s.findRunning(request.GetProcess())
	if err == nil {
		err = c.send(ctx, request.GetInput(), request.Offset)
	}
	return &processpb.SendInputResponse{}, err
}

func (s *service) StreamInput(ctx context.Context, stream *connect.ClientStream[processpb.StreamInputRequest]) (*processpb.StreamInputResponse, error) {
	var c *Command
	for stream.Receive() {
		var err error
		switch event := stream.Msg().GetEvent().(type) {
		case *processpb.StreamInputRequest_Start:
			c, err = s.findRunning(event.Start.GetProcess())
		case *processpb.StreamInputRequest_Data:
			if c == nil {
				return nil, rpc.Errorf(connect.CodeInvalidArgument, "send a start event before any data")
			}
			err = c.send(ctx, event.Data.GetInput(), nil)
		}
		if err != nil {
			return nil, err
		}
	}
	return &processpb.StreamInputResponse{}, stream.Err()
}

func (s *service) SendSignal(_ context.Context, request *processpb.SendSignalRequest) (*processpb.SendSignalResponse, error) {
	sig := request.GetSignal()
	if sig < 1 || sig > maxSignal {
		return nil, rpc.Errorf(connect.CodeInvalidArgument, "signal must be a name such as SIGNAL_SIGKILL, or a number from 1 to %d", maxSignal)
	}
	c, err := s.find(request.GetProcess())
	if err == nil && !c.signal(syscall.Signal(sig)) {
		err = ended(c)
	}
	return &processpb.SendSignalResponse{}, err
}

func (s *service) CloseStdin(_ context.Context, request *processpb.CloseStdinRequest) (*processpb.CloseStdinResponse, error) {
	c, err := s.findRunning(request.GetProcess())
	if err != nil {
		return nil, err
	}
	if c.streams.terminal {
		return nil, rpc.Errorf(connect.CodeInternal, "process %d runs on a terminal, whose input cannot be closed; send Ctrl-D (0x04)", c.pid)
	}
	c.streams.closeInput()
	return &processpb.CloseStdinResponse{}, nil
}

// send uses the internal code for the wrong kind of input, as E2B does.
func (c *Command) send(ctx context.Context, input *processpb.ProcessInput, offset *uint64) error {
	_, toTerminal := input.GetInput().(*processpb.ProcessInput_Pty)
	switch {
	case input.GetInput() == nil:
		return rpc.Errorf(connect.CodeInvalidArgument, "input must hold stdin or pty")
	case toTerminal && !c.streams.terminal:
		return rpc.Errorf(connect.CodeInternal, "process %d has no terminal; send stdin", c.pid)
	case toTerminal:
		return c.streams.input.write(ctx, input.GetPty(), offset)
	case c.streams.terminal:
		return rpc.Errorf(connect.CodeInternal, "process %d runs on a terminal; send pty input", c.pid)
	case c.streams.input == nil:
		return rpc.Errorf(connect.CodeInternal, "process %d has no standard input; start it with stdin: true", c.pid)
	}
	return c.streams.input.write(ctx, input.GetStdin(), offset)
}

func (s *service) find(selector *processpb.ProcessSelector) (*Command, error) {
	switch selector := selector.GetSelector().(type) {
	case *processpb.ProcessSelector_Pid:
		if c := s.table.byPID(int(selector.Pid)); c != nil {
			return c, nil
		}
		return nil, rpc.Errorf(connect.CodeNotFound, "process with pid %d not found", selector.Pid)
	case *processpb.ProcessSelector_Tag:
		if c := s.table.byTag(selector.Tag); c != nil {
			return c, nil
		}
		return nil, rpc.Errorf(connect.CodeNotFound, "process with tag %q not found", selector.Tag)
	}
	return nil, rpc.Errorf(connect.CodeInvalidArgument, "process must hold a pid or a tag")
}

func (s *service) findRunning(selector *processpb.ProcessSelector) (*Command, error) {
	c, err := s.find(selector)
	if err == nil && !c.running() {
		return nil, ended(c)
	}
	return c, err
}

func ended(c *Command) error {
	return rpc.Errorf(connect.CodeNotFound, "process with pid %d not found: it has ended", c.pid)
}
