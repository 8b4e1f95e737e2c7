package guest

import (
	"io"
	"net"
	"sync"
	"syscall"
)

const readAheadSize = 256 << 10

var readAheadBuffers = sync.Pool{New: func() any { return new([readAheadSize]byte) }}

// readAheadConn takes all that has arrived in one system call, where net/http
// would make three for each chunk of an upload. It holds no buffer while it
// waits, and keeps TCPConn's sendfile. Only one goroutine may read at a time.
type readAheadConn struct {
	*net.TCPConn
	buffer *[readAheadSize]byte
	unread []byte
}

func (c *readAheadConn) Read(p []byte) (int, error) {
	if len(c.unread) == 0 {
		if err := c.fill(); err != nil {
			return 0, err
		}
	}
	n := copy(p, c.unread)
	if c.unread = c.unread[n:]; len(c.unread) == 0 {
		readAheadBuffers.Put(c.buffer)
		c.buffer, c.unread = nil, nil
	}
	return n, nil
}

func (c *readAheadConn) fill() error {
	raw, err := c.SyscallConn()
	if err != nil {
		return err
	}
	var readErr error
	err = raw.Read(func(fd uintptr) bool {
		buffer, n := readAheadBuffers.Get().(*[readAheadSize]byte), 0
		for readErr = syscall.EINTR; readErr == syscall.EINTR; {
			n, readErr = syscall.Read(int(fd), buffer[:])
		}
		if n > 0 {
			c.buffer, c.unread = buffer, buffer[:n]
		} else {
			readAheadBuffers.Put(buffer)
		}
		return readErr != syscall.EAGAIN
	})
	switch {
	case err != nil:
		return err
	case readErr != nil:
		return &net.OpError{Op: "read", Net: "tcp", Err: readErr}
	case len(c.unread) == 0:
		return io.EOF
	}
	return nil
}

// WriteTo replaces TCPConn's, which would skip what has been read ahead.
func (c *readAheadConn) WriteTo(w io.Writer) (int64, error) {
	return io.Copy(w, struct{ io.Reader }{c})
}
