package cli

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/client"
)

func keyCommand() *cobra.Command {
	var project string
	list := listingCommand("List keys", "ID PROJECT ROLE ENDS-IN CREATED NAME",
		func(ctx context.Context, c *client.Client) ([]apiv1.Key, error) { return listKeys(ctx, c, project) },
		func(k apiv1.Key) []string {
			role := k.Role
			if k.Operator {
				role = "operator"
			}
			return []string{k.KeyID, k.Project, role, k.Hint, whenText(k.CreatedAt), k.Name}
		})
	projectFlag(list, &project, anyProjectUsage)
	revoke := removeCommand("ID", "Revoke keys at once; their projects' objects stay", keyIDs,
		func(ctx context.Context, c *client.Client, id string) error { return client.Done(c.RevokeKey(ctx, id)) })
	revoke.Use, revoke.Aliases = "revoke ID...", []string{"rm", "delete"}

	cmd := group("key", "Manage API keys", keyCreateCommand(), list, revoke)
	cmd.Example = `  hutch key create --name ci
  hutch key create --role read --name dashboard`
	return cmd
}

func keyCreateCommand() *cobra.Command {
	request := apiv1.NewKey{Role: "use"}
	cmd := withJSON(&cobra.Command{
		Use:   "create",
		Short: "Make a key and print it, this once",
		Long: `Make a key and print it. Only its hash is stored, so it cannot be shown again.

  read      looks, and changes nothing
  use       also creates and uses sandboxes: the role for an app or an agent
  admin     also manages its project's keys, and approves requests
  operator  also manages projects, quotas and the server`,
		Args:              arguments(0, 0),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: onServer(func(cmd *cobra.Command, c *client.Client, _ []string) error {
			if request.Role == "operator" {
				request.Role, request.Operator = "admin", true
			}
			made, err := client.Decode[apiv1.Key](c.CreateKey(cmd.Context(), request))
			if err != nil {
				return err
			}
			return printMade(cmd, made.Key, made)
		}),
	})
	cmd.Flags().StringVar(&request.Name, "name", "", "a `LABEL` to know it by")
	choiceFlag(cmd, &request.Role, "role", "what it may do", "read", "use", "admin", "operator")
	projectFlag(cmd, &request.Project, "make it in the project with this `NAME` (operators only)")
	return cmd
}

func listKeys(ctx context.Context, c *client.Client, project string) ([]apiv1.Key, error) {
	return client.Decode[[]apiv1.Key](c.ListKeys(ctx, &apiv1.ListKeysParams{Project: optional(project)}))
}
