package interpreter

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
	"net"
)

// maxMessage is the most that is read of one message from a kernel.
const maxMessage = 32 << 20

// The flags of a frame.
const (
	flagMore    = 1
	flagLong    = 2
	flagCommand = 4
)

// socket is the connecting end of one ZeroMQ connection: ZMTP 3.0 without
// security, which is all that a Jupyter client needs. A ZeroMQ library would add
// its imports and goroutines to every sandbox.
type socket struct {
	net.Conn
	in *bufio.Reader
}

// handshake introduces conn as a socket of a kind such as DEALER or SUB.
func handshake(conn net.Conn, kind string) (*socket, error) {
	hello := make([]byte, 64)
	hello[0], hello[9], hello[10] = 0xff, 0x7f, 3
	copy(hello[12:], "NULL")
	s := &socket{Conn: conn, in: bufio.NewReader(conn)}
	if _, err := conn.Write(hello); err != nil {
		return nil, err
	}
	if _, err := io.ReadFull(s.in, hello); err != nil {
		return nil, err
	}
	if hello[0] != 0xff || hello[10] < 3 {
		return nil, errors.New("the peer does not speak ZMTP 3")
	}
	ready := binary.BigEndian.AppendUint32([]byte("\x05READY\x0bSocket-Type"), uint32(len(kind)))
	if _, err := conn.Write(appendFrame(nil, flagCommand, append(ready, kind...))); err != nil {
		return nil, err
	}
	// libzmq hangs up on a message that comes before its own READY has left.
	_, size, err := s.frameHead()
	if err == nil {
		_, err = io.CopyN(io.Discard, s.in, size)
	}
	return s, err
}

func appendFrame(to []byte, flags byte, body []byte) []byte {
	if len(body) > 255 {
		to = binary.BigEndian.AppendUint64(append(to, flags|flagLong), uint64(len(body)))
	} else {
		to = append(to, flags, byte(len(body)))
	}
	return append(to, body...)
}

// send writes one message in one system call.
func (s *socket) send(frames ...[]byte) error {
	var wire []byte
	for i, frame := range frames {
		var flags byte
		if i < len(frames)-1 {
			flags = flagMore
		}
		wire = appendFrame(wire, flags, frame)
	}
	_, err := s.Write(wire)
	return err
}

// receive reads one message. Frames from the one that passes maxMessage onwards
// are left out.
func (s *socket) receive() (frames [][]byte, err error) {
	const frameCost = 64 // so that empty frames are bounded too
	for room, cut := int64(maxMessage), false; ; {
		flags, size, err := s.frameHead()
		if err != nil {
			return nil, err
		}
		if cut = cut || size > room-frameCost; cut || flags&flagCommand != 0 {
			_, err = io.CopyN(io.Discard, s.in, size)
		} else {
			room -= size + frameCost
			frames = append(frames, make([]byte, size))
			_, err = io.ReadFull(s.in, frames[len(frames)-1])
		}
		if err != nil || flags&(flagMore|flagCommand) == 0 {
			return frames, err
		}
	}
}

func (s *socket) frameHead() (flags byte, size int64, err error) {
	var head [9]byte
	if _, err := io.ReadFull(s.in, head[:2]); err != nil || head[0]&flagLong == 0 {
		return head[0], int64(head[1]), err
	}
	if _, err := io.ReadFull(s.in, head[2:]); err != nil {
		return 0, 0, err
	}
	if size = int64(binary.BigEndian.Uint64(head[1:])); size < 0 {
		return 0, 0, errors.New("a frame has an impossible size")
	}
	return head[0], size, nil
}
