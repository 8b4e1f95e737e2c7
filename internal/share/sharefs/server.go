// Package sharefs serves volumes and host mounts to a gVisor kernel, over its
// file protocol. It trusts nothing that the kernel says.
//
// The kernel must mount it with cache=remote_revalidating, so that changes by
// others show at once, and with disable_file_handle_sharing, so that a file
// opened for reading can be mapped while writes to a volume come through here
// to be counted.
package sharefs

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/lisafs"
	"gvisor.dev/gvisor/pkg/seccomp"
	"gvisor.dev/gvisor/pkg/unet"

	"github.com/hutchbox/hutch/internal/share"
	"github.com/hutchbox/hutch/internal/share/folder"
)

// Server serves one machine. Its process needs a umask of 0.
type Server struct {
	proc    folder.Proc
	restore restore

	mu     sync.Mutex
	shares map[string]*tree
	serial uint32
}

// tree is one share.
type tree struct {
	*folder.Folder
	entry share.Entry
	// mount keeps the share's mount in being.
	mount int
	// serial tells the kernel that two shares of one directory are different files.
	serial uint32
	// withdrawn is set when the share is no longer the machine's.
	withdrawn atomic.Bool
}

// New returns a server with no shares. procSelfFD is a descriptor of this
// process's /proc/self/fd, which must stay open.
func New(procSelfFD int) *Server { return &Server{proc: folder.Proc(procSelfFD)} }

// SeccompRules are the system calls needed beyond those of gVisor's own file server.
func SeccompRules() seccomp.SyscallRules {
	return seccomp.MakeSyscallRules(map[uintptr]seccomp.SyscallRule{
		unix.SYS_FLOCK: seccomp.MatchAll{},
		unix.SYS_LINKAT: seccomp.PerArg{
			seccomp.NonNegativeFD{}, seccomp.AnyValue{}, seccomp.NonNegativeFD{}, seccomp.AnyValue{},
			seccomp.EqualTo(unix.AT_SYMLINK_FOLLOW),
		},
	})
}

// Set replaces the shares with those of a manifest and the files that
// share.Complete returned for it, which the caller still closes. A share that
// is unchanged stays as it is. Files already open in a withdrawn share stay
// open; nothing else in it can be reached.
func (s *Server) Set(manifest json.RawMessage, files []*os.File) error {
	entries, err := share.Parse(manifest)
	if err != nil {
		return fmt.Errorf("reading the list of shares: %w", err)
	}
	if len(entries) != len(files) {
		return fmt.Errorf("got %d descriptors for %d shares", len(files), len(entries))
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	next := map[string]*tree{}
	for i, e := range entries {
		if old := s.shares[e.Name]; old != nil && reflect.DeepEqual(old.entry, e) {
			next[e.Name] = old
		} else if next[e.Name], err = s.open(e, files[i]); err != nil {
			return fmt.Errorf("opening %s: %w", e.Source, err)
		}
	}
	for name, old := range s.shares {
		// Its few descriptors stay, as requests may still be using them.
		old.withdrawn.Store(next[name] != old)
	}
	s.shares = next
	return nil
}

func (s *Server) open(e share.Entry, file *os.File) (*tree, error) {
	mount, err := unix.Dup(int(file.Fd()))
	if err != nil {
		return nil, err
	}
	s.serial++
	t := &tree{entry: e, mount: mount, serial: s.serial}
	if e.Volume {
		t.Folder, err = folder.OpenVolume(s.proc, mount, folder.Amount{Bytes: e.MaxBytes, Files: e.MaxFiles})
	} else {
		t.Folder, err = folder.OpenHost(s.proc, mount)
	}
	if err != nil {
		unix.Close(mount)
		return nil, err
	}
	return t, nil
}

func (s *Server) find(name string) *tree {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.shares[name]
}

func (s *Server) names() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Sorted(maps.Keys(s.shares))
}

// Serve shows the shares, each as a directory under its name, until the kernel hangs up.
func (s *Server) Serve(sock *unet.Socket) error { return serve(sock, &connection{server: s}) }

// ServeRoot shows dir alone and read-only, with every file owned by root,
// until the kernel hangs up.
func (s *Server) ServeRoot(sock *unet.Socket, dir *os.File) error {
	system, err := folder.OpenSystem(s.proc, int(dir.Fd()))
	if err != nil {
		return fmt.Errorf("opening the root: %w", err)
	}
	defer system.Close()
	return serve(sock, &connection{server: s, root: &tree{Folder: system, entry: share.Entry{ReadOnly: true}}})
}

func serve(sock *unet.Socket, c *connection) error {
	server := lisafs.NewServer()
	server.SetHandlers(c.server.handlerTable())
	conn, err := server.CreateConnection(sock, "/", c.options(), c)
	if err != nil {
		return err
	}
	server.StartConnection(conn)
	server.Wait()
	server.Destroy()
	return nil
}

// connection is one mount in the guest.
type connection struct {
	server *Server
	// root, if set, is served in place of the list of shares.
	root *tree
}

func (c *connection) options() lisafs.ConnectionOpts {
	return lisafs.ConnectionOpts{
		Readonly:          c.root != nil,
		WalkStatSupported: true,
		SetAttrOnDeleted:  true,
		AllocateOnDeleted: true,
		OpenOnDeleted:     true,
	}
}

func (c *connection) Mount(conn *lisafs.Connection, node *lisafs.Node) (*lisafs.ControlFD, lisafs.Statx, int, error) {
	if c.root == nil {
		top := &topDir{server: c.server}
		node.IncRef()
		top.Init(conn, node, unix.S_IFDIR, top)
		return top.FD(), topStat, -1, nil
	}
	handle, err := c.root.Root()
	if err != nil {
		return nil, lisafs.Statx{}, -1, err
	}
	stat, err := c.root.stat(handle)
	if err != nil {
		unix.Close(handle)
		return nil, lisafs.Statx{}, -1, err
	}
	top := &control{server: c.server, tree: c.root, handle: handle}
	node.IncRef()
	top.Init(conn, node, unix.S_IFDIR, top)
	return top.FD(), stat, -1, nil
}

func (*connection) MaxMessageSize() uint32 { return lisafs.MaxMessageSize() }

// errno unwraps err, since the protocol's server does not.
func errno(err error) error {
	if code, ok := errors.AsType[unix.Errno](err); ok {
		return code
	}
	return err
}

// childNode returns a reference to the protocol's node for name in parent.
func childNode(parent *lisafs.ControlFD, name string) (node *lisafs.Node) {
	parent.Node().WithChildrenMu(func() {
		if node = parent.Node().LookupChildLocked(name); node != nil {
			node.IncRef()
			return
		}
		node = &lisafs.Node{}
		node.InitLocked(name, parent.Node())
	})
	return node
}
