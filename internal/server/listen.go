package server

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"syscall"
)

// inheritedListener holds "FD ADDRESS" across a restart in place.
const inheritedListener = "_HUTCH_LISTENER"

// listen binds address, or takes over the socket that this process had bound to
// it before it restarted.
func listen(ctx context.Context, address string) (*net.TCPListener, error) {
	if ln := inherit(address); ln != nil {
		return ln, nil
	}
	ln, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	switch {
	case err == nil:
		return ln.(*net.TCPListener), nil
	case errors.Is(err, syscall.EADDRINUSE):
		return nil, fmt.Errorf("%s is already in use; stop what listens there, or choose another port with --listen", address)
	case errors.Is(err, syscall.EACCES):
		return nil, fmt.Errorf("only root may listen on %s; choose a port above 1023 with --listen", address)
	default:
		return nil, fmt.Errorf("cannot listen on %q; --listen takes one of this machine's addresses and a port, such as 127.0.0.1:7070: %w", address, err)
	}
}

func inherit(address string) *net.TCPListener {
	number, was, _ := strings.Cut(os.Getenv(inheritedListener), " ")
	_ = os.Unsetenv(inheritedListener)
	fd, err := strconv.Atoi(number)
	if err != nil {
		return nil
	}
	f := os.NewFile(uintptr(fd), "listener")
	defer f.Close()
	if was != address {
		return nil
	}
	ln, _ := net.FileListener(f)
	tcp, _ := ln.(*net.TCPListener)
	return tcp
}

// bound returns address with the port that ln really got.
func bound(address string, ln net.Listener) string {
	host, _, _ := net.SplitHostPort(address)
	return net.JoinHostPort(host, strconv.Itoa(ln.Addr().(*net.TCPAddr).Port))
}

// localURL is how this machine's own programs reach ln.
func localURL(ln net.Listener) string {
	addr := *ln.Addr().(*net.TCPAddr)
	if addr.IP.IsUnspecified() {
		addr.IP = net.IPv4(127, 0, 0, 1)
	}
	return "http://" + addr.String()
}
