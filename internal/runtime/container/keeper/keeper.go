// Package keeper is the process that holds a build's containers: it has an OCI
// runtime start them, and keeps their wires, files and memory guards while
// servers come and go.
//
// It is root of a user namespace and nothing more on the host. It is also the
// first process of a PID namespace, so no container outlives it.
package keeper

import (
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/runtime/container/protocol"
	"github.com/hutchbox/hutch/internal/runtime/fdconn"
	"github.com/hutchbox/hutch/internal/share/folder"
)

// stage is where the keeper mounts what it needs, in its own mount namespace.
// Every host has the directory, and nothing that a guest sees lies beneath it.
const (
	stage      = "/sys/kernel"
	storeDir   = stage + "/store"
	devicesDir = stage + "/dev"
	// bundleDir is one machine's own, in a mount namespace that lasts while it starts.
	bundleDir = stage + "/bundle"
)

type keeper struct {
	config protocol.Config
	// devices holds "net/tun" and "fuse".
	devices string
	// guest is the store's copy of hutch-guest.
	guest    *item
	proc     folder.Proc
	children *reaper
	// keyring names a session keyring that is not the user's.
	keyring string

	mu       sync.Mutex
	machines map[string]*machine
	watches  map[fdconn.Conn]bool
}

// Main serves until there is no machine and no server. It returns only on failure.
func Main() error {
	if os.Getpid() != 1 {
		return errors.New("only hutch starts a keeper")
	}
	for fd := protocol.FirstFD; fd <= protocol.ProgramFD; fd++ {
		unix.CloseOnExec(fd)
	}
	first, err := fdconn.FileConn(os.NewFile(protocol.FirstFD, "server"))
	if err != nil {
		return err
	}
	listener, err := net.FileListener(os.NewFile(protocol.ListenerFD, "listener"))
	if err != nil {
		return err
	}
	k := &keeper{machines: map[string]*machine{}, watches: map[fdconn.Conn]bool{}, devices: "/dev", keyring: "hutch-" + rand.Text()}
	k.children = newReaper()
	files, err := first.Receive(&k.config)
	if err == nil {
		err = k.setUp(files)
	}
	if files.Close(); err != nil {
		return err
	}
	go func() { _ = k.collect(k.config.Images) }() // the server's next collection reports a failure
	go k.watch(first)
	for {
		conn, err := listener.(*net.UnixListener).AcceptUnix()
		if err != nil {
			time.Sleep(10 * time.Millisecond) // out of descriptors
			continue
		}
		go k.answer(fdconn.Conn{UnixConn: conn})
	}
}

func (k *keeper) setUp(files fdconn.Files) (err error) {
	unix.Umask(0o022)
	// Mounts that the host makes later still arrive, as shares may need them.
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return fmt.Errorf("cannot mount in a user namespace: %w", err)
	}
	if err := unix.Mount("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""); err != nil {
		return fmt.Errorf("cannot mount /proc, as in a container that masks parts of its own: %w", err)
	}
	if k.proc, err = folder.OpenProc(); err != nil {
		return err
	}
	if err := errors.Join(unix.Mount("stage", stage, "tmpfs", 0, "mode=0755"), os.Mkdir(bundleDir, 0o755)); err != nil {
		return fmt.Errorf("mounting at %s: %w", stage, err)
	}
	if store := files[protocol.StoreMount]; store != nil {
		k.devices = devicesDir
		err = errors.Join(attach(store, storeDir), attach(files[protocol.DevicesMount], devicesDir))
	} else {
		err = bind(k.config.Store, storeDir, 0)
	}
	if err != nil {
		return fmt.Errorf("reaching %s: %w", k.config.Store, err)
	}
	k.guest, err = k.useGuest(files[protocol.GuestProgram])
	return err
}

// watch reports to a server until it hangs up.
func (k *keeper) watch(conn fdconn.Conn) {
	defer conn.Close()
	k.mu.Lock()
	k.watches[conn] = true
	for _, m := range k.machines {
		tell(conn, protocol.Reply{Machine: m.status()})
	}
	tell(conn, protocol.Reply{Listed: true})
	k.mu.Unlock()

	_, _ = conn.Read(make([]byte, 1))

	k.mu.Lock()
	delete(k.watches, conn)
	machines := slices.Collect(maps.Values(k.machines))
	k.mu.Unlock()
	if k.config.Attached {
		var ending sync.WaitGroup
		for _, m := range machines {
			ending.Go(func() { _ = k.destroy(m) }) // the next keeper sweeps what is left
		}
		ending.Wait()
		os.Exit(0)
	}
	k.exitIfUnused()
}

// tell gives up on a server that has stopped reading, which then watches afresh.
func tell(conn fdconn.Conn, reply protocol.Reply) {
	_ = conn.SetWriteDeadline(time.Now().Add(10 * time.Second))
	if conn.Send(reply, nil) != nil {
		_ = conn.Close()
	}
}

func (k *keeper) report(status protocol.Status) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for conn := range k.watches {
		tell(conn, protocol.Reply{Machine: status})
	}
}

func (k *keeper) exitIfUnused() {
	k.mu.Lock()
	defer k.mu.Unlock()
	if len(k.machines) == 0 && len(k.watches) == 0 {
		os.Exit(0)
	}
}
