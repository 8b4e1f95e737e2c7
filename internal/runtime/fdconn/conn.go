// Package fdconn carries messages and descriptors between a server and the
// processes of its runtimes.
package fdconn

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"
)

// The largest message. maxFiles is Linux's own limit.
const (
	maxBytes = 128 << 10
	maxFiles = 253
)

// Files are the descriptors that travel with a message, by name.
type Files map[string]*os.File

// Take removes a file from the set and returns it, or nil.
func (f Files) Take(name string) *os.File {
	file := f[name]
	delete(f, name)
	return file
}

// Close closes the files that are still in the set.
func (f Files) Close() {
	for name := range f {
		_ = f.Take(name).Close()
	}
}

// AddShares adds the descriptors of Request.Shares to the set.
func (f Files) AddShares(dirs []*os.File) {
	for i, dir := range dirs {
		f[fmt.Sprint("share.", i)] = dir
	}
}

// Shares returns, in order, what AddShares added.
func (f Files) Shares() (dirs []*os.File) {
	for {
		dir := f[fmt.Sprint("share.", len(dirs))]
		if dir == nil {
			return dirs
		}
		dirs = append(dirs, dir)
	}
}

// Conn carries JSON messages with descriptors over a SOCK_SEQPACKET socket.
type Conn struct{ *net.UnixConn }

type envelope struct {
	Body  any      `json:"body"`
	Files []string `json:"files,omitempty"`
}

// Pair returns a connection, and its other end to give to a child process.
func Pair() (Conn, *os.File, error) {
	ours, theirs, err := SocketPair(unix.SOCK_SEQPACKET)
	if err != nil {
		return Conn{}, nil, err
	}
	conn, err := FileConn(ours)
	if err != nil {
		_ = theirs.Close()
		return Conn{}, nil, err
	}
	return conn, theirs, nil
}

// SocketPair returns two connected, blocking Unix sockets of the given type.
func SocketPair(kind int) (a, b *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, kind|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	return os.NewFile(uintptr(fds[0]), "socket"), os.NewFile(uintptr(fds[1]), "socket"), nil
}

// FileConn turns a socket into a connection, and closes file.
func FileConn(file *os.File) (Conn, error) {
	defer file.Close()
	conn, err := net.FileConn(file)
	if err != nil {
		return Conn{}, err
	}
	unixConn, ok := conn.(*net.UnixConn)
	if !ok {
		_ = conn.Close()
		return Conn{}, errors.New("not a Unix socket")
	}
	return Conn{unixConn}, nil
}

// Send writes one message. The caller still owns files.
func (c Conn) Send(body any, files Files) error {
	message := envelope{Body: body}
	var fds []int
	for name, file := range files {
		message.Files = append(message.Files, name)
		fds = append(fds, int(file.Fd()))
	}
	data, err := json.Marshal(message)
	if err != nil {
		return err
	}
	if len(data) > maxBytes || len(fds) > maxFiles {
		return fmt.Errorf("a message of %d bytes and %d files is too large", len(data), len(fds))
	}
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	_, _, err = c.WriteMsgUnix(data, rights, nil)
	runtime.KeepAlive(files)
	return err
}

var buffers = sync.Pool{New: func() any { return new([maxBytes]byte) }}

// Receive reads one message into body. The caller closes the files.
// It returns io.EOF when the peer has hung up.
func (c Conn) Receive(body any) (Files, error) {
	data := buffers.Get().(*[maxBytes]byte)
	defer buffers.Put(data)
	control := make([]byte, unix.CmsgSpace(4*maxFiles))
	n, controlLen, flags, _, err := c.ReadMsgUnix(data[:], control)
	if err != nil {
		return nil, err
	}
	fds := rightsIn(control[:controlLen])
	message := envelope{Body: body}
	switch {
	case n == 0:
		err = io.EOF
	case flags&(unix.MSG_TRUNC|unix.MSG_CTRUNC) != 0:
		err = errors.New("a message was cut short: it is too large, or this process has too many open files")
	default:
		err = json.Unmarshal(data[:n], &message)
	}
	if err == nil && len(message.Files) != len(fds) {
		err = fmt.Errorf("a message names %d files and carries %d", len(message.Files), len(fds))
	}
	files := Files{}
	for i, fd := range fds {
		if err != nil || files[message.Files[i]] != nil {
			_ = unix.Close(fd)
			continue
		}
		files[message.Files[i]] = os.NewFile(uintptr(fd), message.Files[i])
	}
	return files, err
}

func rightsIn(control []byte) (fds []int) {
	messages, _ := unix.ParseSocketControlMessage(control)
	for i := range messages {
		more, _ := unix.ParseUnixRights(&messages[i])
		fds = append(fds, more...)
	}
	return fds
}

// HungUp reports whether the peer has closed its end, by choice or by dying.
func (c Conn) HungUp() bool {
	raw, err := c.SyscallConn()
	if err != nil {
		return true
	}
	hungUp := true
	_ = raw.Control(func(fd uintptr) {
		poll := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLRDHUP}}
		for {
			if _, err := unix.Poll(poll, 0); !errors.Is(err, unix.EINTR) {
				break
			}
		}
		hungUp = poll[0].Revents != 0
	})
	return hungUp
}
