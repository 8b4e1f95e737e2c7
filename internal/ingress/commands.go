package ingress

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"mime"
	"net/http"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/hutchbox/hutch/internal/guestapi/processpb"
)

// A Connect stream is frames: a flag byte, a four-byte length and a message.
const (
	frameHeader = 5
	flagEnd     = 2
	// maxStart is well above the arguments and environment that Linux accepts.
	maxStart = 8 << 20
)

var streamCodecs = map[string]func([]byte, proto.Message) error{
	"application/connect+json":  protojson.UnmarshalOptions{DiscardUnknown: true}.Unmarshal,
	"application/connect+proto": proto.Unmarshal,
}

// start records a command and then runs it. A request that the host cannot read
// is refused, so that nothing runs off the record.
func (h *handler) start(x *exchange) {
	contentType, _, _ := mime.ParseMediaType(x.r.Header.Get("Content-Type"))
	decode := streamCodecs[contentType]
	if decode == nil {
		refuse(x.w, x.caller, http.StatusUnsupportedMediaType, "Send a command as application/connect+json or application/connect+proto")
		return
	}
	body, err := io.ReadAll(io.LimitReader(x.body, maxStart+1))
	if err != nil {
		h.fail(x, err)
		return
	}
	var request processpb.StartRequest
	if err := decodeOnlyFrame(body, decode, &request); err != nil {
		x.w.Header().Set("Content-Type", contentType)
		if !x.body.ended.Load() {
			answerBeforeBodyEnds(x.w.Header(), x.caller)
		}
		endStream(x.w, connect.CodeInvalidArgument, err.Error())
		return
	}
	h.recordCommand(x, &request)
	x.r.Body, x.r.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
	h.attach(x)
}

func decodeOnlyFrame(body []byte, decode func([]byte, proto.Message) error, message proto.Message) error {
	switch {
	case len(body) > maxStart:
		return fmt.Errorf("the command and its environment exceed %d MiB; write the data to a file instead", maxStart>>20)
	case len(body) < frameHeader || body[0] != 0 || int64(binary.BigEndian.Uint32(body[1:])) != int64(len(body)-frameHeader):
		return errors.New("the request must be exactly one uncompressed Connect frame")
	}
	if err := decode(body[frameHeader:], message); err != nil {
		return fmt.Errorf("the command cannot be decoded: %w", err)
	}
	return nil
}

// attach relays a command's output.
func (h *handler) attach(x *exchange) { h.stream(x) }

func endStream(w io.Writer, code connect.Code, message string) {
	body, _ := json.Marshal(map[string]any{"error": map[string]string{"code": code.String(), "message": message}})
	_, _ = w.Write(append(binary.BigEndian.AppendUint32([]byte{flagEnd}, uint32(len(body))), body...))
}
