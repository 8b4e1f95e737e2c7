package cli

import (
	"archive/tar"
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/netpolicy"
	"github.com/hutchbox/hutch/internal/sandbox"
	"github.com/hutchbox/hutch/internal/server"
)

// runPlan is what a run will start. Its flags, the agent's profile and the
// host's toolchains each add to it.
type runPlan struct {
	options server.EmbedOptions
	request apiv1.NewSandbox
	// notes are for the user, once the sandbox has started.
	notes []string
	// homeFiles lie in the home of the command's user, and rootFiles under "/".
	homeFiles, rootFiles guestFiles
	// home, if set, is that home, whatever the user's account says.
	home string
	// commandEnv lies over the sandbox's variables, placeholders included.
	commandEnv map[string]string
}

func (p *runPlan) note(format string, args ...any) {
	p.notes = append(p.notes, fmt.Sprintf(format, args...))
}

// setEnv gives the sandbox a variable, unless it has one of that name, as from --env.
func (p *runPlan) setEnv(name, value string) {
	if _, set := p.request.EnvVars[name]; !set {
		p.request.EnvVars[name] = value
	}
}

// allow adds entries in the form of --allow.
func (p *runPlan) allow(entries ...string) {
	if p.request.Network == nil {
		p.request.Network = &apiv1.Network{}
	}
	for _, entry := range entries {
		if !slices.Contains(p.request.Network.AllowOut, entry) {
			p.request.Network.AllowOut = append(p.request.Network.AllowOut, entry)
		}
	}
}

// inject allows c's host and has the gateway send it the secret. With no value,
// that is the stored secret of c's name.
func (p *runPlan) inject(c netpolicy.Credential, value string) {
	entry := c.Env + "=" + c.Secret + "@" + c.Host
	if c.As != "" {
		entry += " as " + c.As
	}
	p.request.Metadata["hutch.secrets"] = strings.TrimSpace(p.request.Metadata["hutch.secrets"] + "\n" + entry)
	if value != "" {
		p.options.Secrets[strings.ToLower(c.Secret)] = value
	}
	p.allow(c.Host)
}

// share shows a host directory, whose path has no links, at a path in the sandbox.
func (p *runPlan) share(at string, share sandbox.Share) { p.options.Shares[at] = share }

// addFile has a file written before the command starts. A name that begins with
// "~/" is the command's user's; any other is absolute, and root's.
func (p *runPlan) addFile(name string, content []byte, mode fs.FileMode) {
	files := &p.rootFiles
	if rest, inHome := strings.CutPrefix(name, "~/"); inHome {
		files, name = &p.homeFiles, rest
	}
	if *files == nil {
		*files = guestFiles{}
	}
	(*files)[path.Clean("/" + name)[1:]] = guestFile{content, mode}
}

// writeFiles makes no call if there are no files.
func (p *runPlan) writeFiles(ctx context.Context, box *client.Sandbox, user string) error {
	if err := p.rootFiles.write(ctx, box, client.Path{Name: "/.", User: "root"}); err != nil {
		return err
	}
	return p.homeFiles.write(ctx, box, client.Path{Name: cmp.Or(p.home, "~") + "/.", User: user})
}

// guestFiles are keyed by clean relative paths.
type guestFiles map[string]guestFile

// guestFile is a regular file or, if its mode says so, a link to content.
type guestFile struct {
	content []byte
	mode    fs.FileMode
}

func (files guestFiles) write(ctx context.Context, box *client.Sandbox, dir client.Path) error {
	if len(files) == 0 {
		return nil
	}
	archive, err := files.archive()
	if err == nil {
		err = box.WriteArchive(ctx, dir, archive)
	}
	if err != nil {
		return fmt.Errorf("copying settings into the sandbox: %w", err)
	}
	return nil
}

// archive lists each folder just before its contents, as package tarcopy wants.
func (files guestFiles) archive() (*bytes.Buffer, error) {
	var buffer bytes.Buffer
	w, now, listed := tar.NewWriter(&buffer), time.Now(), map[string]bool{}
	var listDir func(dir string)
	listDir = func(dir string) {
		if listed[dir] {
			return
		}
		if listed[dir] = true; dir != "." {
			listDir(path.Dir(dir))
		}
		_ = w.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: dir + "/", Mode: 0o755, ModTime: now}) // Close reports it
	}
	for _, name := range slices.Sorted(maps.Keys(files)) {
		listDir(path.Dir(name))
		file := files[name]
		header := &tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: int64(file.mode.Perm()), Size: int64(len(file.content)), ModTime: now}
		if file.mode.Type() == fs.ModeSymlink {
			header.Typeflag, header.Linkname, header.Size = tar.TypeSymlink, string(file.content), 0
		}
		if err := w.WriteHeader(header); err != nil {
			return nil, err
		}
		if _, err := w.Write(file.content[:header.Size]); err != nil {
			return nil, err
		}
	}
	return &buffer, w.Close()
}
