// Package debian installs a Debian system into an image tree with mmdebstrap,
// as root or rootless, leaving nothing of the host in it and nothing of it on
// the host.
package debian

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"

	"github.com/hutchbox/hutch/internal/image"
	"github.com/hutchbox/hutch/internal/skeleton"
)

// DefaultKeyring is where the package debian-archive-keyring puts Debian's keys.
const DefaultKeyring = "/usr/share/keyrings/debian-archive-keyring.gpg"

const keyringFix = "install a debian-archive-keyring from 2023 or later, or name a copy of its keyring with --debian-keyring"

// System says what to install.
type System struct {
	Suite    string
	Packages []string
	// Commands run in the new system afterwards, as root, in order.
	Commands []string
}

// Builder says how to install on this host.
type Builder struct {
	// Mirror and Keyring may be empty.
	Mirror, Keyring string
	// Scratch is a directory that Install makes and removes. Lock is a file that
	// the caller has locked to own it; it stays locked until Scratch is gone,
	// even if the caller dies.
	Scratch string
	Lock    *os.File
	// Report is told how far the work has come.
	Report func(step string, percent int)
}

// dpkgOptions stay in the image, where they make later installs quicker too.
var dpkgOptions = []string{
	"force-unsafe-io",
	"path-exclude=/usr/share/man/*",
	"path-include=/usr/share/man/man[1-9]",
	"path-exclude=/usr/share/info/*",
	"path-exclude=/usr/share/locale/*/LC_MESSAGES/*",
	"path-exclude=/usr/share/doc/*",
	"path-include=/usr/share/doc/*/copyright",
}

// Check returns what this host lacks for a build, with the fix.
func (b Builder) Check() error {
	if _, err := exec.LookPath("mmdebstrap"); err != nil {
		return errors.New("mmdebstrap is not installed; run: sudo apt-get install mmdebstrap debian-archive-keyring uidmap")
	}
	if _, err := os.Stat(cmp.Or(b.Keyring, DefaultKeyring)); err != nil {
		return fmt.Errorf("%w; %s", err, keyringFix)
	}
	if b.Mirror != "" {
		if err := CheckMirror(b.Mirror); err != nil {
			return fmt.Errorf("--debian-mirror: %w", err)
		}
	}
	if !rootless() {
		return nil
	}
	for _, kind := range idKinds {
		if _, err := exec.LookPath(kind.program); err != nil {
			return fmt.Errorf("building without root needs %s; run: sudo apt-get install uidmap", kind.program)
		}
		if _, err := subordinateRange(kind.file); err != nil {
			return err
		}
	}
	return nil
}

// Install adds system to tree.
func (b Builder) Install(ctx context.Context, system System, tree *image.Tree) error {
	if err := b.Check(); err != nil {
		return err
	}
	// The command removes it; this covers a command that never started.
	defer os.RemoveAll(b.Scratch)
	buildOptions, imageOptions := hostOptions(ctx)
	args, err := b.stage(system, sources(ctx, b.Mirror, system.Suite), buildOptions)
	if err != nil {
		return err
	}
	log := &buildLog{report: b.Report}
	command := contained{args: args, scratch: b.Scratch, lock: b.Lock, stderr: log}
	consumed, exited := command.run(ctx, func(archive io.Reader) error { return tree.AddTar(ctx, archive) })
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case consumed != nil && len(log.problems) == 0:
		return consumed
	case exited != nil:
		return fmt.Errorf("mmdebstrap failed: %s", cmp.Or(log.explain(), exited.Error()))
	case consumed != nil:
		return consumed
	}
	return forgetHost(tree, imageOptions)
}

// Sweep removes a scratch directory that a power cut left. Without root, its
// files can be removed only from a namespace like the one that made them.
func (b Builder) Sweep(ctx context.Context) error {
	command := contained{args: []string{"true"}, scratch: b.Scratch, lock: b.Lock}
	_, err := command.run(ctx, func(io.Reader) error { return nil })
	return err
}

// stage puts mmdebstrap's inputs in the scratch directory, which keeps
// credentials off its command line, and returns that command line.
func (b Builder) stage(system System, sourcesList, aptOptions string) ([]string, error) {
	keyring, err := os.ReadFile(cmp.Or(b.Keyring, DefaultKeyring))
	if err != nil {
		return nil, err
	}
	keyringName := "keyring.gpg"
	if strings.HasPrefix(string(keyring), "-----BEGIN") {
		keyringName = "keyring.asc"
	}
	// apt drops its privileges to download and verify, and must still get in.
	// The data directory around it keeps other users out.
	if err := errors.Join(os.MkdirAll(b.Scratch, 0o755), os.Chmod(b.Scratch, 0o755)); err != nil {
		return nil, err
	}
	for name, text := range map[string]string{keyringName: string(keyring), "apt.conf": aptOptions, "debian.list": sourcesList} {
		file := filepath.Join(b.Scratch, name)
		if err := errors.Join(os.WriteFile(file, []byte(text), 0o644), os.Chmod(file, 0o644)); err != nil {
			return nil, err
		}
	}
	args := []string{
		"mmdebstrap", "--verbose", "--mode=root", "--format=tar", "--variant=minbase", "--skip=check/signed-by",
		"--keyring=" + path.Join(scratchMount, keyringName),
		"--aptopt=" + path.Join(scratchMount, "apt.conf"),
		"--include=" + strings.Join(system.Packages, ","),
	}
	for _, option := range dpkgOptions {
		args = append(args, "--dpkgopt="+option)
	}
	for _, command := range system.Commands {
		args = append(args, `--customize-hook=chroot "$1" sh -c '`+strings.ReplaceAll(command, "'", `'\''`)+"'")
	}
	args = append(args, system.Suite, "-")
	if sourcesList != "" {
		args = append(args, path.Join(scratchMount, "debian.list"))
	}
	return args, nil
}

// forgetHost takes out what mmdebstrap copied from the host or was told in
// confidence, and leaves apt pointed at the same mirrors.
func forgetHost(tree *image.Tree, aptOptions string) error {
	lists := []string{"/etc/apt/sources.list"}
	for _, name := range tree.Names("/etc/apt/sources.list.d") {
		lists = append(lists, "/etc/apt/sources.list.d/"+name)
	}
	var list strings.Builder
	for _, name := range lists {
		if file, err := tree.Open(name); err == nil {
			if _, err := io.Copy(&list, file); err != nil {
				return err
			}
		}
		tree.Remove(name)
	}
	if list.Len() == 0 {
		return errors.New("mmdebstrap produced no Debian system")
	}
	for _, name := range []string{"/etc/apt/apt.conf.d/99mmdebstrap", "/etc/resolv.conf", "/etc/hostname", "/dev"} {
		tree.Remove(name)
	}
	return tree.Put(
		skeleton.Entry{Path: "/etc/apt/sources.list", Mode: 0o644, Text: guestSources(list.String())},
		skeleton.Entry{Path: "/etc/apt/apt.conf.d/90hutch", Mode: 0o644, Text: "Acquire::Languages \"none\";\n" + aptOptions},
	)
}
