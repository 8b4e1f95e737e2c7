package cli

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/size"
)

// filterFlags select sandboxes.
type filterFlags struct {
	metadata        pairs
	state, template string
}

func (f *filterFlags) add(cmd *cobra.Command, states ...string) {
	cmd.Flags().VarP(&f.metadata, "metadata", "m", "only those labelled `KEY=VALUE` (repeatable; all must match)")
	cmd.Flags().StringVar(&f.template, "template", "", "only those made from this `TEMPLATE`")
	choiceFlag(cmd, &f.state, "state", "only those in this state", states...)
	_ = cmd.RegisterFlagCompletionFunc("template", completeFlag(templateNames))
}

func (f *filterFlags) any() bool { return len(f.metadata) > 0 || f.state != "" || f.template != "" }

func (f *filterFlags) params() apiv1.ListAllSandboxesParams {
	return apiv1.ListAllSandboxesParams{
		Metadata: optional(apiv1.MetadataFilter(f.metadata)),
		State:    optional(f.state),
		Template: optional(f.template),
	}
}

func listCommand() *cobra.Command {
	var filter filterFlags
	var withEnded, quiet bool
	cmd := withJSON(&cobra.Command{
		Use:        "ls",
		Aliases:    []string{"list"},
		SuggestFor: []string{"ps"},
		Short:      "List sandboxes, newest first",
		Long:       `List the server's sandboxes, and that of each "hutch run" in progress, newest first.`,
		Example: `  hutch ls --metadata task=42
  hutch ls --state ended     # and why each ended
  hutch ls --json | jq -r '.[].sandboxID'`,
		Args:              arguments(0, 0),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if withEnded && filter.state == "" {
				filter.state = "running,paused,ended"
			}
			listed, err := listEverywhere(cmd, filter.params())
			if err != nil {
				return err
			}
			if !quiet || wantsJSON(cmd) {
				return printList(cmd, listed, "ID TEMPLATE STATE CPUS MEMORY STARTED ENDS METADATA", sandboxRow)
			}
			for _, s := range listed {
				if err := printLine(cmd, s.SandboxID); err != nil {
					return err
				}
			}
			return nil
		},
	})
	filter.add(cmd, "running", "paused", "ended")
	cmd.Flags().BoolVarP(&withEnded, "all", "a", false, "include those that have ended")
	cmd.Flags().BoolVarP(&quiet, "quiet", "q", false, "print only ids")
	return cmd
}

func listEverywhere(cmd *cobra.Command, params apiv1.ListAllSandboxesParams) ([]apiv1.ListedSandbox, error) {
	all, err := hosts(cmd)
	if err != nil {
		return nil, err
	}
	var listed []apiv1.ListedSandbox
	for _, h := range all {
		some, err := h.list(cmd.Context(), params)
		if err != nil {
			return nil, err
		}
		listed = append(listed, some...)
	}
	slices.SortStableFunc(listed, func(a, b apiv1.ListedSandbox) int { return b.StartedAt.Compare(a.StartedAt) })
	return listed, nil
}

func sandboxRow(s apiv1.ListedSandbox) []string {
	ends := whenText(s.EndAt)
	if (s.State == "paused" && !s.Drained) || (s.State == "running" && s.Metadata[runLabel] != "") {
		ends = ""
	}
	labels := maps.Clone(s.Metadata)
	maps.DeleteFunc(labels, func(key, _ string) bool { return strings.HasPrefix(key, "hutch.") })
	return []string{
		s.SandboxID, templateName(s.Alias, s.TemplateID), stateText(s.State, s.EndReason, s.Drained),
		strconv.Itoa(s.CPUCount), bytesText(s.MemoryMB * size.MiB), whenText(s.StartedAt), ends, pairsText(labels),
	}
}

// runLabel is the metadata key that holds the program of a `hutch run`.
const runLabel = "hutch-run"

// workdirLabel holds the folder that the run started in.
const workdirLabel = "hutch-run-folder"

func stateText(state, endReason string, drained bool) string {
	switch {
	case state == "ended":
		return fmt.Sprintf("ended (%s)", endReason)
	case state == "paused" && drained:
		return "paused (wakes on use)"
	default:
		return state
	}
}
