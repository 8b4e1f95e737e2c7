package process

import (
	"context"
	"encoding/binary"
	"net"
	"sync"
	"syscall"

	"github.com/hutchbox/hutch/internal/guest/account"
	"github.com/hutchbox/hutch/internal/guest/output"
	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/guestapi/processpb"
)

// Session is a command that is tied to one connection; see guestapi.Session.
// Clients that list or end their commands do not see it.
type Session struct {
	command *Command
	reader  *output.Reader
	conn    net.Conn

	// sending guards frame.
	sending sync.Mutex
	frame   []byte
}

// StartSession starts config as caller. Serve must follow.
func (t *Table) StartSession(caller account.Caller, config *processpb.ProcessConfig, terminal *guestapi.Terminal) (*Session, error) {
	request := &processpb.StartRequest{Process: config}
	var modes []byte
	if terminal != nil {
		request.Pty = &processpb.PTY{Size: &processpb.PTY_Size{Cols: uint32(terminal.Cols), Rows: uint32(terminal.Rows)}}
		modes = terminal.Modes
	}
	c, err := t.spawnWithModes(caller, request, modes)
	if err != nil {
		return nil, err
	}
	c.unlisted.Store(true)
	s := &Session{command: c}
	// With no offset to check, attaching cannot fail.
	s.reader, _ = c.log.Attach(output.Attachment{Evict: func() { _ = s.conn.Close() }})
	return s, nil
}

// Serve exchanges frames until the host closes conn, and then hangs up on the
// command if it is still running.
func (s *Session) Serve(conn net.Conn) {
	s.conn = conn
	s.command.begin()
	gone := make(chan struct{})
	input := make(chan []byte, guestapi.InputWindow)
	go s.sendOutput(gone)
	go s.writeInput(input)
	s.obey(input)
	close(gone)
	_ = conn.Close()
	s.reader.Detach()
	s.hangUp()
}

func (s *Session) send(kind guestapi.FrameKind, payload []byte) error {
	s.sending.Lock()
	defer s.sending.Unlock()
	s.frame = guestapi.AppendFrame(s.frame[:0], kind, payload)
	_, err := s.conn.Write(s.frame)
	return err
}

func (s *Session) sendOutput(gone <-chan struct{}) {
	for {
		event, ok, wait := s.reader.Next()
		switch {
		case ok:
			kind := guestapi.FrameStdout
			if event.Stream == output.Stderr {
				kind = guestapi.FrameStderr
			}
			s.reader.Frame(false)
			if s.send(kind, event.Data) != nil {
				return
			}
		case wait == nil:
			s.reader.Frame(true)
			end := s.command.end
			_ = s.send(guestapi.FrameExit, []byte{byte(end.GetExitCode()), byte(end.GetSignal())})
			return
		default:
			select {
			case <-wait:
			case <-gone:
				return
			}
		}
	}
}

// obey carries out the host's frames until there are no more, and closes input.
func (s *Session) obey(input chan<- []byte) {
	c := s.command
	endInput := func() {
		if input != nil {
			close(input)
			input = nil
		}
	}
	defer endInput()
	for {
		kind, payload, err := guestapi.ReadFrame(s.conn, nil)
		switch {
		case err != nil:
			return
		case kind == guestapi.FrameInput && input != nil:
			input <- payload
		case kind == guestapi.FrameInputEnd:
			endInput()
		case kind == guestapi.FrameOutputEnd && !c.streams.terminal:
			// Closing waits for a read whose data has no room in the log yet.
			go c.streams.sources[0].file.Close()
		case kind == guestapi.FrameResize && c.streams.terminal && len(payload) == 4:
			cols, rows := binary.BigEndian.Uint16(payload), binary.BigEndian.Uint16(payload[2:])
			_ = c.streams.resize(&processpb.PTY_Size{Cols: uint32(cols), Rows: uint32(rows)})
		case kind == guestapi.FrameSignal && len(payload) == 1:
			c.signal(syscall.Signal(payload[0]))
		}
	}
}

// writeInput drops what a command that has closed its input cannot take.
func (s *Session) writeInput(input <-chan []byte) {
	streams, written := s.command.streams, 0
	for data := range input {
		_ = streams.input.write(context.Background(), data, nil)
		if written++; written%guestapi.InputCredit == 0 {
			_ = s.send(guestapi.FrameCredit, nil)
		}
	}
	if !streams.terminal {
		streams.closeInput()
	}
}

// hangUp does as sshd does: a terminal's programs get SIGHUP, and others find
// their pipes closed.
func (s *Session) hangUp() {
	c := s.command
	if c.streams.terminal && c.running() {
		c.signal(syscall.SIGHUP)
	}
	if c.running() {
		for _, source := range c.streams.sources {
			_ = source.file.Close()
		}
	}
	c.Discard()
}
