package cli

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/client"
)

func templateCommand() *cobra.Command {
	cmd := group("template", "Build, list and prepare templates", templateBuildCommand(), templateListCommand(), templatePullCommand(), templateRemoveCommand())
	cmd.Example = `  hutch template pull base`
	return cmd
}

func templateListCommand() *cobra.Command {
	return withJSON(&cobra.Command{
		Use:               "ls",
		Aliases:           []string{"list"},
		Short:             "List templates; needs no server",
		Args:              arguments(0, 0),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			templates, err := listTemplates(cmd)
			if err != nil {
				return err
			}
			return printList(cmd, templates, "NAME STATUS SIZE BUILT NOTE", func(t apiv1.Template) []string {
				row := []string{t.Name, t.Status, "", whenText(t.BuiltAt), t.Reason}
				if t.SizeBytes > 0 {
					row[2] = bytesText(t.SizeBytes)
				}
				return row
			})
		},
	})
}

func listTemplates(cmd *cobra.Command) ([]apiv1.Template, error) {
	c, err := connect(cmd)
	if errors.Is(err, errNoServer) {
		builtIn, err := localTemplates(cmd)
		if err != nil {
			return nil, err
		}
		owned, err := localOwned(cmd)
		return append(builtIn, owned...), err
	}
	if err != nil {
		return nil, err
	}
	return client.Decode[[]apiv1.Template](c.ListTemplates(cmd.Context()))
}

func templatePullCommand() *cobra.Command {
	var force bool
	cmd := &cobra.Command{
		Use:   "pull TEMPLATE...",
		Short: "Prepare templates ahead of their first use; needs no server",
		Long: `Prepare templates ahead of their first use. A server that is running does the work
with its own settings. With no server, or with any flag below, this command does.`,
		Args:              arguments(1, anyNumber),
		ValidArgsFunction: completeMany(templateNames),
		RunE: func(cmd *cobra.Command, names []string) error {
			here := force || cmd.Flags().Changed("debian-mirror") || cmd.Flags().Changed("debian-keyring")
			if _, remote, _ := remoteTarget(cmd); remote && here {
				return usagef("--force and the --debian flags build in the local data directory; run this on the server's machine")
			}
			c, err := connect(cmd)
			if err != nil && !errors.Is(err, errNoServer) {
				return err
			}
			return each(cmd, names, func(name string) (err error) {
				if c == nil || here {
					err = pullLocally(cmd, name, force)
				} else {
					err = pullOnServer(cmd.Context(), c, name, func(step string) { notef(cmd, "%s: %s", name, step) })
				}
				if err != nil {
					return err
				}
				return printLine(cmd, name)
			})
		},
	}
	cmd.Flags().BoolVar(&force, "force", false, "build afresh, from today's packages")
	cmd.Flags().String("debian-mirror", "", "build from the Debian mirror at this `URL`")
	cmd.Flags().String("debian-keyring", "", "the `FILE` of the keys that sign that mirror")
	return cmd
}

func pullOnServer(ctx context.Context, c *client.Client, name string, progress func(step string)) error {
	for line, err := range client.Lines[apiv1.PullProgress](c.PullTemplate(ctx, name)) { //nolint:bodyclose // Lines closes it
		switch {
		case err != nil:
			return err
		case line.Error != "":
			return errors.New(line.Error)
		case line.Done:
			return nil
		}
		progress(line.Message)
	}
	return errors.New("the server stopped before the template was ready; start it and pull again")
}
