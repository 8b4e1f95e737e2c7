package interpreter

import (
	"bytes"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"slices"
	"time"
)

// delimiter separates routing frames from a Jupyter message.
const delimiter = "<IDS|MSG>"

// message is what a kernel published.
type message struct {
	kind string
	// parent is the id of the request that caused it.
	parent string
	// content is nil if it was over maxMessage.
	content []byte
}

type header struct {
	ID       string `json:"msg_id"`
	Kind     string `json:"msg_type"`
	Session  string `json:"session"`
	Username string `json:"username"`
	Version  string `json:"version"`
	Date     string `json:"date"`
}

// encodeRequest returns the signed frames of a request.
func encodeRequest(key, id, kind string, metadata, content any) ([][]byte, error) {
	head := header{ID: id, Kind: kind, Session: "hutch", Username: "hutch", Version: "5.3", Date: time.Now().UTC().Format("2006-01-02T15:04:05.000000Z")}
	frames := [][]byte{[]byte(delimiter), nil}
	signature := hmac.New(sha256.New, []byte(key))
	for _, part := range []any{head, struct{}{}, metadata, content} {
		text, err := json.Marshal(part)
		if err != nil {
			return nil, err
		}
		signature.Write(text)
		frames = append(frames, text)
	}
	frames[1] = hex.AppendEncode(nil, signature.Sum(nil))
	return frames, nil
}

// decodeMessage checks no signature: only root can reach a kernel's sockets.
func decodeMessage(frames [][]byte) (m message, ok bool) {
	at := slices.IndexFunc(frames, func(frame []byte) bool { return bytes.Equal(frame, []byte(delimiter)) })
	if at < 0 || len(frames) < at+4 {
		return m, false
	}
	var head, parent struct {
		ID   string `json:"msg_id"`
		Kind string `json:"msg_type"`
	}
	if json.Unmarshal(frames[at+2], &head) != nil || json.Unmarshal(frames[at+3], &parent) != nil {
		return m, false
	}
	m = message{kind: head.Kind, parent: parent.ID}
	if len(frames) > at+5 {
		m.content = frames[at+5]
	}
	return m, true
}

// idle reports whether m ends the work on its parent.
func (m message) idle() bool {
	var status struct {
		State string `json:"execution_state"`
	}
	return m.kind == "status" && json.Unmarshal(m.content, &status) == nil && status.State == "idle"
}

// newID returns a random id in the form of a UUID.
func newID() string {
	var b [16]byte
	_, _ = rand.Read(b[:])
	b[6], b[8] = b[6]&0x0f|0x40, b[8]&0x3f|0x80
	return fmt.Sprintf("%x-%x-%x-%x-%x", b[:4], b[4:6], b[6:8], b[8:10], b[10:])
}
