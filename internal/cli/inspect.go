package cli

import (
	"github.com/spf13/cobra"
)

func inspectCommand() *cobra.Command {
	return withJSON(&cobra.Command{
		Use:   "inspect SANDBOX",
		Short: "State a sandbox's contract, as it is enforced",
		Long: `State a sandbox's contract as it is enforced: its tier and limits, what it sees and
can reach, which credentials act for it, what survives a pause, and when it ends.
For one that has ended, say why.`,
		Example:           `  hutch inspect "$id"`,
		Args:              arguments(1, 1),
		ValidArgsFunction: complete(sandboxIDs("")),
		RunE: func(cmd *cobra.Command, args []string) error {
			f, err := find(cmd, args[0])
			if err != nil {
				return err
			}
			s := &f.Sandbox
			if wantsJSON(cmd) {
				s.EnvdAccessToken = "" // people paste this output into reports
				return printJSON(cmd, f.Inspection)
			}
			rows := [][]string{
				{"sandbox", s.SandboxID},
				{"state", stateText(s.State, s.EndReason, s.Drained)},
				{"template", templateName(s.Alias, s.TemplateID)},
			}
			if len(s.Metadata) > 0 {
				rows = append(rows, []string{"metadata", pairsText(s.Metadata)})
			}
			for _, clause := range f.Contract {
				topic := clause.Topic
				for _, statement := range clause.Statements {
					rows, topic = append(rows, []string{topic, statement}), ""
				}
			}
			return printRows(cmd, rows)
		},
	})
}
