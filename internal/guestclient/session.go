package guestclient

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/hutchbox/hutch/internal/guestapi"
)

const (
	// connectTimeout outlasts the guest's own.
	connectTimeout = 6 * time.Minute
	// frameTimeout bounds the sending of a frame. An honest guest always reads,
	// except while it is frozen for a snapshot.
	frameTimeout = 5 * time.Minute
)

// ConnectTo has the guest connect to an address, as a program in it would. What
// cannot be reached is a *Refusal.
func (c *Client) ConnectTo(ctx context.Context, to guestapi.Address) (net.Conn, error) {
	return c.takeOver(ctx, connectTimeout, guestapi.Request{Op: guestapi.OpConnect, Address: &to})
}

// takeOver makes a control call after which the connection is the caller's.
func (c *Client) takeOver(ctx context.Context, timeout time.Duration, request guestapi.Request) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	conn, err := c.connect(ctx, guestapi.ControlPort)
	if err != nil {
		return nil, err
	}
	if err := exchange(ctx, conn, request); err != nil {
		_ = conn.Close()
		if refusal, ok := errors.AsType[*Refusal](err); ok && strings.HasPrefix(refusal.Reason, "this guest does not know") {
			refusal.Reason = "this sandbox was started by a hutch without SSH; pause it, and resume it with --files-only"
		}
		return nil, err
	}
	return conn, nil
}

// Session is a command that lasts as long as its connection. Its methods may be
// called together, but Write and Wait by one goroutine each.
type Session struct {
	conn net.Conn
	// window holds a token for each frame of input that has not been credited.
	window chan struct{}
	// over is closed when Wait returns.
	over chan struct{}

	// sending guards frame.
	sending sync.Mutex
	frame   []byte
}

// Exit is how a session's command ended: by Signal, unless that is zero.
type Exit struct {
	Status uint8
	Signal syscall.Signal
}

// StartSession starts a command. What the guest cannot start is a *Refusal.
// The caller must call Wait, and Close.
func (c *Client) StartSession(ctx context.Context, session guestapi.Session) (*Session, error) {
	conn, err := c.takeOver(ctx, callTimeout, guestapi.Request{Op: guestapi.OpSession, Session: &session})
	if err != nil {
		return nil, err
	}
	return &Session{conn: conn, window: make(chan struct{}, guestapi.InputWindow), over: make(chan struct{})}, nil
}

// Wait passes the output on until the command ends. It reads on past a writer's
// errors, so that input keeps flowing.
func (s *Session) Wait(stdout, stderr io.Writer) (Exit, error) {
	defer close(s.over)
	var payload []byte
	for {
		var kind guestapi.FrameKind
		var err error
		kind, payload, err = guestapi.ReadFrame(s.conn, payload)
		switch {
		case err != nil:
			return Exit{}, err
		case kind == guestapi.FrameStdout:
			_, _ = stdout.Write(payload)
		case kind == guestapi.FrameStderr:
			_, _ = stderr.Write(payload)
		case kind == guestapi.FrameCredit:
			for range min(guestapi.InputCredit, len(s.window)) {
				<-s.window
			}
		case kind == guestapi.FrameExit && len(payload) >= 2:
			return Exit{Status: payload[0], Signal: syscall.Signal(payload[1])}, nil
		}
	}
}

// Write sends input. It blocks while the command is behind with earlier input.
func (s *Session) Write(p []byte) (n int, err error) {
	for n < len(p) {
		select {
		case s.window <- struct{}{}:
		case <-s.over:
			return n, net.ErrClosed
		}
		piece := p[n:min(len(p), n+guestapi.MaxFrame)]
		if err := s.send(guestapi.FrameInput, piece); err != nil {
			return n, err
		}
		n += len(piece)
	}
	return n, nil
}

// CloseInput ends the input, unless the command is on a terminal.
func (s *Session) CloseInput() error { return s.send(guestapi.FrameInputEnd, nil) }

// CloseOutput makes the command's next write to standard output fail.
func (s *Session) CloseOutput() error { return s.send(guestapi.FrameOutputEnd, nil) }

// Resize changes the size of the command's terminal.
func (s *Session) Resize(cols, rows uint16) error {
	return s.send(guestapi.FrameResize, binary.BigEndian.AppendUint16(binary.BigEndian.AppendUint16(nil, cols), rows))
}

// Signal signals the command's process group.
func (s *Session) Signal(sig syscall.Signal) error {
	return s.send(guestapi.FrameSignal, []byte{byte(sig)})
}

// Close hangs up on the command, if it is still running.
func (s *Session) Close() { _ = s.conn.Close() }

func (s *Session) send(kind guestapi.FrameKind, payload []byte) error {
	s.sending.Lock()
	defer s.sending.Unlock()
	s.frame = guestapi.AppendFrame(s.frame[:0], kind, payload)
	_ = s.conn.SetWriteDeadline(time.Now().Add(frameTimeout))
	_, err := s.conn.Write(s.frame)
	if timeout, ok := errors.AsType[net.Error](err); ok && timeout.Timeout() {
		s.Close() // half a frame may have gone
	}
	return err
}
