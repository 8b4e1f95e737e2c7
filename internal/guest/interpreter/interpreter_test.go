package interpreter

import (
	"bufio"
	"bytes"
	"encoding/json"
	"testing"
)

func socketHolding(wire []byte) *socket { return &socket{in: bufio.NewReader(bytes.NewReader(wire))} }

func wireOf(frames ...[]byte) (wire []byte) {
	for _, frame := range frames[:len(frames)-1] {
		wire = appendFrame(wire, flagMore, frame)
	}
	return appendFrame(wire, 0, frames[len(frames)-1])
}

func TestAnOversizedMessageLosesOnlyItsContent(t *testing.T) {
	published := func(content []byte) []byte {
		return wireOf([]byte("topic"), []byte(delimiter), nil, []byte(`{"msg_type":"stream"}`), []byte(`{"msg_id":"cell"}`), []byte("{}"), content)
	}
	s := socketHolding(append(published(make([]byte, maxMessage)), published([]byte("next"))...))
	for _, want := range []string{"", "next"} {
		frames, err := s.receive()
		if m, ok := decodeMessage(frames); err != nil || !ok || m.kind != "stream" || m.parent != "cell" || string(m.content) != want {
			t.Fatalf("wanted content %q, got %d frames and %v", want, len(frames), err)
		}
	}
}

func TestABrokenFrameIsAnError(t *testing.T) {
	for _, wire := range []string{"\x00", "\x00\x05abc", "\x01\x00", "\x02\xff\xff\xff\xff\xff\xff\xff\xff", "\x02\x7f\xff\xff\xff\xff\xff\xff\xff"} {
		if frames, err := socketHolding([]byte(wire)).receive(); err == nil {
			t.Errorf("%q gave %q", wire, frames)
		}
	}
}

func TestEachMIMETypeFindsItsField(t *testing.T) {
	var bundle map[string]json.RawMessage
	if err := json.Unmarshal([]byte(`{"text/plain":"'\"a\"'","image/png":"AA\nAA","image/svg+xml":"s","application/json":[1],"x/y":{}}`), &bundle); err != nil {
		t.Fatal(err)
	}
	got, err := json.Marshal(result(bundle, true))
	const want = `{"extra":{"x/y":{}},"is_main_result":true,"json":[1],"png":"AAAA","svg":"s","text":"\"a\"","type":"result"}`
	if err != nil || string(got) != want {
		t.Errorf("got %s, %v", got, err)
	}
}
