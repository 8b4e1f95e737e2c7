package cli

import (
	"context"
	"fmt"
	"net/http"
	"strings"

	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/client"
)

func snapshotCommand() *cobra.Command {
	cmd := group("snapshot", "Save a sandbox as a template, or as a point to roll back to",
		snapshotCreateCommand(), snapshotListCommand(), snapshotRemoveCommand())
	cmd.Example = `  hutch snapshot create "$id" deps-installed
  hutch create deps-installed
  hutch rollback "$id" deps-installed`
	return cmd
}

func snapshotCreateCommand() *cobra.Command {
	var filesOnly bool
	cmd := withJSON(&cobra.Command{
		Use:   "create SANDBOX [NAME[:TAG]]",
		Short: "Snapshot a running sandbox and print the snapshot's id",
		Long: `Snapshot a running sandbox, which keeps running, and print the snapshot's id.
The snapshot outlives the sandbox. Reusing a name and tag replaces its snapshot.`,
		Args:              arguments(1, 2),
		ValidArgsFunction: complete(sandboxIDs("running")),
		RunE: func(cmd *cobra.Command, args []string) error {
			f, err := findLive(cmd, args[0])
			if err != nil {
				return err
			}
			request := apiv1.NewSnapshot{Name: append(args, "")[1], Memory: memoryOption(filesOnly)}
			made, err := client.Decode[apiv1.Snapshot](f.CreateSnapshot(cmd.Context(), f.id, nil, request))
			if err != nil {
				return err
			}
			return printMade(cmd, made.SnapshotID, made)
		},
	})
	cmd.Flags().BoolVar(&filesOnly, "files-only", false, "keep no memory or processes")
	return cmd
}

func snapshotListCommand() *cobra.Command {
	return withJSON(&cobra.Command{
		Use:               "ls [SANDBOX]",
		Aliases:           []string{"list"},
		Short:             "List snapshots, or those of one sandbox, newest first",
		Args:              arguments(0, 1),
		ValidArgsFunction: complete(sandboxIDs("")),
		RunE: func(cmd *cobra.Command, args []string) error {
			all, source, err := hostsOf(cmd, append(args, "")[0])
			if err != nil {
				return err
			}
			snapshots, err := listSnapshots(cmd.Context(), all[0].Client, source)
			if err != nil {
				return err
			}
			return printList(cmd, snapshots, "ID SANDBOX KEEPS SIZE CREATED NAMES", func(s apiv1.Snapshot) []string {
				keeps := "files"
				if s.Memory {
					keeps = "memory"
				}
				return []string{s.SnapshotID, s.SandboxID, keeps, bytesText(s.SizeBytes), whenText(s.CreatedAt), strings.Join(s.Names, " ")}
			})
		},
	})
}

func listSnapshots(ctx context.Context, c *client.Client, source string) ([]apiv1.Snapshot, error) {
	return client.Pages[apiv1.Snapshot](func(token *string) (*http.Response, error) {
		return c.ListSnapshots(ctx, &apiv1.ListSnapshotsParams{SandboxID: optional(source), NextToken: token})
	})
}

func snapshotRemoveCommand() *cobra.Command {
	return removeCommand("SNAPSHOT", "Delete snapshots", snapshotNames,
		func(ctx context.Context, c *client.Client, name string) error {
			// The route deletes templates too.
			named, err := client.Decode[[]apiv1.Snapshot](c.ListSnapshots(ctx, &apiv1.ListSnapshotsParams{Name: &name}))
			if err == nil && len(named) == 0 {
				err = fmt.Errorf("there is no snapshot %q; `hutch snapshot ls` lists them", name)
			}
			if err != nil {
				return err
			}
			return client.Done(c.DeleteTemplate(ctx, name))
		})
}

func rollbackCommand() *cobra.Command {
	var filesOnly bool
	cmd := &cobra.Command{
		Use:   "rollback SANDBOX SNAPSHOT",
		Short: "Return a sandbox to one of its snapshots",
		Long: `Return a sandbox to one of its snapshots, under the same id. What it did since is
lost, except in volumes and host mounts.`,
		Example:           `  hutch rollback "$id" deps-installed`,
		Args:              arguments(2, 2),
		ValidArgsFunction: complete(sandboxIDs(""), snapshotNames),
		RunE: func(cmd *cobra.Command, args []string) error {
			return onEach(cmd, args[:1], func(f found) error {
				options := apiv1.RollbackOptions{SnapshotID: args[1], Memory: memoryOption(filesOnly)}
				return client.Done(f.RollbackSandbox(cmd.Context(), f.id, options))
			})
		},
	}
	cmd.Flags().BoolVar(&filesOnly, "files-only", false, "boot afresh on the snapshot's files, leaving its memory behind")
	return cmd
}
