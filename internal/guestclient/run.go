package guestclient

import (
	"bytes"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"connectrpc.com/connect"

	"github.com/hutchbox/hutch/internal/guestapi/processpb"
)

const (
	// MaxRunOutput is how much of each stream a Result holds: the last part.
	MaxRunOutput = 1 << 20
	// maxFrame is the largest message that a process stream may carry.
	maxFrame = 1 << 20
	// killTimeout bounds the kill that follows a Run that was given up.
	killTimeout = 2 * time.Second
	daemonURL   = "http://guest"
)

// Command is a program for Run. Its standard input is the null device.
type Command struct {
	// Args is the program, found on the guest's PATH, and its arguments.
	Args []string
	// User and Dir default to the template's, and Env lies over the sandbox's.
	User, Dir string
	Env       map[string]string
	// Output, if set, also gets both streams as they arrive, without bound.
	Output io.Writer
	// EndWithLeader does not wait for children that keep the output open.
	EndWithLeader bool
}

// Shell returns a Command that runs script in a login shell: bash, or sh in an
// image that has no bash.
func Shell(script string) Command {
	return Command{Args: []string{"/bin/bash", "-l", "-c", script}}
}

// Result is how a command ended.
type Result struct {
	Stdout, Stderr []byte
	// Truncated says that a stream lost its beginning to MaxRunOutput.
	Truncated bool
	// ExitCode is -1 if a signal ended the command.
	ExitCode int
	// Status is printable text such as "exit status 3".
	Status string
}

// Run executes a command and waits for it. A non-zero exit is not an error.
// Only ctx bounds the time; when it ends, the command's group is killed.
func (c *Client) Run(ctx context.Context, command Command) (Result, error) {
	if len(command.Args) == 0 {
		return Result{}, errors.New("the command has no program")
	}
	// The guest must not see ctx's deadline, at which it would kill the leader alone.
	streamCtx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, cancel)()

	processes := processpb.NewProcessClient(runClient{c, command.User}, daemonURL,
		connect.WithReadMaxBytes(maxFrame), connect.WithAcceptCompression("gzip", nil, nil))
	stream, err := processes.Start(streamCtx, &processpb.StartRequest{
		Process: &processpb.ProcessConfig{Cmd: command.Args[0], Args: command.Args[1:], Envs: command.Env, Cwd: &command.Dir},
		Stdin:   new(false), EndWithLeader: command.EndWithLeader,
	})
	var pid uint32
	var result Result
	if err == nil {
		pid, result, err = collect(stream, command.Output)
		if err != nil {
			cancel()
		}
		// Closing reads the stream's last bytes, so that its connection is used again.
		defer time.AfterFunc(killTimeout, cancel).Stop()
		_ = stream.Close()
	}
	if err == nil {
		return result, nil
	}
	if pid != 0 {
		killCtx, cancel := context.WithTimeout(context.WithoutCancel(ctx), killTimeout)
		defer cancel()
		_, _ = processes.SendSignal(killCtx, &processpb.SendSignalRequest{
			Process: &processpb.ProcessSelector{Selector: &processpb.ProcessSelector_Pid{Pid: pid}},
			Signal:  processpb.Signal_SIGNAL_SIGKILL,
		})
	}
	if ctx.Err() != nil {
		return result, fmt.Errorf("run %s: %w", command.Args[0], ctx.Err())
	}
	return result, fmt.Errorf("run %s: %s", command.Args[0], printable(err.Error()))
}

// collect reads a stream up to its end event.
func collect(stream *connect.ServerStreamForClient[processpb.StartResponse], output io.Writer) (pid uint32, result Result, err error) {
	var stdout, stderr tail
	defer func() {
		result.Stdout, result.Stderr = stdout.bytes(), stderr.bytes()
		result.Truncated = max(stdout.total, stderr.total) > MaxRunOutput
	}()
	for stream.Receive() {
		switch event := stream.Msg().GetEvent().GetEvent().(type) {
		case *processpb.ProcessEvent_Start:
			pid = event.Start.GetPid()
		case *processpb.ProcessEvent_Data:
			data, kept := event.Data.GetStdout(), &stdout
			if data == nil {
				data, kept = event.Data.GetStderr(), &stderr
			}
			kept.add(data)
			if output != nil {
				if _, err := output.Write(data); err != nil {
					return pid, result, err
				}
			}
		case *processpb.ProcessEvent_End:
			result.ExitCode, result.Status = int(event.End.GetExitCode()), printable(event.End.GetStatus())
			return pid, result, nil
		}
	}
	if err = stream.Err(); err == nil {
		err = errors.New("the stream ended without an exit status")
	}
	return pid, result, err
}

// tail keeps the last MaxRunOutput bytes of a stream.
type tail struct {
	buffer bytes.Buffer
	total  int64
}

func (t *tail) add(data []byte) {
	t.total += int64(len(data))
	t.buffer.Write(data)
	t.buffer.Next(max(0, t.buffer.Len()-MaxRunOutput))
}

func (t *tail) bytes() []byte { return t.buffer.Bytes() }

// runClient sends Run's requests as its user. Unlike http.Client it follows no redirect.
type runClient struct {
	client *Client
	user   string
}

func (r runClient) Do(request *http.Request) (*http.Response, error) {
	if r.user != "" {
		request.Header.Set("Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(r.user+":")))
	}
	return r.client.daemon.RoundTrip(request)
}
