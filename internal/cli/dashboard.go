package cli

import (
	"cmp"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/web"
)

func dashboardCommand() *cobra.Command {
	return &cobra.Command{
		Use:        "dashboard",
		SuggestFor: []string{"ui", "web", "console", "login"},
		Short:      "Print a link that signs you in to the dashboard",
		Long: `Print a link that signs a browser in to the server's dashboard. It works once,
within five minutes, and holds no key. The browser may then do what this command's
key may: the local admin key, or HUTCH_API_KEY if that is set.`,
		Example: `  hutch dashboard
  HUTCH_API_KEY="$(hutch key create --role read --name wall)" hutch dashboard`,
		Args:              arguments(0, 0),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			target, endpoint, err := envTarget(cmd)
			if err != nil {
				return err
			}
			c, err := client.New(target)
			if err != nil {
				return err
			}
			code, err := client.Decode[apiv1.SignInCode](c.CreateSignInCode(cmd.Context()))
			if err != nil {
				return err
			}
			notef(cmd, "open this link by %s; it signs in once", code.ExpiresAt.Local().Format(time.TimeOnly))
			// A browser sends no fragment to a server, so no proxy logs the code.
			return printLine(cmd, strings.TrimRight(cmp.Or(endpoint.PublicURL, endpoint.URL), "/")+web.Path+"#code="+code.Code)
		},
	}
}
