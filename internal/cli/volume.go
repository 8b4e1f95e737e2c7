package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/client"
)

func volumeCommand() *cobra.Command {
	cmd := group("volume", "Keep files that outlive sandboxes",
		withJSON(&cobra.Command{
			Use:               "create NAME",
			Short:             "Create an empty volume",
			Args:              arguments(1, 1),
			ValidArgsFunction: cobra.NoFileCompletions,
			RunE: onServer(func(cmd *cobra.Command, c *client.Client, args []string) error {
				made, err := client.Decode[apiv1.Volume](c.CreateVolume(cmd.Context(), apiv1.NewVolume{Name: args[0]}))
				if err != nil {
					return err
				}
				return printMade(cmd, made.Name, made)
			}),
		}),
		listingCommand("List volumes", "NAME ID SIZE CREATED", listVolumes, func(v apiv1.Volume) []string {
			return []string{v.Name, v.VolumeID, bytesText(v.SizeBytes), whenText(v.CreatedAt)}
		}),
		removeCommand("VOLUME", "Delete volumes and their files", volumeNames, removeVolume),
	)
	cmd.Example = `  hutch volume create cache
  hutch create --volume cache:/cache`
	return cmd
}

func listVolumes(ctx context.Context, c *client.Client) ([]apiv1.Volume, error) {
	return client.Decode[[]apiv1.Volume](c.ListVolumes(ctx))
}

func removeVolume(ctx context.Context, c *client.Client, name string) error {
	volumes, err := listVolumes(ctx, c)
	if err != nil {
		return err
	}
	for _, v := range volumes {
		if v.Name == name || v.VolumeID == name {
			return client.Done(c.DeleteVolume(ctx, v.VolumeID))
		}
	}
	return fmt.Errorf("there is no volume %q; `hutch volume ls` lists them", name)
}
