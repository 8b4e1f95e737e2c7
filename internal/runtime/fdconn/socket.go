package fdconn

import (
	"fmt"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// address names a socket through a descriptor of its folder, since an address
// is limited to about 100 bytes and a path is not.
func address(dir *os.File, name string) *net.UnixAddr {
	return &net.UnixAddr{Net: "unixpacket", Name: fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), name)}
}

// Listen makes the socket name in dir, in place of any other, for a child process to serve.
func Listen(dir *os.File, name string) (*os.File, error) {
	_ = unix.Unlinkat(int(dir.Fd()), name, 0)
	listener, err := net.ListenUnix("unixpacket", address(dir, name))
	if err != nil {
		return nil, fmt.Errorf("making a socket in %s: %w", dir.Name(), err)
	}
	listener.SetUnlinkOnClose(false)
	defer listener.Close()
	return listener.File()
}

// Dial connects to the socket name in the folder at path.
func Dial(path, name string) (Conn, error) {
	dir, err := os.Open(path)
	if err != nil {
		return Conn{}, err
	}
	defer dir.Close()
	conn, err := net.DialUnix("unixpacket", nil, address(dir, name))
	return Conn{conn}, err
}
