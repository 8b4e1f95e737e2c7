package cli

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/hutchbox/hutch/internal/workspace"
)

// applier is one `hutch apply`.
type applier struct {
	consent             []string
	undo, skipConflicts bool
}

func applyCommand() *cobra.Command {
	var a applier
	cmd := &cobra.Command{
		Use:   "apply [NAME] [--] [PATH...]",
		Short: "Write what a run changed into your folder",
		Long: `Write what a run changed into your folder: all of it, or the paths that you name.
With no paths, the run's commits come back too, as the branch hutch/NAME.

A file that you changed meanwhile is a conflict, and stops the whole apply. A file
that this machine would later run (CI, editor tasks, agent settings, shell start-up)
needs a yes of its own, at the terminal or with --consent.

The exit status is 1 if anything that you asked for was left out.`,
		Example: `  hutch apply
  hutch apply fix-login -- src/login.go
  hutch apply --consent .github/workflows/test.yml`,
		ValidArgsFunction: completeWork,
		RunE:              a.run,
	}
	cmd.Flags().StringArrayVar(&a.consent, "consent", nil, "also write the files at this `PATH` that this machine would later run")
	cmd.Flags().BoolVar(&a.skipConflicts, "skip-conflicts", false, "apply the rest, and leave the conflicts in the run")
	cmd.Flags().BoolVar(&a.undo, "undo", false, "take back an apply that was interrupted")
	return cmd
}

func (a *applier) run(cmd *cobra.Command, args []string) error {
	w, paths, err := findWork(cmd, args)
	if err != nil {
		return err
	}
	if a.undo {
		return undoApply(cmd, w)
	}
	consent, err := a.consenter(cmd, w)
	if err != nil {
		return err
	}
	// A closed terminal is no reason to stop half way.
	signal.Ignore(syscall.SIGHUP, syscall.SIGPIPE)
	out, err := w.Apply(cmd.Context(), workspace.Choice{Paths: paths, Consent: consent, SkipConflicts: a.skipConflicts})
	for _, c := range out.Applied {
		c.Consent = ""
		fmt.Fprintln(cmd.OutOrStdout(), changeLine(c))
	}
	for _, b := range out.Branches {
		fmt.Fprintln(cmd.OutOrStdout(), branchLine(b))
	}
	left := slices.Concat(out.Conflicts, out.Declined, out.Refused)
	for _, c := range left {
		fmt.Fprintln(cmd.ErrOrStderr(), "hutch: left out: "+changeLine(c))
	}
	switch {
	case errors.Is(err, workspace.ErrConflict):
		return fmt.Errorf("%w; merge by hand from `hutch diff %s`, or apply the rest with --skip-conflicts", err, w.Name)
	case err != nil:
		return err
	case len(out.Declined) > 0:
		notef(cmd, "once you have read them, write those with `hutch apply %s --consent PATH`", w.Name)
	}
	if len(out.Late) > 0 {
		notef(cmd, "left out what you have not looked at, or what changed after you looked: %s; see it with `hutch diff %s`, then apply again", somePaths(out.Late), w.Name)
	}
	if len(left)+len(out.Late) > 0 {
		return exitStatus(exitFailure)
	}
	return retire(cmd, w)
}

// consenter answers from --consent, and otherwise asks at the terminal.
func (a *applier) consenter(cmd *cobra.Command, w *workspace.Work) (func(workspace.Change) bool, error) {
	here, err := currentFolder()
	if _, outside := pathIn(w.Root(), here, "."); err != nil || outside != nil {
		here = w.Root()
	}
	given := make([]workspace.Path, len(a.consent))
	for i, arg := range a.consent {
		if given[i], err = pathIn(w.Root(), here, arg); err != nil {
			return nil, usagef("--consent: %v", err)
		}
	}
	answers := bufio.NewReader(os.Stdin)
	return func(c workspace.Change) bool {
		if slices.ContainsFunc(given, c.Path.Within) {
			return true
		}
		if !term.IsTerminal(int(os.Stdin.Fd())) {
			return false
		}
		fmt.Fprintf(cmd.ErrOrStderr(), "%s  Write it? [y/N] ", changeLine(c))
		answer, _ := answers.ReadString('\n')
		return slices.Contains([]string{"y", "yes"}, strings.ToLower(strings.TrimSpace(answer)))
	}, nil
}

// retire drops a nameless run that has ended and has nothing left to give.
func retire(cmd *cobra.Command, w *workspace.Work) error {
	if w.Named || w.Running() {
		return nil
	}
	rest, err := w.Changes(cmd.Context())
	if err != nil || !rest.Empty() {
		return err
	}
	return dropIfSpent(cmd, w, rest)
}

// dropIfSpent drops a nameless run whose rest is empty, unless it built something.
func dropIfSpent(cmd *cobra.Command, w *workspace.Work, rest workspace.Set) error {
	if !rest.Spent() {
		notef(cmd, "run %s is kept for its ignored paths: %s; take one with `hutch apply %[1]s PATH`, or drop them with `hutch discard %[1]s`", w.Name, somePaths(rest.Ignored))
		return nil
	}
	if len(rest.Ignored) > 0 {
		notef(cmd, "dropped caches and dependencies, which a run with --name keeps: %s", somePaths(rest.Ignored))
	}
	return w.Discard()
}

func undoApply(cmd *cobra.Command, w *workspace.Work) error {
	left, err := w.Undo(cmd.Context())
	for _, c := range left {
		notef(cmd, "left %s alone: %s", pathText(c.Path), c.Conflict)
	}
	if err != nil {
		return err
	}
	return printLine(cmd, "your folder is as it was before the apply; run "+w.Name+" still has its work")
}
