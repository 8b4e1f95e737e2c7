package verify

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/ids"
	"github.com/hutchbox/hutch/internal/runtime/hostside"
	"github.com/hutchbox/hutch/internal/server"
	"github.com/hutchbox/hutch/internal/size"
)

const (
	// hostVariable holds a canary in this process, and so in all that inherit from it.
	hostVariable = "VERIFY_CANARY"
	// secretVariable holds, in a sandbox, the placeholder of the secret secretName.
	secretVariable, secretName = "VERIFY_SECRET", "verify_secret"
	// canaryFile is the name of each file that holds a canary.
	canaryFile = guestapi.CanaryPrefix + ".txt"
)

func newCanary() string {
	return guestapi.CanaryPrefix + ids.Token((guestapi.CanaryLength-len(guestapi.CanaryPrefix))/2)
}

// rig is what the checks run on.
type rig struct {
	// operator is the settings as they were given.
	operator       server.Settings
	tier, template string
	// patience is how long something that must happen is waited for.
	patience time.Duration

	server  *server.Embedded
	target  client.Target
	api     *client.Client
	outside *outside

	// scratch is a temporary folder, and shown the one in it that may be mounted.
	scratch, shown string
	// inHome is a temporary folder in the home directory, or "" if none can be made.
	inHome string
	// hidden gives the canary in each file that no sandbox should see.
	hidden map[string]string
	// These canaries are in shown, in hostVariable, and the secret.
	shownCanary, variableCanary, secret string

	undo []func() error
}

func newRig(ctx context.Context, options Options) (_ *rig, err error) {
	r := &rig{
		operator: options.Settings, template: options.Template, patience: options.Timeout / 5,
		hidden: map[string]string{}, shownCanary: newCanary(), variableCanary: newCanary(), secret: newCanary(),
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, r.close())
		}
	}()
	if err := r.plantCanaries(); err != nil {
		return nil, fmt.Errorf("cannot write the canary files (%w); name a folder that you can write in TMPDIR", err)
	}
	if err := r.plantInHome(options.Home); err != nil {
		return nil, fmt.Errorf("cannot write a canary file in the home directory: %w", err)
	}
	if r.outside, err = newOutside(filepath.Join(r.scratch, "ca")); err != nil {
		return nil, fmt.Errorf("cannot listen on loopback: %w", err)
	}
	r.undo = append(r.undo, r.outside.close)
	// Only Close ends the server, so that it always tidies up.
	r.server, err = server.Embed(context.WithoutCancel(ctx), server.EmbedOptions{
		Settings: r.settings(), Secrets: map[string]string{secretName: r.secret}, Log: options.Log,
		Outside: server.Outside{Resolver: r.outside, Dial: r.outside.dial, Roots: r.outside.roots},
	})
	if err != nil {
		return nil, err
	}
	r.undo = append(r.undo, r.server.Close)
	r.tier = r.operator.Isolation[0]
	if err := r.hide(r.runFolder()); err != nil {
		return nil, err
	}
	return r, r.connect(client.Target{URL: "http://localhost", Socket: r.server.Socket, Key: r.server.Key})
}

func (r *rig) connect(target client.Target) (err error) {
	r.target = target
	r.api, err = client.New(target)
	return err
}

// runFolder is the server's own, in the data directory. Its saves are there.
func (r *rig) runFolder() string { return filepath.Dir(r.server.Socket) }

// plantCanaries leaves them open to every user, so that it is the sandbox that
// hides them and not their modes.
func (r *rig) plantCanaries() (err error) {
	if r.scratch, err = os.MkdirTemp("", "hutch-verify-"); err != nil {
		return err
	}
	r.undo = append(r.undo, func() error { return errors.Join(os.RemoveAll(r.scratch), os.Unsetenv(hostVariable)) })
	if r.scratch, err = filepath.Abs(r.scratch); err != nil {
		return err
	}
	r.shown = filepath.Join(r.scratch, "shown")
	// Sandboxes never write to a folder of root's, whatever the mount's mode.
	if id := cmp.Or(r.operator.GVisor.UID, hostside.DefaultUID); os.Geteuid() == 0 {
		defer func() { _ = os.Lchown(r.shown, id, id) }() // fails where root is the only user
	}
	return errors.Join(
		os.Chmod(r.scratch, 0o755), os.Mkdir(r.shown, 0o755), os.Chmod(r.shown, 0o755),
		plant(r.shown, r.shownCanary), r.hide(r.scratch),
		os.Symlink(filepath.Join("..", canaryFile), filepath.Join(r.shown, "relative")),
		os.Symlink(filepath.Join(r.scratch, canaryFile), filepath.Join(r.shown, "absolute")),
		os.Setenv(hostVariable, r.variableCanary),
	)
}

// plantInHome does without a home that is missing or read-only, as a service's may be.
func (r *rig) plantInHome(home string) error {
	if !filepath.IsAbs(home) {
		return nil
	}
	if r.inHome, _ = os.MkdirTemp(home, ".hutch-verify-"); r.inHome == "" {
		return nil
	}
	r.undo = append(r.undo, func() error { return os.RemoveAll(r.inHome) })
	return errors.Join(os.Chmod(r.inHome, 0o755), r.hide(r.inHome))
}

func (r *rig) hide(dir string) error {
	canary := newCanary()
	r.hidden[filepath.Join(dir, canaryFile)] = canary
	return plant(dir, canary)
}

func plant(dir, canary string) error {
	path := filepath.Join(dir, canaryFile)
	return errors.Join(os.WriteFile(path, []byte(canary), 0o644), os.Chmod(path, 0o644))
}

// settings are the operator's, with room for the checks: the canary folder, the
// open listeners and the sizes that the limits are tried at.
func (r *rig) settings() server.Settings {
	s := r.operator
	s.Isolation = s.Isolation[:min(1, len(s.Isolation))]
	// It may be written, so that it is the mount's own mode that refuses.
	s.Volume.AllowMounts = slices.Concat(s.Volume.AllowMounts, []string{r.shown + ":rw"})
	s.Egress.AllowPrivate = slices.Concat(s.Egress.AllowPrivate, []string{r.outside.plain.String(), r.outside.secure.String()})
	if len(s.Egress.Allow) > 0 {
		s.Egress.Allow = slices.Concat(s.Egress.Allow, r.outside.entries())
	}
	s.Egress.Proxy, s.Egress.NoProxy = "", nil
	limits := &s.Sandbox
	limits.MaxCPUs, limits.Processes = max(limits.MaxCPUs, 2), max(limits.Processes, processLimit)
	limits.MaxMemory, limits.MaxDisk = max(limits.MaxMemory, size.GiB), max(limits.MaxDisk, size.GiB)
	limits.MaxTimeout, limits.EndedRetention = max(limits.MaxTimeout, life), max(limits.EndedRetention, life)
	limits.PauseWhenIdle, limits.PausedRetention = 0, 0
	limits.CompressAfter = 0 // a search of the saves could not see into a compressed one
	return s
}

func (r *rig) close() (err error) {
	for _, undo := range slices.Backward(r.undo) {
		err = errors.Join(err, undo())
	}
	return err
}
