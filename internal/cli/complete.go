package cli

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/termtext"
)

// A lister returns candidates for completion. It fails silently, since a shell
// has nowhere to show an error.
type lister func(cmd *cobra.Command) []cobra.Completion

// complete completes each argument from the lister in its position.
func complete(listers ...lister) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
		if len(args) >= len(listers) {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		return completeFlag(listers[len(args)])(cmd, args, typed)
	}
}

// completeMany completes every argument from list, leaving out those given.
func completeMany(list lister) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
		candidates, directive := completeFlag(list)(cmd, args, typed)
		return slices.DeleteFunc(candidates, func(candidate cobra.Completion) bool {
			name, _, _ := strings.Cut(candidate, "\t")
			return slices.Contains(args, name)
		}), directive
	}
}

func completeFlag(list lister) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
		ctx, cancel := context.WithTimeout(context.Background(), 3*time.Second)
		defer cancel()
		cmd.SetContext(ctx)
		return slices.DeleteFunc(list(cmd), func(candidate cobra.Completion) bool {
			return !strings.HasPrefix(candidate, typed)
		}), cobra.ShellCompDirectiveNoFileComp
	}
}

func candidates[T any](items []T, describe func(T) (name, description string)) []cobra.Completion {
	var all []cobra.Completion
	for _, item := range items {
		name, description := describe(item)
		all = append(all, cobra.CompletionWithDesc(termtext.Escape(name), termtext.Escape(description)))
	}
	return all
}

func fromServer[T any](list func(context.Context, *client.Client) ([]T, error), describe func(T) (name, description string)) lister {
	return func(cmd *cobra.Command) []cobra.Completion {
		c, err := connect(cmd)
		if err != nil {
			return nil
		}
		items, _ := list(cmd.Context(), c)
		return candidates(items, describe)
	}
}

// sandboxIDs lists the sandboxes in a state, or for "" all that have not ended.
func sandboxIDs(state string) lister {
	return func(cmd *cobra.Command) []cobra.Completion {
		listed, _ := listEverywhere(cmd, apiv1.ListAllSandboxesParams{State: optional(state)})
		return candidates(listed, func(s apiv1.ListedSandbox) (string, string) {
			return s.SandboxID, templateName(s.Alias, s.TemplateID) + ", " + s.State
		})
	}
}

func templateNames(cmd *cobra.Command) []cobra.Completion {
	templates, _ := listTemplates(cmd)
	return candidates(templates, func(t apiv1.Template) (string, string) { return t.Name, t.Status })
}

func approvalIDs(cmd *cobra.Command) []cobra.Completion {
	waiting, _ := listWaiting(cmd, "")
	return candidates(waiting, func(w waitingRequest) (string, string) { return w.ApprovalID, w.address() })
}

var (
	volumeNames   = fromServer(listVolumes, func(v apiv1.Volume) (string, string) { return v.Name, "" })
	secretNames   = fromServer(listSecrets, func(s apiv1.Secret) (string, string) { return s.Name, "" })
	projectNames  = fromServer(listProjects, func(p apiv1.Project) (string, string) { return p.Name, "" })
	runtimeBuilds = fromServer(listRuntimes, func(r apiv1.Runtime) (string, string) { return r.Build, r.Isolation })

	snapshotNames = fromServer(
		func(ctx context.Context, c *client.Client) ([]apiv1.Snapshot, error) {
			return listSnapshots(ctx, c, "")
		},
		func(s apiv1.Snapshot) (string, string) { return s.SnapshotID, "of " + s.SandboxID })
	keyIDs = fromServer(
		func(ctx context.Context, c *client.Client) ([]apiv1.Key, error) { return listKeys(ctx, c, "") },
		func(k apiv1.Key) (string, string) { return k.KeyID, k.Name })
)
