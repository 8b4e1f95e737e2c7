package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/size"
	"github.com/hutchbox/hutch/internal/tarcopy"
)

const (
	// maxCopyEntries and diskReserve keep a guest from filling this disk.
	maxCopyEntries = 2_000_000
	diskReserve    = size.GiB
	maxLinkNotes   = 10
)

// place is one end of a copy. With no sandbox it is on this machine.
type place struct {
	sandbox *client.Sandbox
	client.Path
}

func (p place) isStream() bool { return p.sandbox == nil && p.Name == "-" }

type copier struct {
	cmd      *cobra.Command
	user     string
	allLinks bool
}

func copyCommand() *cobra.Command {
	var c copier
	cmd := &cobra.Command{
		Use:     "cp SOURCE... DEST",
		Aliases: []string{"copy"},
		Short:   "Copy files and directories into or out of a sandbox",
		Long: `Copy files and directories as "cp -R" does, with their permissions and times.
Write a sandbox's side as SANDBOX:PATH, where a relative path starts at the user's
home. A source that ends in "/." stands for a directory's contents, and "-" for
standard input or output. Missing parent directories are made.

A sandbox cannot make hutch write anywhere but under the name that you asked for.
Its symbolic links that lead out of the copy are left out, and listed.`,
		Example: `  hutch cp data.csv "$id":
  hutch cp ./src "$id":/app/
  hutch cp "$id":results/. ./results
  hutch cp "$id":/var/log/app.log - | tail`,
		Args:              arguments(2, anyNumber),
		ValidArgsFunction: completePlace,
		RunE: func(cmd *cobra.Command, args []string) error {
			c.cmd = cmd
			return c.run(args[:len(args)-1], args[len(args)-1])
		},
	}
	cmd.Flags().StringVarP(&c.user, "user", "u", "", "the `NAME` of the sandbox's user who owns what is copied in")
	cmd.Flags().BoolVar(&c.allLinks, "all-links", false, "keep a sandbox's links even if they lead out of the copy")
	return cmd
}

// splitPlace reads SANDBOX:PATH. A colon after a slash is part of a local name.
func splitPlace(text string) (id, name string) {
	if id, name, ok := strings.Cut(text, ":"); ok && id != "" && !strings.ContainsAny(id, "/.") {
		return id, name
	}
	return "", text
}

func (c *copier) open(text string) (place, error) {
	id, name := splitPlace(text)
	if id == "" {
		return place{Path: client.Path{Name: name}}, nil
	}
	f, err := find(c.cmd, id)
	if err != nil {
		return place{}, err
	}
	if name == "" || name == "~" {
		name = "~/"
	}
	sandbox, err := f.enter(c.cmd.Context())
	return place{sandbox, client.Path{Name: name, User: c.user}}, err
}

func (c *copier) run(sources []string, destText string) error {
	destID, _ := splitPlace(destText)
	for _, source := range sources {
		if id, _ := splitPlace(source); id == "" && destID == "" {
			return usagef("neither %q nor %q is in a sandbox; write that side as SANDBOX:PATH", source, destText)
		}
	}
	dest, err := c.open(destText)
	if err != nil {
		return err
	}
	if len(sources) > 1 && !dest.isStream() && !strings.HasSuffix(dest.Name, "/") {
		dest.Name += "/"
	}
	return each(c.cmd, sources, func(text string) error {
		source, err := c.open(text)
		if err != nil {
			return err
		}
		if err := c.copy(c.cmd.Context(), source, dest); err != nil {
			return fmt.Errorf("cannot copy %s: %w", text, err)
		}
		return nil
	})
}

func (c *copier) copy(ctx context.Context, source, dest place) error {
	switch {
	case source.isStream():
		if strings.HasSuffix(dest.Name, "/") {
			return errors.New("standard input has no name; give the file's whole path")
		}
		return dest.sandbox.WriteFile(ctx, dest.Path, c.cmd.InOrStdin())
	case dest.isStream():
		content, err := source.sandbox.ReadFile(ctx, source.Path)
		if err != nil {
			return err
		}
		defer content.Close()
		out := guarded(c.cmd.OutOrStdout())
		defer out.Close()
		_, err = io.Copy(out, content)
		return err
	case source.sandbox == nil:
		return upload(ctx, source.Name, dest)
	case dest.sandbox == nil:
		return c.download(ctx, source, dest.Name)
	default:
		archive, err := source.sandbox.ReadArchive(ctx, source.Path)
		if err != nil {
			return err
		}
		defer archive.Close()
		return relay(ctx, archive, source, dest)
	}
}

// relay keeps one sandbox from choosing where its copy lands in another.
func relay(ctx context.Context, archive io.Reader, source, dest place) error {
	name, err := topName(source.Name)
	if err != nil {
		return err
	}
	checked, err := tarcopy.Expect(archive, name)
	if err != nil {
		return err
	}
	return dest.sandbox.WriteArchive(ctx, dest.Path, checked)
}

func upload(ctx context.Context, source string, dest place) error {
	if _, err := os.Stat(source); err != nil {
		return errors.Unwrap(err)
	}
	archive, packer := io.Pipe()
	packed := make(chan error, 1)
	go func() {
		err := tarcopy.Pack(packer, source)
		packer.CloseWithError(err)
		packed <- err
	}()
	err := dest.sandbox.WriteArchive(ctx, dest.Path, archive)
	archive.Close()
	if packErr := <-packed; packErr != nil && !errors.Is(packErr, io.ErrClosedPipe) {
		return packErr
	}
	return err
}

// topName is the only top-level name that a copy of source may have.
func topName(source string) (string, error) {
	switch name := path.Base(source); name {
	case "~", "..", "/":
		return "", errors.New(`that directory has no name to copy it under; end it in "/." for its contents`)
	default:
		return name, nil
	}
}

func (c *copier) download(ctx context.Context, source place, dest string) error {
	name, err := topName(source.Name)
	if err != nil {
		return err
	}
	if source.Name = strings.TrimRight(source.Name, "/"); source.Name == "." {
		source.Name = "~/."
	}
	// Stopping in good order removes the file that is half written.
	ctx, stop := signal.NotifyContext(ctx, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	archive, err := source.sandbox.ReadArchive(ctx, source.Path)
	if err != nil {
		return err
	}
	defer archive.Close()
	skipped := 0
	err = tarcopy.Unpack(archive, dest, tarcopy.Options{
		Name: name, MaxBytes: roomAt(dest), MaxEntries: maxCopyEntries,
		Link: func(link, target string) bool {
			if c.allLinks || staysInside(link, target) {
				return true
			}
			if skipped++; skipped <= maxLinkNotes {
				notef(c.cmd, "left out the link %s -> %s, which leads out of the copy; --all-links keeps it", link, target)
			}
			return false
		},
	})
	if skipped > maxLinkNotes {
		notef(c.cmd, "left out %d more such links", skipped-maxLinkNotes)
	}
	if errors.Is(err, tarcopy.ErrTooLarge) {
		return fmt.Errorf("%w; copy it in parts, or to a disk with more room", err)
	}
	return err
}

// staysInside reports that a link at this path within a tree leads to somewhere
// in the tree. Going up after going down is refused, since that could pass
// through another link.
func staysInside(link, target string) bool {
	steps := slices.DeleteFunc(strings.Split(target, "/"), func(step string) bool { return step == "" || step == "." })
	up := 0
	for up < len(steps) && steps[up] == ".." {
		up++
	}
	return !path.IsAbs(target) && up <= strings.Count(link, "/") && !slices.Contains(steps[up:], "..")
}

// roomAt returns how much may be written at dest, or 0 if that is unknown.
func roomAt(dest string) int64 {
	var stat unix.Statfs_t
	for unix.Statfs(dest, &stat) != nil {
		if dest == filepath.Dir(dest) {
			return 0
		}
		dest = filepath.Dir(dest)
	}
	if stat.Blocks == 0 {
		return 0
	}
	free := int64(stat.Bavail) * int64(stat.Bsize) //nolint:unconvert // the type differs by system
	return max(free-min(diskReserve, free/10), 1)
}

func completePlace(cmd *cobra.Command, args []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
	ids, _ := completeFlag(sandboxIDs(""))(cmd, args, typed)
	if typed == "" || len(ids) == 0 {
		return nil, cobra.ShellCompDirectiveDefault
	}
	for i, id := range ids {
		ids[i] = strings.Replace(id, "\t", ":\t", 1)
	}
	return ids, cobra.ShellCompDirectiveNoSpace
}
