// Package sftp serves the SSH file transfer protocol. It runs as a process of
// its own, with the rights of the user who asked and none of the daemon's.
package sftp

import (
	"bufio"
	"io"
	"os"
	"runtime"

	"github.com/pkg/sftp"
)

// maxRead is the most that one reply carries. sshfs asks for more than the
// library's default, and takes a shorter reply for the end of the file.
const maxRead = 255 << 10

// Main serves standard input and output until the input ends.
func Main() error {
	// Threads count against the sandbox's process limit.
	runtime.GOMAXPROCS(1)
	server, err := sftp.NewServer(struct {
		io.Reader
		io.WriteCloser
	}{bufio.NewReaderSize(os.Stdin, 256<<10), os.Stdout}, sftp.WithMaxTxPacket(maxRead))
	if err != nil {
		return err
	}
	return server.Serve()
}
