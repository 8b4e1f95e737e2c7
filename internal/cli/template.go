package cli

import (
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
