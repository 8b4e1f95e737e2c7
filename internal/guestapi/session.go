package guestapi

import (
	"encoding/binary"
	"fmt"
	"io"
)

// A session is a command that is tied to one control connection, as SSH needs:
// nothing that it prints is ever dropped, and it is hung up when the connection
// ends. After the reply to OpSession, both ends send frames.

// Session says what to start.
type Session struct {
	// User and Dir default to the template's, and Env lies over the sandbox's.
	User string            `json:"user,omitempty"`
	Dir  string            `json:"dir,omitempty"`
	Env  map[string]string `json:"env,omitempty"`
	// Command, which need not be UTF-8, goes to the user's shell. Without one,
	// that is started as a login shell.
	Command []byte `json:"command"`
	// SFTP serves that protocol instead.
	SFTP     bool      `json:"sftp,omitempty"`
	Terminal *Terminal `json:"terminal,omitempty"`
}

// Terminal describes a session's terminal.
type Terminal struct {
	Cols uint16 `json:"cols"`
	Rows uint16 `json:"rows"`
	// Modes are encoded as in RFC 4254, section 8.
	Modes []byte `json:"modes,omitempty"`
}

// Address is where OpConnect connects to.
type Address struct {
	// Socket is the path of a Unix socket. Without it, Host and Port count.
	Socket string `json:"socket,omitempty"`
	Host   string `json:"host,omitempty"`
	Port   uint16 `json:"port,omitempty"`
}

// SFTPArgument makes Program serve SFTP on its standard input and output.
const SFTPArgument = "sftp"

// FrameKind is a frame's first byte. A four-byte big-endian length and the
// payload follow. Both ends skip a kind that they do not know.
type FrameKind byte

// The host's frames.
const (
	FrameInput FrameKind = iota + 1
	FrameInputEnd
	// FrameOutputEnd says that nobody reads standard output any more.
	FrameOutputEnd
	// FrameResize holds the columns and the rows, in two bytes each.
	FrameResize
	// FrameSignal holds a signal's number.
	FrameSignal
)

// The guest's frames.
const (
	FrameStdout FrameKind = iota + 64
	FrameStderr
	// FrameCredit says that InputCredit more frames of input have been written.
	FrameCredit
	// FrameExit is the last. It holds the exit status, and the number of the
	// signal that ended the command or zero.
	FrameExit
)

const (
	// MaxFrame is the longest payload.
	MaxFrame = 256 << 10
	// InputWindow is how many frames of input the host may send ahead of its
	// credit. So the guest can always read on, and a signal never waits behind
	// input that the command leaves unread.
	InputWindow = 8
	InputCredit = InputWindow / 2

	frameHeader = 5
)

// AppendFrame adds a frame to buffer.
func AppendFrame(buffer []byte, kind FrameKind, payload []byte) []byte {
	return append(binary.BigEndian.AppendUint32(append(buffer, byte(kind)), uint32(len(payload))), payload...)
}

// ReadFrame reads one frame, into buffer if it fits there.
func ReadFrame(r io.Reader, buffer []byte) (FrameKind, []byte, error) {
	var header [frameHeader]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return 0, nil, err
	}
	size := binary.BigEndian.Uint32(header[1:])
	if size > MaxFrame {
		return 0, nil, fmt.Errorf("a frame of %d bytes is past the limit of %d", size, MaxFrame)
	}
	if int(size) > cap(buffer) {
		buffer = make([]byte, size)
	}
	_, err := io.ReadFull(r, buffer[:size])
	return FrameKind(header[0]), buffer[:size], err
}
