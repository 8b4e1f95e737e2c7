package cli

import (
	"context"
	"fmt"
	"log/slog"
	"math/bits"
	"net/http"
	"runtime"
	"strings"
	"sync/atomic"
	"time"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/cgroup"
	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/server"
	"github.com/hutchbox/hutch/internal/size"
)

// privateSandbox is one sandbox on a server inside this process.
type privateSandbox struct {
	*client.Sandbox
	api    *client.Client
	server *server.Embedded
}

// startPrivate starts a private server and creates its sandbox. On error nothing
// is left. With no options.Log, it logs nothing.
func startPrivate(ctx context.Context, options server.EmbedOptions, request apiv1.NewSandbox) (*privateSandbox, error) {
	var logged lastError
	if options.Log == nil {
		options.Log = slog.New(slog.NewTextHandler(&logged, &slog.HandlerOptions{Level: slog.LevelError}))
	}
	// Only Close ends the server, so that it always tidies up.
	embedded, err := server.Embed(context.WithoutCancel(ctx), options)
	if err != nil {
		return nil, err
	}
	p := &privateSandbox{server: embedded}
	var made apiv1.Sandbox
	if p.api, err = runClient(embedded.Socket, embedded.Key); err == nil {
		made, err = client.Decode[apiv1.Sandbox](p.api.CreateSandbox(ctx, nil, request))
	}
	if err == nil {
		err = embedded.ForwardLoopback(ctx, made.SandboxID)
	}
	if err != nil {
		_ = embedded.Close() // the first error says more
		// The API keeps an internal error's cause for the log, which nobody else reads here.
		if cause := logged.line.Load(); cause != nil && client.Status(err) == http.StatusInternalServerError {
			return nil, fmt.Errorf("the sandbox did not start (%s); `hutch doctor --isolation %s` names the fix", *cause, options.Settings.Isolation[0])
		}
		return nil, err
	}
	p.Sandbox = p.api.Sandbox(made.SandboxID, made.EnvdAccessToken)
	return p, nil
}

func (p *privateSandbox) close() error { return p.server.Close() }

// lastError keeps the error of the last log line written to it.
type lastError struct{ line atomic.Pointer[string] }

func (l *lastError) Write(p []byte) (int, error) {
	line := strings.TrimSpace(string(p))
	if _, cause, ok := strings.Cut(line, " error="); ok {
		line = cause
	}
	l.line.Store(&line)
	return len(p), nil
}

// forever is the timeout of a sandbox that ends with its command.
const forever = duration(10 * 365 * 24 * time.Hour)

// runProcesses suits a parallel build, unless the settings say otherwise.
const runProcesses = 8192

// sizeFromHost makes the defaults suit one sandbox that has this machine to
// itself, and lifts the bounds that an operator sets on other people.
func (s *serverSettings) sizeFromHost() error {
	data, err := s.OpenData()
	if err != nil {
		return err
	}
	memory, err := cgroup.HostMemory()
	if err != nil {
		return err
	}
	limits := &s.Sandbox
	limits.CPUs = min(runtime.NumCPU(), runtime.GOMAXPROCS(0))
	limits.Memory = size.Bytes(max(memory.Total/4*3/(256*size.MiB), 1) * 256 * size.MiB)
	// A power of two, so that the size seldom differs from one run to the next.
	limits.Disk = 1 << (bits.Len64(uint64(max(roomAt(string(data)), 256*size.MiB))) - 1)
	limits.MaxCPUs, limits.MaxMemory, limits.MaxDisk = max(limits.CPUs, 256), size.PiB, size.PiB
	limits.MaxTimeout, limits.PauseWhenIdle = time.Duration(forever), 0
	if !s.flags.Changed("max-processes") {
		limits.Processes = runProcesses
	}
	return nil
}
