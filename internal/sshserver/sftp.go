package sshserver

import (
	"encoding/binary"
	"errors"

	"golang.org/x/crypto/ssh"
)

// An SFTP packet is a four-byte length, and then that many bytes that begin with
// its type.
const (
	sftpHeader  = 5
	sftpOpen    = 3
	maxSFTPOpen = 256 << 10
	// sftpChanges are the flags that write, append, create and truncate.
	sftpChanges = 0x02 | 0x04 | 0x08 | 0x10
)

var errBadSFTP = errors.New("malformed SFTP packet")

// sftpWatcher reads along with a client's requests, so that the record of the
// files that it opens does not rest on the guest's word. It fails on what it
// cannot read, so that nothing is opened off the record.
type sftpWatcher struct {
	// opened gets "upload" or "download".
	opened func(action, path string)

	// packet is the part of a header, or of a request to open, that has arrived.
	packet []byte
	// skip is what is left of any other packet.
	skip int64
}

func (w *sftpWatcher) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0; {
		if w.skip > 0 {
			n := min(w.skip, int64(len(rest)))
			w.skip, rest = w.skip-n, rest[n:]
			continue
		}
		n := min(w.wanted()-int64(len(w.packet)), int64(len(rest)))
		w.packet, rest = append(w.packet, rest[:n]...), rest[n:]
		if err := w.examine(); err != nil {
			return 0, err
		}
	}
	return len(p), nil
}

// wanted is the length of the packet, as far as that is known.
func (w *sftpWatcher) wanted() int64 {
	if len(w.packet) < sftpHeader {
		return sftpHeader
	}
	return 4 + int64(binary.BigEndian.Uint32(w.packet))
}

func (w *sftpWatcher) examine() error {
	size := w.wanted()
	switch {
	case len(w.packet) < sftpHeader:
	case size < sftpHeader:
		return errBadSFTP
	case w.packet[4] != sftpOpen:
		w.skip, w.packet = size-sftpHeader, w.packet[:0]
	case size > maxSFTPOpen:
		return errBadSFTP
	case int64(len(w.packet)) == size:
		var open struct {
			ID         uint32
			Path       string
			Flags      uint32
			Attributes []byte `ssh:"rest"`
		}
		if ssh.Unmarshal(w.packet[sftpHeader:], &open) != nil {
			return errBadSFTP
		}
		action := "download"
		if open.Flags&sftpChanges != 0 {
			action = "upload"
		}
		w.opened(action, open.Path)
		w.packet = w.packet[:0]
	}
	return nil
}
