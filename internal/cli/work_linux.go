package cli

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/termtext"
	"github.com/hutchbox/hutch/internal/workspace"
)

func allWork(cmd *cobra.Command) ([]*workspace.Work, error) {
	data, err := dataDir(cmd)
	if err != nil {
		return nil, err
	}
	return workspace.List(data)
}

// findWork reads the arguments [NAME] [--] [PATH...]. With no name it takes the
// only run of the current folder; it never guesses between two.
func findWork(cmd *cobra.Command, args []string) (*workspace.Work, []workspace.Path, error) {
	all, listErr := allWork(cmd)
	here, err := currentFolder()
	if err != nil {
		return nil, nil, err
	}
	isHere := func(w *workspace.Work) bool {
		_, err := pathIn(w.Root(), here, ".")
		return err == nil
	}
	candidates := slices.DeleteFunc(slices.Clone(all), func(w *workspace.Work) bool { return !isHere(w) })
	if len(args) > 0 && cmd.ArgsLenAtDash() != 0 {
		otherName := func(w *workspace.Work) bool { return w.Name != args[0] }
		named := slices.DeleteFunc(slices.Clone(candidates), otherName)
		if len(named) == 0 {
			named = slices.DeleteFunc(all, otherName)
		}
		if len(named) > 0 {
			candidates, args = named, args[1:]
		} else if cmd.ArgsLenAtDash() == 1 || len(candidates) != 1 {
			return nil, nil, errors.Join(noRun(args[0]), listErr)
		}
	}
	if len(candidates) == 0 {
		return nil, nil, errors.Join(errors.New("no run has left work in this folder; `hutch diff --list` shows those that have"), listErr)
	}
	if len(candidates) > 1 {
		var names []string
		for _, w := range candidates {
			names = append(names, fmt.Sprintf("%s (%s, in %s)", w.Name, whenText(w.Started), w.Root()))
		}
		return nil, nil, fmt.Errorf("more than one run fits; name one, from its folder: %s", strings.Join(names, ", "))
	}
	w := candidates[0]
	if !isHere(w) {
		here = w.Root()
	}
	paths := make([]workspace.Path, len(args))
	for i, arg := range args {
		if paths[i], err = pathIn(w.Root(), here, filepath.Clean(arg)); err != nil {
			return nil, nil, err
		}
	}
	return w, paths, nil
}

func noRun(name string) error {
	return fmt.Errorf("no run is named %q; `hutch diff --list` shows them", name)
}

func completeWork(cmd *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
	if len(args) > 0 {
		return nil, cobra.ShellCompDirectiveDefault
	}
	all, _ := allWork(cmd)
	var names []string
	for _, w := range all {
		names = append(names, w.Name)
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}

func pathText(p workspace.Path) string { return termtext.Field(string(p)) }

func changeLine(c workspace.Change) string {
	line := fmt.Sprintf("%-8s %s", c.Verb(), pathText(c.Path))
	if c.Old.Kind == workspace.File && c.New.Kind == workspace.File && c.Old.Mode != c.New.Mode {
		line += fmt.Sprintf("  (%o to %o)", c.Old.Mode, c.New.Mode)
	} else if c.New.Kind == workspace.Link || c.New.Kind == workspace.Folder {
		line += fmt.Sprintf("  (%s)", c.New.Kind)
	}
	switch {
	case c.Refused != "":
		line += "  [refused: " + termtext.Escape(c.Refused) + "]"
	case c.Conflict != "":
		line += "  [conflict: " + termtext.Escape(c.Conflict) + "]"
	case c.Consent != "":
		line += "  [needs consent: " + c.Consent + "]"
	}
	return line
}

func branchLine(b workspace.Branch) string {
	line := fmt.Sprintf("%-8s %s at %.12s", "branch", b.Name, b.Tip)
	if b.Repo != "." {
		line += " in " + pathText(b.Repo)
	}
	return line
}

// setLines has a safe line for each part of set, what needs attention first.
func setLines(set workspace.Set) []string {
	var marked, plain []string
	for _, b := range set.Branches {
		marked = append(marked, branchLine(b))
	}
	for _, c := range set.Changes {
		if c.Refused+c.Conflict+c.Consent != "" {
			marked = append(marked, changeLine(c))
		} else {
			plain = append(plain, changeLine(c))
		}
	}
	if len(set.Ignored) > 0 {
		plain = append(plain, fmt.Sprintf("%-8s %s  [left out unless you name it]", "ignored", somePaths(set.Ignored)))
	}
	return append(marked, plain...)
}

func countText(set workspace.Set) string {
	var parts []string
	if n := len(set.Changes); n > 0 {
		parts = append(parts, counted(n, "change", "changes"))
	}
	if n := len(set.Branches); n > 0 {
		parts = append(parts, counted(n, "branch", "branches"))
	}
	return strings.Join(parts, " and ")
}

func counted(n int, one, many string) string {
	if n == 1 {
		return "1 " + one
	}
	return fmt.Sprintf("%d %s", n, many)
}

func discardCommand() *cobra.Command {
	return &cobra.Command{
		Use:               "discard [NAME]",
		Short:             "Drop what a run changed and has not applied",
		Args:              arguments(0, 1),
		ValidArgsFunction: completeWork,
		RunE: func(cmd *cobra.Command, args []string) error {
			w, paths, err := findWork(cmd, args)
			if err != nil {
				return err
			}
			if len(paths) > 0 {
				return noRun(args[0])
			}
			if err := w.Discard(); err != nil {
				return err
			}
			return printLine(cmd, "discarded run "+w.Name)
		},
	}
}
