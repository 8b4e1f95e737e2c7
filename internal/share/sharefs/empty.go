package sharefs

import (
	"sync"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/lisafs"
	"gvisor.dev/gvisor/pkg/unet"
)

// ServeEmpty shows a list of no shares for as long as the process lives. It
// holds nothing of the host, so a kernel may run it for itself. Once it has
// returned, it makes only the system calls that a kernel's filter allows.
func ServeEmpty(sock *unet.Socket) error {
	c := &connection{server: New(-1)}
	// There is nothing to stand in for, and stand-ins need other system calls.
	c.server.restore.over.Store(true)
	var ready readyChannel
	handlers := c.server.handlerTable()
	handlers[lisafs.Channel] = ready.handOver
	server := lisafs.NewServer()
	server.SetHandlers(handlers)
	conn, err := server.CreateConnection(sock, "/", c.options(), c)
	if err != nil {
		return err
	}
	if _, err := lisafs.ChannelHandler(conn, &ready, 0); err != nil {
		return err
	}
	server.StartConnection(conn)
	return nil
}

// readyChannel is the reply to a request for a channel, made beforehand: a
// kernel insists on one, and its filter forbids the socket pair that one needs.
type readyChannel struct {
	// Communicator is nil. The stock handler calls only the two methods below.
	lisafs.Communicator

	mu      sync.Mutex
	payload []byte
	fds     []int
}

func (r *readyChannel) PayloadBuf(size uint32) []byte {
	r.payload = make([]byte, size)
	return r.payload
}

func (r *readyChannel) DonateFD(fd int) { r.fds = append(r.fds, fd) }

func (r *readyChannel) handOver(_ *lisafs.Connection, comm lisafs.Communicator, _ uint32) (uint32, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.fds == nil {
		return 0, unix.ENOMEM // the protocol's word for "no more channels"
	}
	for _, fd := range r.fds {
		comm.DonateFD(fd)
	}
	r.fds = nil
	return uint32(copy(comm.PayloadBuf(uint32(len(r.payload))), r.payload)), nil
}
