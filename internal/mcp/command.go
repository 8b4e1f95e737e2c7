package mcp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/ids"
)

const (
	// defaultTimeout is within the minute after which MCP's own clients give up.
	defaultTimeout = 50
	maxTimeout     = 3600
	// maxCommand leaves room in the 128 KiB that Linux allows one argument.
	maxCommand = 120 << 10
	sigkill    = 9
)

type commandInput struct {
	Command    string `json:"command" jsonschema:"The command line, for bash."`
	Cwd        string `json:"cwd,omitempty" jsonschema:"The directory to run it in. The default is the working directory, usually /home/user."`
	Timeout    int    `json:"timeout_seconds,omitempty" jsonschema:"When to kill it: 50 by default, 3600 at most."`
	Background bool   `json:"background,omitempty" jsonschema:"Return at once and leave it running with no timeout. Its output goes to a file that the result names."`
}

func timeoutOf(seconds int) (time.Duration, error) {
	if seconds < 0 || seconds > maxTimeout {
		return 0, fmt.Errorf("timeout_seconds must be from 1 to %d; run a longer job with run_command in the background", maxTimeout)
	}
	return time.Duration(cmp.Or(seconds, defaultTimeout)) * time.Second, nil
}

func shell(script string) client.Command {
	return client.Command{Args: []string{"/bin/bash", "-l", "-c", script}, EndWithLeader: true}
}

func (s *session) runCommand(ctx context.Context, in commandInput) (*reply, error) {
	timeout, err := timeoutOf(in.Timeout)
	switch {
	case err != nil:
		return nil, err
	case strings.TrimSpace(in.Command) == "":
		return nil, errors.New("command is empty")
	case len(in.Command) > maxCommand:
		return nil, fmt.Errorf("command is over %d KiB; save it with write_file and run the file", maxCommand>>10)
	}
	box, err := s.sandbox(ctx, timeout)
	if err != nil {
		return nil, err
	}
	if in.Background {
		return box.startInBackground(ctx, in)
	}
	// One pipe keeps the two streams in order.
	command := shell("exec 2>&1; " + in.Command)
	command.Dir = in.Cwd
	answer, err := box.run(ctx, command, timeout)
	if err == nil && answer.failed {
		s.noteDenials(ctx, box, answer)
	}
	return answer, err
}

func (m *machine) startInBackground(ctx context.Context, in commandInput) (*reply, error) {
	log := "/tmp/background-" + ids.Token(4) + ".log"
	command := shell("exec >" + log + " 2>&1\n" + in.Command)
	command.Dir = in.Cwd
	// It has no deadline, which would become the command's.
	starting, cancel := lingering(ctx, grace)
	defer cancel()
	process, err := m.Start(starting, command)
	if err != nil {
		return nil, err
	}
	defer process.Detach()
	if ctx.Err() != nil {
		return nil, errors.Join(ctx.Err(), process.Signal(starting, sigkill))
	}
	return says("Started in the background. Its output goes to %s, and `kill -- -%d` stops it.", log, process.PID), nil
}

// run kills the command's process group at the timeout, or if ctx ends first.
func (m *machine) run(ctx context.Context, command client.Command, timeout time.Duration) (*reply, error) {
	wanted, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	// The stream outlasts the wish, to carry the kill and the last output. Its
	// deadline has the sandbox end the command even if hutch has died.
	stream, cancel := lingering(wanted, grace)
	defer cancel()
	stream, cancel = context.WithTimeout(stream, timeout+grace)
	defer cancel()
	process, err := m.Start(stream, command)
	if err != nil {
		return nil, err
	}
	killed := make(chan error, 1)
	spare := context.AfterFunc(wanted, func() { killed <- process.Signal(stream, sigkill) })
	var output clipped
	exit, err := process.Wait(stream, client.Output{Stdout: &output, Stderr: &output, Waiting: func(string) {}, Attached: func() {}})
	answer := &reply{text: output.String(), failed: true}
	switch {
	case !spare():
		if <-killed != nil {
			answer.note("it ran out of time and could not be killed, because the sandbox is not answering")
		} else {
			answer.note("killed after %v; give it a longer timeout_seconds, or use run_command in the background", timeout)
		}
	case err != nil:
		answer.note("%s", plain([]byte(reason(err))))
	case exit.Signal != 0:
		answer.note("killed by signal %d", exit.Signal)
	case exit.Code != 0:
		answer.note("exit status %d", exit.Code)
	default:
		answer.failed = false
	}
	return answer, ctx.Err()
}

// reason leaves out advice that is for the command line.
func reason(err error) string {
	if ended, ok := errors.AsType[*client.EndedError](err); ok {
		return fmt.Sprintf("the sandbox has ended (%s)", ended.Reason)
	}
	if errors.Is(err, io.ErrUnexpectedEOF) {
		return "the sandbox stopped answering"
	}
	return err.Error()
}

// noteDenials explains a failure that programs report as a bad certificate or a reset.
func (s *session) noteDenials(ctx context.Context, box *machine, answer *reply) {
	seen, _ := client.Decode[apiv1.LearnedPolicy](s.API.GetLearnedPolicy(ctx, box.ID)) // the failure stands without it
	var fresh []string
	for _, denial := range seen.Denied {
		if told, _ := box.denials.Swap(denial.Entry, denial.Count); told != denial.Count {
			fresh = append(fresh, fmt.Sprintf("%s (%s)", denial.Entry, denial.Reason))
		}
	}
	if len(fresh) > 0 {
		answer.note("the network policy, which only the user can change, has denied %s", plain([]byte(strings.Join(fresh, ", "))))
	}
}
