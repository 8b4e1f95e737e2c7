package sshserver

import (
	"slices"
	"testing"

	"golang.org/x/crypto/ssh"
	"pgregory.net/rapid"
)

func sftpPacket(kind byte, path string, flags uint32) []byte {
	body := ssh.Marshal(struct {
		Kind              byte
		ID                uint32
		Path              string
		Flags, Attributes uint32
	}{kind, 1, path, flags, 0})
	return ssh.Marshal(struct{ Body []byte }{body})
}

func TestEveryOpenIsSeenHoweverItArrives(t *testing.T) {
	const write = 6
	// The data of a write may look like a request to open.
	stream := slices.Concat(sftpPacket(sftpOpen, "in", 0x1a), sftpPacket(write, string(sftpPacket(sftpOpen, "data", 1)), 0), sftpPacket(sftpOpen, "out", 1))
	rapid.Check(t, func(t *rapid.T) {
		var seen []string
		w := &sftpWatcher{opened: func(action, path string) { seen = append(seen, action+" "+path) }}
		for piece := range slices.Chunk(stream, rapid.IntRange(1, len(stream)).Draw(t, "size")) {
			if _, err := w.Write(piece); err != nil {
				t.Fatal(err)
			}
		}
		if !slices.Equal(seen, []string{"upload in", "download out"}) {
			t.Fatalf("saw %q", seen)
		}
	})
}

func TestAnOpenThatCannotBeReadIsNotPassedOn(t *testing.T) {
	for _, packet := range []string{"\x00\x00\x00\x00\x03", "\x00\x00\x00\x01\x03", "\xff\xff\xff\xff\x03", "\x00\x00\x00\x09\x03\x00\x00\x00\x01\x00\x00\x00\x09"} {
		if _, err := new(sftpWatcher).Write([]byte(packet)); err == nil {
			t.Errorf("%q passed", packet)
		}
	}
}
