package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/version"
)

func versionCommand() *cobra.Command {
	return withJSON(&cobra.Command{
		Use:               "version",
		Short:             "Print this program's version",
		Args:              arguments(0, 0),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return printMade(cmd, "hutch "+versionText(), version.Current())
		},
	})
}

func versionText() string {
	v := version.Current()
	if v.Commit == "" {
		return fmt.Sprintf("%s (%s, %s)", v.Version, v.Go, v.Platform)
	}
	return fmt.Sprintf("%s (commit %.12s, %s, %s)", v.Version, v.Commit, v.Go, v.Platform)
}
