package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/datadir"
)

const (
	// launchWait covers `hutch serve & hutch env`, until the server takes its lock.
	launchWait = 3 * time.Second
	// readyWait covers a server that is recovering many sandboxes.
	readyWait = 2 * time.Minute
)

func envCommand() *cobra.Command {
	format := "sh"
	cmd := &cobra.Command{
		Use:   "env",
		Short: "Print the variables that point the E2B SDKs at hutch",
		Long: `Print the variables that point the E2B SDKs at the server. It waits for a server
that is starting. The output holds the local admin key, or HUTCH_API_KEY if that
is set: give an app a key of its own from "hutch key create".`,
		Example: `  eval "$(hutch env)"
  HUTCH_API_KEY="$(hutch key create --name app)" hutch env --format dotenv > .env`,
		Args:              arguments(0, 0),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			target, endpoint, err := envTarget(cmd)
			if err != nil {
				return err
			}
			url := cmp.Or(endpoint.PublicURL, endpoint.URL)
			env := map[string]string{
				"E2B_API_KEY":        target.Key,
				"E2B_API_URL":        url,
				"E2B_SANDBOX_URL":    url,
				"E2B_VOLUME_API_URL": url,
				"E2B_DOMAIN":         endpoint.Domain,
			}
			if format == "json" {
				return printJSON(cmd, env)
			}
			text, err := formatEnv(env, format)
			if err == nil {
				_, err = io.WriteString(cmd.OutOrStdout(), text)
			}
			return err
		},
	}
	choiceFlag(cmd, &format, "format", "the form to print", "sh", "dotenv", "json")
	return cmd
}

func envTarget(cmd *cobra.Command) (client.Target, datadir.Endpoint, error) {
	if target, remote, err := remoteTarget(cmd); remote {
		// Each sandbox's reply names its real domain. This one only keeps the
		// SDKs' defaults away from the hosted service.
		endpoint := datadir.Endpoint{URL: strings.TrimRight(target.URL, "/"), Domain: "localhost"}
		if err == nil {
			err = checkKey(cmd.Context(), target)
		}
		return target, endpoint, err
	}
	dir, err := dataDir(cmd)
	if err != nil {
		return client.Target{}, datadir.Endpoint{}, err
	}
	for start := time.Now(); ; time.Sleep(25 * time.Millisecond) {
		target, endpoint, err := localTarget(dir)
		if err == nil {
			err = checkKey(cmd.Context(), target)
		}
		wait := launchWait
		if dir.Serving() && client.Status(err) != http.StatusUnauthorized {
			wait = readyWait
		}
		if err == nil || time.Since(start) > wait {
			return target, endpoint, err
		}
	}
}

// checkKey makes sure that the server answers and takes the key.
func checkKey(ctx context.Context, target client.Target) error {
	c, err := client.New(target)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, readyWait, errors.New("the server does not answer; look at its log"))
	defer cancel()
	return client.Done(c.WhoAmI(ctx))
}

func formatEnv(env map[string]string, format string) (string, error) {
	var text strings.Builder
	for _, name := range slices.Sorted(maps.Keys(env)) {
		value := env[name]
		quoted := shellQuote(value)
		if format == "sh" {
			text.WriteString("export ")
		} else if strings.ContainsAny(value, "'\n\r") {
			// Readers of dotenv files agree on single quotes and on no escapes.
			if strings.ContainsAny(value, "\"\\$`\n\r") {
				return "", fmt.Errorf("%s cannot be written in a dotenv file; use --format json", name)
			}
			quoted = `"` + value + `"`
		}
		fmt.Fprintf(&text, "%s=%s\n", name, quoted)
	}
	return text.String(), nil
}
