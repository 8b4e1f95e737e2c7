package cli

import (
	"context"
	"io"
	"slices"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/size"
)

func projectCommand() *cobra.Command {
	cmd := group("project", "Manage projects, which own sandboxes and keys, and their quotas",
		withJSON(&cobra.Command{
			Use:               "create NAME",
			Short:             "Create a project, with no keys",
			Args:              arguments(1, 1),
			ValidArgsFunction: cobra.NoFileCompletions,
			RunE: onServer(func(cmd *cobra.Command, c *client.Client, args []string) error {
				made, err := client.Decode[apiv1.Project](c.CreateProject(cmd.Context(), apiv1.NewProject{Name: args[0]}))
				if err != nil {
					return err
				}
				return printMade(cmd, made.Name, made)
			}),
		}),
		listingCommand("List projects", "NAME CREATED", listProjects, func(p apiv1.Project) []string {
			return []string{p.Name, whenText(p.CreatedAt)}
		}),
		removeCommand("PROJECT", "Delete projects that own nothing, and their keys", projectNames,
			func(ctx context.Context, c *client.Client, name string) error {
				return client.Done(c.DeleteProject(ctx, name))
			}),
		quotaCommand(),
	)
	cmd.Example = `  hutch project create evals
  hutch project quota evals --sandboxes 50 --memory 64g
  hutch key create --project evals`
	return cmd
}

func listProjects(ctx context.Context, c *client.Client) ([]apiv1.Project, error) {
	return client.Decode[[]apiv1.Project](c.ListProjects(ctx))
}

func projectFlag(cmd *cobra.Command, project *string, usage string) {
	cmd.Flags().StringVar(project, "project", "", usage)
	_ = cmd.RegisterFlagCompletionFunc("project", completeFlag(projectNames))
}

const anyProjectUsage = "another project's `NAME`, or '*' for all (operators only)"

func quotaCommand() *cobra.Command {
	var asked apiv1.Quota
	cmd := withJSON(&cobra.Command{
		Use:   "quota [PROJECT]",
		Short: "Show or change a project's quota",
		Long: `Show a project's quota and its use, after changing the limits that you give.
A limit of 0 is no limit. The project is your key's unless you name one.`,
		Args:              arguments(0, 1),
		ValidArgsFunction: complete(projectNames),
		RunE: onServer(func(cmd *cobra.Command, c *client.Client, args []string) error {
			ctx := cmd.Context()
			if len(args) == 0 {
				key, err := client.Decode[apiv1.Key](c.WhoAmI(ctx))
				if err != nil {
					return err
				}
				args = []string{key.Project}
			}
			status, err := client.Decode[apiv1.QuotaStatus](c.GetQuota(ctx, args[0]))
			if err != nil {
				return err
			}
			if quota := status.Quota; mergeQuota(cmd, &quota, asked) {
				if status, err = client.Decode[apiv1.QuotaStatus](c.SetQuota(ctx, args[0], quota)); err != nil {
					return err
				}
			}
			return printQuota(cmd, status)
		}),
	})
	flags := cmd.Flags()
	flags.IntVar(&asked.Sandboxes, "sandboxes", 0, "most running sandboxes")
	flags.IntVar(&asked.CPUs, "cpus", 0, "most CPUs of all its running sandboxes")
	flags.Var((*size.Bytes)(&asked.MemoryBytes), "memory", "most memory of all its running sandboxes")
	flags.Lookup("memory").DefValue = "0"
	flags.IntVar(&asked.StartsPerMinute, "starts-per-minute", 0, "most creates, forks and resumes in a minute")
	flags.IntVar(&asked.RequestsPerSecond, "requests-per-second", 0, "most calls to the API in a second")
	return cmd
}

// mergeQuota copies the limits whose flags were given, and reports if any was.
func mergeQuota(cmd *cobra.Command, quota *apiv1.Quota, asked apiv1.Quota) bool {
	return slices.Contains([]bool{
		take(cmd, "sandboxes", &quota.Sandboxes, asked.Sandboxes),
		take(cmd, "cpus", &quota.CPUs, asked.CPUs),
		take(cmd, "memory", &quota.MemoryBytes, asked.MemoryBytes),
		take(cmd, "starts-per-minute", &quota.StartsPerMinute, asked.StartsPerMinute),
		take(cmd, "requests-per-second", &quota.RequestsPerSecond, asked.RequestsPerSecond),
	}, true)
}

func take[T any](cmd *cobra.Command, flag string, field *T, value T) bool {
	given := cmd.Flags().Changed(flag)
	if given {
		*field = value
	}
	return given
}

func printQuota(cmd *cobra.Command, status apiv1.QuotaStatus) error {
	if wantsJSON(cmd) {
		return printJSON(cmd, status)
	}
	limit := func(n int) string {
		if n == 0 {
			return "none"
		}
		return strconv.Itoa(n)
	}
	quota, used, memory := status.Quota, status.Used, "none"
	if quota.MemoryBytes > 0 {
		memory = bytesText(quota.MemoryBytes)
	}
	return printRows(cmd, [][]string{
		{"QUOTA", "LIMIT", "USED"},
		{"sandboxes", limit(quota.Sandboxes), strconv.Itoa(used.Sandboxes)},
		{"cpus", limit(quota.CPUs), strconv.Itoa(used.CPUs)},
		{"memory", memory, bytesText(used.MemoryBytes)},
		{"starts-per-minute", limit(quota.StartsPerMinute), "-"},
		{"requests-per-second", limit(quota.RequestsPerSecond), "-"},
	})
}

func usageCommand() *cobra.Command {
	var project string
	var since, until moment
	cmd := &cobra.Command{
		Use:   "usage",
		Short: "Export how long each sandbox ran, and at what size",
		Long: `Print a CSV row for each stretch of time for which a sandbox ran, cut to the
period that you give.`,
		Example:           `  hutch usage --project '*' --since 2026-01-01 --until 2026-02-01 > january.csv`,
		Args:              arguments(0, 0),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: onServer(func(cmd *cobra.Command, c *client.Client, _ []string) error {
			params := &apiv1.GetUsageParams{Project: optional(project), Since: since.at, Until: until.at}
			if !wantsJSON(cmd) {
				params.Format = new("csv")
			}
			resp, err := c.GetUsage(cmd.Context(), params)
			if err != nil {
				return err
			}
			defer resp.Body.Close()
			out := guarded(cmd.OutOrStdout())
			defer out.Close()
			_, err = io.Copy(out, resp.Body)
			return err
		}),
	}
	cmd.Flags().Bool("json", false, "print JSON Lines")
	projectFlag(cmd, &project, anyProjectUsage)
	periodFlags(cmd, &since, &until)
	return cmd
}

func periodFlags(cmd *cobra.Command, since, until *moment) {
	cmd.Flags().Var(since, "since", "start here: 10m or 7d (ago), 2026-01-31, or an RFC 3339 time")
	cmd.Flags().Var(until, "until", "stop here")
}
