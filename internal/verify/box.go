package verify

import (
	"context"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/guestapi"
)

const (
	// life is each sandbox's timeout. The server ends it sooner.
	life = time.Hour
	// note is where a check keeps a canary of its own in a sandbox.
	note = "/tmp/" + canaryFile
	// everywhere, denied, closes a policy.
	everywhere = "0.0.0.0/0"
)

var lifeSeconds = new(int64(life / time.Second))

// box is a sandbox of one trial's.
type box struct {
	*client.Sandbox
	t     *trial
	token string
}

// option changes the request for a sandbox, which otherwise has the card's
// template and a closed network.
type option func(*apiv1.NewSandbox)

func metadata(key string, value any) option {
	return func(request *apiv1.NewSandbox) { request.Metadata[key] = fmt.Sprint(value) }
}

func allowing(entries ...string) option {
	return func(request *apiv1.NewSandbox) { request.Network.AllowOut = entries }
}

func variable(name, value string) option {
	return func(request *apiv1.NewSandbox) { request.EnvVars[name] = value }
}

func openPolicy(request *apiv1.NewSandbox) { request.Network = nil }

func (t *trial) create(options ...option) *box {
	request := apiv1.NewSandbox{
		TemplateID: t.template, Timeout: lifeSeconds, Metadata: map[string]string{"verify": t.check.name},
		EnvVars: map[string]string{}, Network: &apiv1.Network{DenyOut: []string{everywhere}},
	}
	for _, change := range options {
		change(&request)
	}
	made, err := client.Decode[apiv1.Sandbox](t.api.CreateSandbox(t.ctx, nil, request))
	t.must("create a sandbox", err)
	return t.adopt(made)
}

func (t *trial) adopt(made apiv1.Sandbox) *box {
	t.made = append(t.made, made.SandboxID)
	return &box{Sandbox: t.api.Sandbox(made.SandboxID, made.EnvdAccessToken), t: t, token: made.EnvdAccessToken}
}

func (t *trial) kill(id string) error { return client.Done(t.api.KillSandbox(t.ctx, id)) }

func (b *box) inspect() apiv1.Inspection {
	inspection, err := client.Decode[apiv1.Inspection](b.t.api.InspectSandbox(b.t.ctx, b.ID))
	b.t.must("inspect the sandbox", err)
	return inspection
}

func (b *box) pause(options apiv1.PauseOptions) {
	b.t.must("pause", client.Done(b.t.api.PauseSandbox(b.t.ctx, b.ID, options)))
	if state := b.inspect().Sandbox.State; state != "paused" {
		b.t.failf("after a pause the sandbox is %s", state)
	}
}

func (b *box) resume() {
	b.t.must("resume", client.Done(b.t.api.ConnectSandbox(b.t.ctx, b.ID, apiv1.ConnectOptions{Timeout: lifeSeconds})))
}

// allowOnly replaces the network policy.
func (b *box) allowOnly(entries ...string) {
	update := apiv1.NetworkUpdate{AllowOut: entries, DenyOut: []string{everywhere}}
	b.t.must("change the network policy", client.Done(b.t.api.UpdateSandboxNetwork(b.t.ctx, b.ID, update)))
}

// keep uploads a new canary to note, and returns it.
func (b *box) keep() string {
	canary := newCanary()
	b.t.must("upload a file", b.WriteFile(b.t.ctx, client.Path{Name: note}, strings.NewReader(canary)))
	return canary
}

// outcome is how a probe ended.
type outcome struct {
	client.Exit
	stdout, stderr string
}

func (o outcome) succeeded() bool { return o.Exit == client.Exit{} }

func (o outcome) String() string {
	if o.Signal != 0 {
		return fmt.Sprintf("signal %d: %s", o.Signal, o.stderr)
	}
	return fmt.Sprintf("status %d: %s", o.Code, o.stderr)
}

// probe runs as root, as a hostile guest would.
func probe(args ...any) client.Command {
	command := client.Command{Args: []string{guestapi.Program, guestapi.ProbeCommand}, User: "root", Dir: "/"}
	for _, arg := range args {
		command.Args = append(command.Args, fmt.Sprint(arg))
	}
	return command
}

func (b *box) run(args ...any) outcome {
	process, err := b.Start(b.t.ctx, probe(args...))
	b.t.must("start a command", err)
	return b.wait(process)
}

func (b *box) wait(process *client.Process) outcome {
	var stdout, stderr capture
	exit, err := process.Wait(b.t.ctx, output(&stdout, &stderr))
	b.t.must("wait for a command", err)
	return outcome{exit, stdout.String(), stderr.String()}
}

// get returns the output of a probe that must succeed.
func (b *box) get(args ...any) string {
	o := b.run(args...)
	if !o.succeeded() {
		b.t.failf("the probe %q ended with %v", args[0], o)
	}
	return o.stdout
}

// attempt is for a probe that may be refused. One that did not even try fails
// the check.
func (b *box) attempt(args ...any) outcome {
	o := b.run(args...)
	if !o.succeeded() && o.Code != guestapi.ProbeRefused {
		b.t.failf("the probe %q broke, with %v", args[0], o)
	}
	return o
}

func (b *box) request(method, url string) outcome { return b.attempt("request", method, url, "") }

// launch leaves a probe running, and returns it with the first line that it printed.
func (b *box) launch(args ...any) (*client.Process, string) {
	process, line, err := b.launchWithin(b.t.ctx, args...)
	b.t.must(fmt.Sprintf("start the probe %q", args[0]), err)
	return process, line
}

// launchWithin is launch for a probe whose timeout is ctx's deadline.
func (b *box) launchWithin(ctx context.Context, args ...any) (*client.Process, string, error) {
	ctx, detach := context.WithCancel(ctx)
	defer detach()
	process, err := b.Start(ctx, probe(args...))
	if err != nil {
		return nil, "", err
	}
	stdout, stderr := &capture{onLine: detach}, &capture{}
	exit, err := process.Wait(ctx, output(stdout, stderr))
	if line := stdout.String(); line != "" {
		return process, line, nil
	}
	if err == nil {
		err = fmt.Errorf("it ended with %v", outcome{Exit: exit, stderr: stderr.String()})
	}
	return nil, "", err
}

func output(stdout, stderr io.Writer) client.Output {
	return client.Output{Stdout: stdout, Stderr: stderr, Waiting: func(string) {}, Attached: func() {}}
}

// maxOutput is the most that is kept of what a probe prints.
const maxOutput = 1 << 20

// capture keeps the beginning of a stream.
type capture struct {
	text   []byte
	onLine func()
}

func (c *capture) Write(p []byte) (int, error) {
	c.text = append(c.text, p[:min(len(p), maxOutput-len(c.text))]...)
	if c.onLine != nil && strings.Contains(string(p), "\n") {
		c.onLine()
	}
	return len(p), nil
}

func (c *capture) String() string {
	return strings.TrimSpace(string(c.text))
}

// sighting returns where a search saw canary, or "".
func sighting(search, canary string) string {
	for line := range strings.Lines(search) {
		if where, found := strings.CutPrefix(line, canary+" "); found {
			return strings.TrimSpace(where)
		}
	}
	return ""
}

// Where the probe "serve" listens.
const (
	servedPort   = ":47813"
	servedSocket = "@hutch-verify"
)

// serve starts a process that holds a canary of its own, and returns that.
func (b *box) serve() string {
	_, canary := b.launch("serve", servedPort, servedSocket)
	return canary
}

// served returns the canary of that process, or "" if it is gone.
func (b *box) served() string { return b.attempt("ask", "tcp4", "127.0.0.1"+servedPort).stdout }
