package process

import (
	"testing"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	"github.com/hutchbox/hutch/internal/guest/output"
	"github.com/hutchbox/hutch/internal/guestapi/processpb"
)

func TestTheShortCutForOutputIsProtoJSON(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		sent := &processpb.StartResponse{Event: dataEvent(output.Event{
			Stream: output.Stream(rapid.IntRange(0, 2).Draw(t, "stream")),
			Data:   rapid.SliceOf(rapid.Byte()).Draw(t, "data"),
			Offset: rapid.Uint64().Draw(t, "offset"),
		})}
		text, err := jsonCodec{}.Marshal(sent)
		got := &processpb.StartResponse{}
		if err != nil || protojson.Unmarshal(text, got) != nil || !proto.Equal(got, sent) {
			t.Fatalf("%v became %s, %v", sent, text, err)
		}
	})
}
