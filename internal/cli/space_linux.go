package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/hostroot"
	"github.com/hutchbox/hutch/internal/sandbox"
	"github.com/hutchbox/hutch/internal/server"
	"github.com/hutchbox/hutch/internal/template"
	"github.com/hutchbox/hutch/internal/workspace"
)

// spaceFlags choose what a run sees of the folder that it starts in.
type spaceFlags struct {
	name       string
	visibility workspace.Visibility
	none       bool
	mounts     []string
}

func (f *spaceFlags) add(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVar(&f.name, "name", "", "call the run `NAME`, and pick up where the last of that name left off")
	flags.StringArrayVar(&f.visibility.Show, "show", nil, "show a `PATH` or name that would be hidden")
	flags.StringArrayVar(&f.visibility.Hide, "hide", nil, "hide a `PATH` or name too")
	flags.StringArrayVar(&f.mounts, "mount", nil, "show another directory, read-only by default; with :rw, writes go straight to it: `HOST[:PATH][:rw]`")
	flags.BoolVar(&f.none, "no-workspace", false, "show nothing of the current folder")
	cmd.MarkFlagsMutuallyExclusive("no-workspace", "show")
	cmd.MarkFlagsMutuallyExclusive("no-workspace", "hide")
}

// applyMounts allows each --mount, since the user is the operator, and asks for it.
func (f *spaceFlags) applyMounts(request *apiv1.NewSandbox, settings *server.Settings) (err error) {
	if len(f.mounts) == 0 {
		return nil
	}
	mounts := make([]string, len(f.mounts))
	for i, mount := range f.mounts {
		access := ":ro"
		if rest, writable := strings.CutSuffix(mount, ":rw"); writable {
			mount, access = rest, ":rw"
		}
		source, target, _ := strings.Cut(strings.TrimSuffix(mount, ":ro"), ":")
		if source, err = filepath.Abs(source); err != nil {
			return err
		}
		mounts[i] = source + ":" + cmp.Or(target, source) + access
		settings.Volume.AllowMounts = append(settings.Volume.AllowMounts, source+access)
	}
	request.Metadata["hutch.mounts"], err = mountsOption(mounts)
	return err
}

// space is a run's workspace. The zero value is none.
type space struct {
	work    *workspace.Work
	workdir string
	// layer is the folder that takes what the sandbox writes.
	layer string
	// used is the disk space that earlier runs' changes take.
	used       int64
	visibility workspace.Visibility
	// note is for the user, once the sandbox has started.
	note string
	// hides is set if the sandbox must not see all that is in the folder.
	hides bool
}

// begin lays out the workspace and adds it to options.
func (f *spaceFlags) begin(cmd *cobra.Command, options *server.EmbedOptions) (space, error) {
	if options.Name = f.name; f.name != "" {
		if err := workspace.CheckName(f.name); err != nil {
			return space{}, usageError{err}
		}
	}
	if f.none && f.name != "" {
		return space{note: "with no workspace, nothing of run " + f.name + " is kept"}, nil
	}
	if f.none {
		return space{}, nil
	}
	data, err := options.Settings.OpenData()
	if err != nil {
		return space{}, err
	}
	here, err := currentFolder()
	root := here
	if err == nil {
		root, err = workspace.FindRoot(data, here)
	}
	if err != nil {
		return space{note: fmt.Sprintf("no workspace: %v; start in a project's folder to work on it", err)}, nil
	}
	visibility := workspace.Visibility{Show: fromRoot(root, here, f.visibility.Show), Hide: fromRoot(root, here, f.visibility.Hide)}
	work, view, err := workspace.Begin(cmd.Context(), data, root, f.name, visibility)
	if err != nil {
		return space{}, err
	}
	options.Name = work.Name
	options.Shares = map[string]sandbox.Share{root: {Source: root, Masks: view.Masks, Layer: view.Layer}}
	for _, objects := range view.Objects {
		options.Shares[objects.Guest] = sandbox.Share{Source: objects.Host, ReadOnly: true}
	}
	s := space{work: work, workdir: here, layer: view.Layer, hides: len(view.Hidden)+len(view.Objects) > 0, visibility: visibility}
	s.used, _ = work.Usage()
	for _, h := range view.Hidden {
		if hidden := filepath.Join(root, string(h.Path)); here == hidden || strings.HasPrefix(here, hidden+"/") {
			s.end(cmd)
			return space{}, fmt.Errorf("the current folder would be hidden (%s); pass --show %s", h.Why, shellQuote(hidden))
		}
	}
	if len(view.Hidden) > 0 {
		s.note = "hid " + hiddenText(view.Hidden) + "; --show PATH shows one"
	}
	return s, nil
}

// pickUp has the request start from the files that the last run of this name kept.
func (s space) pickUp(cmd *cobra.Command, r *runner, options *server.EmbedOptions, request *apiv1.NewSandbox) error {
	if s.work == nil {
		return nil
	}
	request.Metadata[workdirLabel] = s.workdir
	if !s.work.Named {
		return nil
	}
	options.Keep = s.work.KeptDir()
	kept, err := server.ReadKept(options.Keep)
	if kept == nil {
		return err
	}
	tier := kept.Snapshot.Tier
	if cmd.Flags().Changed("template") && r.template != kept.Ref || r.machine.isolation != "" && r.machine.isolation != tier {
		return usagef("run %s is on template %s with isolation %s; leave those flags out, or choose another --name", s.work.Name, kept.Ref, tier)
	}
	r.template, request.TemplateID, options.Settings.Isolation = kept.Ref, kept.Snapshot.Ref(), []string{tier}
	return nil
}

// checkTemplate refuses a root that has the real folder in it, where the
// sandbox's root could uncover it.
func (s space) checkTemplate(name string) error {
	if s.hides && name == template.Host && hostroot.Shows(s.work.Root()) {
		return fmt.Errorf("the host template shows all of %s, as part of a system directory, so nothing in it can be hidden; move it, or pass --template base", s.work.Root())
	}
	return nil
}

// keep saves what a named run installed.
func (s space) keep(cmd *cobra.Command, p *privateSandbox, ref string) {
	if s.work == nil || !s.work.Named {
		return
	}
	if err := p.server.Keep(context.WithoutCancel(cmd.Context()), p.ID, ref, s.work.PinImage); err != nil {
		notef(cmd, "the workspace is kept, but not what this run installed outside it: %s", oneLine(err))
	}
}

func currentFolder() (string, error) {
	here, err := os.Getwd()
	if err != nil {
		return "", err
	}
	return filepath.EvalSymlinks(here)
}

// fromRoot rewrites the patterns that are paths, which people give from where
// they stand, as paths from the root.
func fromRoot(root, here string, patterns []string) (rewritten []string) {
	for _, pattern := range patterns {
		if pattern = strings.TrimSuffix(pattern, "/"); strings.Contains(pattern, "/") {
			if p, err := pathIn(root, here, pattern); err == nil {
				pattern = "/" + string(p)
			}
		}
		rewritten = append(rewritten, pattern)
	}
	return rewritten
}

// pathIn returns a path given from here as one from root.
func pathIn(root, here, given string) (workspace.Path, error) {
	full := given
	if !filepath.IsAbs(given) {
		full = filepath.Join(here, given)
	}
	rel, err := filepath.Rel(root, full)
	// The shell may know the workspace by a path with links in it.
	for dir := filepath.Clean(full); !filepath.IsLocal(rel) && dir != "/"; dir = filepath.Dir(dir) {
		if resolved, planted := workspace.Resolve(root, dir); resolved != "" && !planted {
			rel, err = filepath.Rel(root, resolved+filepath.Clean(full)[len(dir):])
		}
	}
	if err != nil || !filepath.IsLocal(rel) {
		return "", fmt.Errorf("%s is not in the workspace %s", given, root)
	}
	return workspace.Path(rel), nil
}

// hiddenText names the first few hidden paths, secrets first.
func hiddenText(hidden []workspace.Hidden) string {
	order := []workspace.Why{workspace.Secret, workspace.Asked, workspace.Unusable, workspace.Ignored}
	var groups []string
	for _, why := range order {
		var paths []workspace.Path
		for _, h := range hidden {
			if h.Why == why {
				paths = append(paths, h.Path)
			}
		}
		if len(paths) > 0 {
			groups = append(groups, fmt.Sprintf("%s (%s)", somePaths(paths), why))
		}
	}
	return strings.Join(groups, "; ")
}

func somePaths(paths []workspace.Path) string {
	const most = 8
	var words []string
	for _, p := range paths[:min(len(paths), most)] {
		words = append(words, pathText(p))
	}
	if len(paths) > most {
		words = append(words, fmt.Sprintf("%d more", len(paths)-most))
	}
	return strings.Join(words, ", ")
}

// end says what the run changed, and drops a nameless run that changed nothing.
// The sandbox must be gone.
func (s space) end(cmd *cobra.Command) {
	if s.work == nil {
		return
	}
	defer s.work.End()
	// Nobody adds a file during a run that is over at once, and looking takes time.
	if time.Since(s.work.Started) > time.Second {
		if added := s.work.NewSecrets(context.WithoutCancel(cmd.Context()), s.visibility); len(added) > 0 {
			notef(cmd, "the sandbox could read these likely secrets, which were added while it ran: %s", somePaths(added))
		}
	}
	set, err := s.work.Changes(context.WithoutCancel(cmd.Context()))
	if err == nil && set.Empty() {
		if s.work.Named || s.work.Interrupted() {
			return
		}
		err = dropIfSpent(cmd, s.work, set)
	}
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		notef(cmd, "run %s is kept, but: %s", s.work.Name, oneLine(err))
	}
	if err != nil || set.Empty() {
		return
	}
	const most = 20
	lines := setLines(set)
	if len(lines) > most {
		lines = append(slices.Clone(lines[:most-1]), fmt.Sprintf("and %d more", len(lines)-most+1))
	}
	notef(cmd, "run %s left %s; your folder is untouched", s.work.Name, cmp.Or(countText(set), "changes"))
	for _, line := range lines {
		fmt.Fprintln(cmd.ErrOrStderr(), "  "+line)
	}
	notef(cmd, "next: `hutch diff %s`, then `hutch apply %[1]s` or `hutch discard %[1]s`", s.work.Name)
}
