package cli

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/client"
)

// group returns a command that only holds others.
func group(use, short string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{
		Use:                        use,
		Short:                      short,
		SuggestionsMinimumDistance: 2,
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 {
				return nil
			}
			if near := cmd.SuggestionsFor(args[0]); len(near) > 0 {
				return usagef("unknown command %q; did you mean `%s %s`?", args[0], cmd.CommandPath(), near[0])
			}
			return usagef("unknown command %q", args[0])
		},
		RunE: func(cmd *cobra.Command, _ []string) error {
			cmd.SetOut(cmd.ErrOrStderr())
			return errors.Join(cmd.Help(), exitStatus(exitUsage))
		},
	}
	cmd.AddCommand(commands...)
	return cmd
}

// listingCommand returns the "ls" of a group.
func listingCommand[T any](short, heading string, list func(context.Context, *client.Client) ([]T, error), row func(T) []string) *cobra.Command {
	return withJSON(&cobra.Command{
		Use:               "ls",
		Aliases:           []string{"list"},
		Short:             short,
		Args:              arguments(0, 0),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: onServer(func(cmd *cobra.Command, c *client.Client, _ []string) error {
			items, err := list(cmd.Context(), c)
			if err != nil {
				return err
			}
			return printList(cmd, items, heading, row)
		}),
	})
}

// removeCommand returns the "rm" of a group.
func removeCommand(noun, short string, names lister, remove func(context.Context, *client.Client, string) error) *cobra.Command {
	return &cobra.Command{
		Use:               "rm " + noun + "...",
		Aliases:           []string{"delete"},
		Short:             short,
		Args:              arguments(1, anyNumber),
		ValidArgsFunction: completeMany(names),
		RunE: onServer(func(cmd *cobra.Command, c *client.Client, args []string) error {
			return each(cmd, args, func(name string) error {
				if err := remove(cmd.Context(), c, name); err != nil {
					return err
				}
				return printLine(cmd, name)
			})
		}),
	}
}

// each does act for every name, reporting failures as it goes, so that one bad
// name does not spare the rest.
func each(cmd *cobra.Command, names []string, act func(name string) error) error {
	var result error
	for _, name := range names {
		if err := act(name); err != nil {
			notef(cmd, "%v", err)
			result = exitStatus(exitFailure)
		}
	}
	return result
}
