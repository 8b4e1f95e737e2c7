package guestapi

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
)

// The control port carries messages, each a four-byte big-endian length and
// then JSON. The host sends a Request and the guest answers with one Reply.

// The most bytes that a message may hold.
const (
	MaxRequest = 16 << 20
	MaxReply   = 64 << 10
)

// Op names a control call.
type Op string

// The control calls. A guest answers one that it does not know with an error.
const (
	OpPing    Op = "ping"
	OpPrepare Op = "prepare"
	OpClaim   Op = "claim"
	// OpDial joins the connection, after the reply, to a port on the guest's loopback.
	OpDial Op = "dial"
	// OpConnect joins it to any address that a program in the guest could reach.
	OpConnect Op = "connect"
	// OpSession starts a command, and ties it to the connection.
	OpSession Op = "session"
	// OpForward listens at Addr, on the guest's loopback, and joins each
	// connection to the same port of GatewayAddr.
	OpForward Op = "forward"
)

// Request is a control call. Only the field that Op needs is set.
type Request struct {
	Op      Op             `json:"op"`
	Prepare *Prepare       `json:"prepare,omitempty"`
	Claim   *Claim         `json:"claim,omitempty"`
	Port    uint16         `json:"port,omitempty"`
	Address *Address       `json:"address,omitempty"`
	Session *Session       `json:"session,omitempty"`
	Addr    netip.AddrPort `json:"addr,omitzero"`
}

// Reply answers a Request. Error is empty on success.
type Reply struct {
	Hello
	Error string `json:"error,omitempty"`
}

// WriteMessage sends message in a single write.
func WriteMessage(w io.Writer, message any) error {
	body, err := json.Marshal(message)
	if err != nil {
		return err
	}
	frame := binary.BigEndian.AppendUint32(make([]byte, 0, 4+len(body)), uint32(len(body)))
	_, err = w.Write(append(frame, body...))
	return err
}

// ReadMessage reads one message of at most limit bytes, and nothing beyond it.
func ReadMessage(r io.Reader, limit uint32, message any) error {
	var header [4]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return err
	}
	size := binary.BigEndian.Uint32(header[:])
	if size > limit {
		return fmt.Errorf("a control message of %d bytes is past the limit of %d", size, limit)
	}
	body := make([]byte, size)
	if _, err := io.ReadFull(r, body); err != nil {
		return err
	}
	return json.Unmarshal(body, message)
}

// AckHeader, on a request for a process stream, promises that the request body
// goes on after its one message with acknowledgements: each is the number of
// frames of the reply, as eight big-endian bytes, that have reached the caller.
// The guest keeps the rest for the next attach. The host repeats a number while
// the caller is slow, to show that it is still there, and sends a lower one to
// take back frames that a departing caller may have missed. The end of the body
// ends the stream.
const AckHeader = "Hutch-Acks"

// MaxStreamRequest is the most bytes in the message that opens a process stream.
const MaxStreamRequest = 8 << 20
