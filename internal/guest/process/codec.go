package process

import (
	"encoding/base64"
	"fmt"
	"strconv"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/hutchbox/hutch/internal/guestapi/processpb"
)

// jsonCodec is protojson with a short cut for output, which protojson copies
// several times and then searches for characters that base64 never holds.
type jsonCodec struct{}

func (jsonCodec) Name() string { return "json" }

func (c jsonCodec) Marshal(message any) ([]byte, error) { return c.MarshalAppend(nil, message) }

func (jsonCodec) MarshalAppend(out []byte, message any) ([]byte, error) {
	m, ok := message.(proto.Message)
	if !ok {
		return nil, fmt.Errorf("%T is not a message", message)
	}
	var data *processpb.ProcessEvent_DataEvent
	if response, ok := m.(interface {
		GetEvent() *processpb.ProcessEvent
	}); ok {
		data = response.GetEvent().GetData()
	}
	switch output := data.GetOutput().(type) {
	case *processpb.ProcessEvent_DataEvent_Stdout:
		return appendOutput(out, "stdout", output.Stdout, data.GetOffset()), nil
	case *processpb.ProcessEvent_DataEvent_Stderr:
		return appendOutput(out, "stderr", output.Stderr, data.GetOffset()), nil
	case *processpb.ProcessEvent_DataEvent_Pty:
		return appendOutput(out, "pty", output.Pty, data.GetOffset()), nil
	}
	return protojson.MarshalOptions{}.MarshalAppend(out, m)
}

func appendOutput(out []byte, field string, data []byte, offset uint64) []byte {
	out = append(out, `{"event":{"data":{"`+field+`":"`...)
	out = base64.StdEncoding.AppendEncode(out, data)
	out = strconv.AppendUint(append(out, `","offset":"`...), offset, 10)
	return append(out, `"}}}`...)
}

func (jsonCodec) Unmarshal(text []byte, message any) error {
	m, ok := message.(proto.Message)
	if !ok {
		return fmt.Errorf("%T is not a message", message)
	}
	return protojson.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(text, m)
}
