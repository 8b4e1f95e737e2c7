package fileserver

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/runtime/fdconn"
	"github.com/hutchbox/hutch/internal/runtime/gvisor/jail"
	"github.com/hutchbox/hutch/internal/runtime/gvisor/kernel"
	"github.com/hutchbox/hutch/internal/runtime/gvisor/protocol"
)

// Client is the keeper's connection to a file server. Make one call at a time.
type Client struct{ protocol.Conn }

// Start has the file server begin, and returns the kernel's sockets to it.
// The caller closes them, even on error. The answer is a jail.Filter.
func (c Client) Start(hostRoot bool, filter jail.Filter) (protocol.Files, error) {
	names := []string{kernel.Shares}
	if hostRoot {
		names = append(names, protocol.RootImage)
	}
	kernels, servers := protocol.Files{}, protocol.Files{}
	defer servers.Close()
	for _, name := range names {
		a, b, err := fdconn.SocketPair(unix.SOCK_STREAM)
		if err != nil {
			return kernels, err
		}
		kernels[name], servers[name] = a, b
	}
	return kernels, c.Send(filter, servers)
}

// Share replaces the shares with those that share.Complete returned.
func (c Client) Share(manifest json.RawMessage, dirs []*os.File) error {
	files := protocol.Files{}
	files.AddShares(dirs)
	var refusal string
	err := c.Send(manifest, files)
	if err == nil {
		var stray protocol.Files
		stray, err = c.Receive(&refusal)
		stray.Close()
	}
	if err != nil {
		return fmt.Errorf("reaching the file server: %w", err)
	}
	if refusal != "" {
		return errors.New(refusal)
	}
	return nil
}
