package kernel

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"

	"gvisor.dev/gvisor/pkg/control/client"
	"gvisor.dev/gvisor/pkg/control/server"
	"gvisor.dev/gvisor/pkg/sentry/checkpoint"
	"gvisor.dev/gvisor/pkg/sentry/control/controlapi"
	"gvisor.dev/gvisor/pkg/sentry/fscheckpoint"
	"gvisor.dev/gvisor/pkg/state/statefile"
	"gvisor.dev/gvisor/pkg/urpc"
	"gvisor.dev/gvisor/runsc/boot/sentryapi"

	"github.com/hutchbox/hutch/internal/share/sharesave"
)

// ErrMemoryRefused is wrapped when a kernel will not take saved memory.
var ErrMemoryRefused = errors.New("the kernel refused it")

// ErrUnsavable is wrapped, with a reason meant for the caller, when the guest's
// own doing keeps its memory from being saved.
var ErrUnsavable = errors.New("its memory cannot be saved now")

// Client drives one kernel through the control socket at this path.
// A call returns when the kernel answers or dies.
type Client string

// Listen makes the socket, to be given to the kernel as Control.
func (c Client) Listen() (*os.File, error) {
	_ = os.Remove(string(c))
	fd, err := server.CreateSocket(string(c))
	if err != nil {
		return nil, fmt.Errorf("making the kernel's control socket: %w", err)
	}
	return os.NewFile(uintptr(fd), string(c)), nil
}

// Call makes one of gVisor's control calls.
func (c Client) Call(method string, arg, result any) error {
	conn, err := client.ConnectTo(string(c))
	if err != nil {
		return fmt.Errorf("reaching the kernel: %w", err)
	}
	defer conn.Close()
	return conn.Call(method, arg, result)
}

// Start runs the guest on wire: afresh, or from memory if that is given.
// withLayer says whether the kernel was given a saved layer.
func (c Client) Start(wire *os.File, memory []*os.File, withLayer bool) error {
	links := network()
	links.Files = []*os.File{wire}
	if err := c.Call(sentryapi.ContMgrSetNetworkArgs, links, nil); err != nil {
		return err
	}
	if memory == nil {
		if err := c.Call(sentryapi.ContMgrRootContainerStart, new(Container), nil); err != nil {
			return err
		}
	} else if err := c.restore(memory); err != nil {
		return err
	}
	if withLayer {
		return c.Call(sentryapi.ContMgrWaitFSRestore, &sentryapi.WaitFSRestoreArgs{CID: Container}, nil)
	}
	return nil
}

func (c Client) restore(memory []*os.File) error {
	opts := sentryapi.RestoreOpts{HavePagesFile: true, SplitFSRestore: true}
	opts.Files = memory
	// gVisor refuses some memory with an error, and some with a panic.
	if err := c.Call(sentryapi.ContMgrRestore, &opts, &sentryapi.RestoreReply{}); err != nil {
		return fmt.Errorf("%w: %.500s", ErrMemoryRefused, err.Error())
	}
	return nil
}

// Pause stops every task. Pauses nest, and a Resume without one crashes the kernel.
func (c Client) Pause() error { return c.Call(sentryapi.ContMgrPause, nil, nil) }

// Resume undoes one Pause.
func (c Client) Resume() error { return c.Call(sentryapi.ContMgrResume, nil, nil) }

// Signal sends a signal to the guest's first process.
func (c Client) Signal(signal syscall.Signal) error {
	return c.Call(sentryapi.ContMgrSignal, &sentryapi.SignalArgs{CID: Container, Signo: int32(signal), Mode: sentryapi.DeliverToProcess}, nil)
}

// save has the kernel write the layer apart from its memory. The layer's pages
// are written once: they restore alone, and the memory needs them.
func (c Client) save(memory, layer []*os.File) error {
	bundles := []fscheckpoint.Bundle{{Paths: []checkpoint.ResourceID{{ContainerName: Container, Path: "/"}}}}
	payload := urpc.FilePayload{Files: slices.Concat(memory, layer)}
	if memory == nil {
		return c.Call(sentryapi.ContMgrFSSave, &sentryapi.FSSaveArgs{FilePayload: payload, Paths: bundles}, nil)
	}
	// This fails only on a kernel too young to know it, which holds no file yet.
	var refusal string
	if _ = c.Call(sharesave.Method, nil, &refusal); refusal != "" {
		return fmt.Errorf("%w: %s", ErrUnsavable, refusal)
	}
	return c.Call(sentryapi.ContMgrCheckpoint, &controlapi.SaveOpts{
		FilePayload:                    payload,
		Metadata:                       statefile.CompressionLevelNone.ToMetadata(),
		HavePagesFile:                  true,
		AppMFExcludeCommittedZeroPages: true,
		Resume:                         true,
		SplitFSCheckpointPaths:         bundles,
	}, nil)
}
