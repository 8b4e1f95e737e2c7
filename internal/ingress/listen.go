package ingress

import (
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// greetingLimit is how long a client may take over its first byte, its TLS
	// handshake and each request's headers.
	greetingLimit = 30 * time.Second
	// tlsHandshake starts every TLS connection, and no HTTP request.
	tlsHandshake = 0x16
)

// NewServer returns a server for h that never times out a body, since streams
// and transfers may last as long as their sandbox.
func NewServer(h http.Handler, log *slog.Logger) *http.Server {
	return &http.Server{
		Handler:           h,
		ReadHeaderTimeout: greetingLimit,
		// Longer than any SDK keeps an idle connection, so the client closes first.
		IdleTimeout: 11 * time.Minute,
		ErrorLog:    slog.NewLogLogger(log.Handler(), slog.LevelWarn),
		HTTP2: &http.HTTP2Config{
			MaxConcurrentStreams: 1000,
			// An upload that a guest leaves unread must not starve the connection's
			// other streams of its window.
			MaxReceiveBufferPerConnection: 4<<20 - 1,
			MaxReceiveBufferPerStream:     1 << 20,
		},
	}
}

// Listener serves both TLS and plain HTTP on inner, telling them apart by each
// connection's first byte. Closing it closes inner.
func (s *Site) Listener(inner net.Listener) net.Listener {
	if s.tls == nil {
		return inner
	}
	l := &dualListener{Listener: inner, tls: s.tls, accepted: make(chan accepted)}
	l.open, l.stop = context.WithCancel(context.Background())
	l.workers.Go(l.acceptAll)
	return l
}

type dualListener struct {
	net.Listener
	tls      *tls.Config
	accepted chan accepted
	open     context.Context
	stop     context.CancelFunc
	workers  sync.WaitGroup
}

type accepted struct {
	conn net.Conn
	err  error
}

func (l *dualListener) Accept() (net.Conn, error) {
	select {
	case a := <-l.accepted:
		return a.conn, a.err
	case <-l.open.Done():
		return nil, net.ErrClosed
	}
}

func (l *dualListener) Close() error {
	l.stop()
	err := l.Listener.Close()
	l.workers.Wait()
	return err
}

// acceptAll hands errors to Accept, whose caller decides when to try again.
func (l *dualListener) acceptAll() {
	for {
		conn, err := l.Listener.Accept()
		if err == nil {
			l.workers.Go(func() { l.classify(conn) })
		} else if !l.deliver(accepted{err: err}) {
			return
		}
	}
}

func (l *dualListener) deliver(a accepted) bool {
	select {
	case l.accepted <- a:
		return true
	case <-l.open.Done():
		return false
	}
}

func (l *dualListener) classify(conn net.Conn) {
	keep := context.AfterFunc(l.open, func() { _ = conn.Close() })
	_ = conn.SetReadDeadline(time.Now().Add(greetingLimit))
	first, err := peek(conn)
	_ = conn.SetReadDeadline(time.Time{})
	keep()
	served := conn
	if first == tlsHandshake {
		served = tls.Server(conn, l.tls)
	}
	if err != nil || !l.deliver(accepted{conn: served}) {
		_ = conn.Close()
	}
}

// peek waits for the first byte and leaves it in the socket, so that the
// connection needs no wrapper.
func peek(conn net.Conn) (byte, error) {
	socket, ok := conn.(syscall.Conn)
	if !ok {
		return 0, errors.ErrUnsupported
	}
	raw, err := socket.SyscallConn()
	if err != nil {
		return 0, err
	}
	var first [1]byte
	var recvErr error
	err = raw.Read(func(fd uintptr) bool {
		for {
			if _, _, recvErr = unix.Recvfrom(int(fd), first[:], unix.MSG_PEEK); !errors.Is(recvErr, unix.EINTR) {
				return !errors.Is(recvErr, unix.EAGAIN)
			}
		}
	})
	return first[0], errors.Join(err, recvErr)
}
