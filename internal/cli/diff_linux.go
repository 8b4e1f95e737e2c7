package cli

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/hutchbox/hutch/internal/size"
	"github.com/hutchbox/hutch/internal/termtext"
	"github.com/hutchbox/hutch/internal/workspace"
)

func diffCommand() *cobra.Command {
	var patch, summary, list bool
	cmd := withJSON(&cobra.Command{
		Use:   "diff [NAME] [--] [PATH...]",
		Short: "Show what a run changed",
		Long: `Show what a run changed in its view of your folder. It works during the run too.

This freezes the changes that it lists: "hutch apply" then writes these contents, and
leaves out other paths and whatever the sandbox does later, until you look again.`,
		Example: `  hutch diff
  hutch diff fix-login -- src
  hutch diff --patch > fix.patch`,
		ValidArgsFunction: completeWork,
		RunE: func(cmd *cobra.Command, args []string) error {
			if list {
				return listWork(cmd)
			}
			w, paths, err := findWork(cmd, args)
			if err != nil {
				return err
			}
			return w.Review(cmd.Context(), paths, func(set workspace.Set) error {
				switch {
				case wantsJSON(cmd):
					return printJSON(cmd, set)
				case patch:
					return printPatch(cmd, w, set)
				case set.Empty() && len(set.Ignored) == 0 && len(paths) > 0:
					notef(cmd, "run %s changed nothing in %s", w.Name, somePaths(paths))
					return nil
				default:
					return printReview(cmd, w, set, summary)
				}
			})
		},
	})
	cmd.Flags().BoolVar(&patch, "patch", false, "print only a patch that git apply takes")
	cmd.Flags().BoolVar(&summary, "summary", false, "list the changes without their contents")
	cmd.Flags().BoolVar(&list, "list", false, "list the runs that have left work, in any folder")
	cmd.MarkFlagsMutuallyExclusive("patch", "summary", "list")
	cmd.MarkFlagsMutuallyExclusive("patch", "json")
	return cmd
}

func listWork(cmd *cobra.Command) error {
	type listed struct {
		Name    string `json:"name"`
		Folder  string `json:"folder"`
		Running bool   `json:"running"`
		Started string `json:"started"`
		ago     string
	}
	all, err := allWork(cmd)
	var rows []listed
	for _, w := range all {
		rows = append(rows, listed{w.Name, w.Root(), w.Running(), w.Started.Format("2006-01-02T15:04:05Z07:00"), whenText(w.Started)})
	}
	return errors.Join(err, printList(cmd, rows, "NAME STATE STARTED FOLDER", func(l listed) []string {
		state := "ended"
		if l.Running {
			state = "running"
		}
		return []string{l.Name, state, l.ago, l.Folder}
	}))
}

// printPatch leaves out conflicts, whose patch would undo the user's own work.
func printPatch(cmd *cobra.Command, w *workspace.Work, set workspace.Set) error {
	changes := slices.DeleteFunc(set.Changes, func(c workspace.Change) bool {
		out := c.Refused != "" || c.Conflict != ""
		if out {
			fmt.Fprintln(cmd.ErrOrStderr(), "hutch: not in the patch: "+changeLine(c))
		} else if c.Consent != "" {
			fmt.Fprintln(cmd.ErrOrStderr(), "hutch: in the patch: "+changeLine(c))
		}
		return out
	})
	if term.IsTerminal(int(os.Stdout.Fd())) {
		return printEscapedPatch(cmd, w, changes, true)
	}
	return w.Patch(cmd.Context(), changes, true, cmd.OutOrStdout())
}

func printReview(cmd *cobra.Command, w *workspace.Work, set workspace.Set, summary bool) error {
	lines := setLines(set)
	if len(lines) == 0 {
		notef(cmd, "run %s has nothing that you do not", w.Name)
		return nil
	}
	for _, b := range set.Branches {
		commits, err := w.Log(cmd.Context(), b, 20)
		if err != nil {
			commits = []string{"its commits cannot be read: " + oneLine(err)}
		}
		for i, commit := range commits {
			commits[i] = "           " + termtext.Escape(commit)
		}
		lines = slices.Insert(lines, slices.Index(lines, branchLine(b))+1, commits...)
	}
	if _, err := fmt.Fprintln(cmd.OutOrStdout(), strings.Join(lines, "\n")); err != nil || summary || len(set.Changes) == 0 {
		return err
	}
	fmt.Fprintln(cmd.OutOrStdout())
	return printEscapedPatch(cmd, w, set.Changes, false)
}

// maxShownFile bounds a file whose lines are shown, and with it the length of a line.
const maxShownFile = 8 * size.MiB

// printEscapedPatch shows every character that could hide or reorder a line.
func printEscapedPatch(cmd *cobra.Command, w *workspace.Work, changes []workspace.Change, binary bool) error {
	changes = slices.DeleteFunc(slices.Clone(changes), func(c workspace.Change) bool {
		large := max(c.Old.Size, c.New.Size) > maxShownFile
		if large {
			fmt.Fprintf(cmd.OutOrStdout(), "not shown: %s is over %s; `hutch diff --patch > FILE` has it\n", pathText(c.Path), size.Bytes(maxShownFile))
		}
		return large
	})
	raw, feed := io.Pipe()
	written := make(chan struct{})
	go func() {
		defer close(written)
		_ = feed.CloseWithError(w.Patch(cmd.Context(), changes, binary, feed))
	}()
	defer func() {
		_ = raw.Close()
		<-written
	}()
	lines, out := bufio.NewReader(raw), bufio.NewWriter(cmd.OutOrStdout())
	for {
		line, err := lines.ReadString('\n')
		if errors.Is(err, io.EOF) {
			return out.Flush()
		} else if err != nil {
			return errors.Join(out.Flush(), err)
		}
		cells := strings.Split(strings.TrimSuffix(line, "\n"), "\t")
		for i, cell := range cells {
			cells[i] = termtext.Escape(cell)
		}
		if _, err := out.WriteString(strings.Join(cells, "\t") + "\n"); err != nil {
			return err
		}
	}
}
