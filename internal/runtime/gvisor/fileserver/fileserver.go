// Package fileserver is the process that serves host files to one machine's
// kernel: its shares and, for the host template, its root.
package fileserver

import (
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/lisafs"
	"gvisor.dev/gvisor/pkg/unet"
	fsgofer "gvisor.dev/gvisor/runsc/gofer/fs"
	"gvisor.dev/gvisor/runsc/gofer/fs/filter"

	"github.com/hutchbox/hutch/internal/hostroot"
	"github.com/hutchbox/hutch/internal/runtime/gvisor/jail"
	"github.com/hutchbox/hutch/internal/runtime/gvisor/kernel"
	"github.com/hutchbox/hutch/internal/runtime/gvisor/protocol"
)

// Client is the keeper's connection to a file server.
type Client struct{ protocol.Conn }

// Start has the file server begin, and returns the kernel's sockets to it.
func (c Client) Start(hostRoot bool) (protocol.Files, error) {
	names := []string{kernel.Shares}
	if hostRoot {
		names = append(names, protocol.RootImage)
	}
	kernels, servers := protocol.Files{}, protocol.Files{}
	defer servers.Close()
	for _, name := range names {
		a, b, err := protocol.SocketPair(unix.SOCK_STREAM)
		if err != nil {
			return kernels, err
		}
		kernels[name], servers[name] = a, b
	}
	return kernels, c.Send(struct{}{}, servers)
}

// Main serves until the kernel has gone.
func Main() error {
	kernel.SilenceLog()
	keeper, err := jail.Keeper()
	if err != nil {
		return err
	}
	if err := jail.Begin(); err != nil {
		return err
	}
	sockets, err := keeper.Receive(&struct{}{})
	if err != nil {
		return fmt.Errorf("waiting for the keeper: %w", err)
	}
	paths := map[string]string{kernel.Shares: "/shares", protocol.RootImage: "/root"}
	for name := range sockets {
		if err := os.Mkdir(jail.Root+paths[name], 0o755); err != nil {
			return err
		}
	}
	if sockets[protocol.RootImage] != nil {
		if err := assembleHostRoot(jail.Root + "/root"); err != nil {
			return fmt.Errorf("assembling the host template: %w", err)
		}
	}
	if err := fsgofer.OpenProcSelfFD("/proc/self/fd"); err != nil {
		return err
	}
	if err := jail.Enter(); err != nil {
		return err
	}
	if err := filter.Install(filter.Options{VendorSyscalls: filter.HostVendorSyscalls()}); err != nil {
		return err
	}
	server := lisafs.NewServer()
	for name, file := range sockets {
		socket, err := unet.NewSocket(int(file.Fd()))
		if err != nil {
			return err
		}
		conn, err := server.CreateConnection(socket, paths[name], fsgofer.ConnectionOpts(true), fsgofer.NewConnectionImpl(&fsgofer.Config{}))
		if err != nil {
			return err
		}
		server.StartConnection(conn)
	}
	server.Wait()
	sockets.Close()
	return nil
}

// assembleHostRoot fills dir with the host template's root.
func assembleHostRoot(dir string) error {
	shown, err := hostroot.Skeleton(dir)
	if err != nil {
		return err
	}
	for _, path := range shown {
		target := filepath.Join(dir, path)
		if err := unix.Mount(path, target, "", unix.MS_BIND|unix.MS_REC, ""); err != nil {
			return fmt.Errorf("showing %s: %w", path, err)
		}
		attr := unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY | unix.MOUNT_ATTR_NODEV | unix.MOUNT_ATTR_NOSUID}
		if err := unix.MountSetattr(unix.AT_FDCWD, target, unix.AT_RECURSIVE, &attr); err != nil {
			return fmt.Errorf("making %s read-only: %w", path, err)
		}
	}
	return nil
}
