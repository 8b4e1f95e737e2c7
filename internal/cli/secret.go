package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/config"
)

const maxSecretInput = 1 << 20

func secretCommand() *cobra.Command {
	cmd := group("secret", "Keep credentials that act for sandboxes without entering them",
		secretSetCommand(),
		listingCommand("List secrets, without their values", "NAME VERSION UPDATED METADATA", listSecrets, func(s apiv1.Secret) []string {
			return []string{s.Name, strconv.Itoa(s.CurrentVersion), whenText(s.UpdatedAt), pairsText(s.Metadata)}
		}),
		removeCommand("SECRET", "Delete secrets", secretNames, func(ctx context.Context, c *client.Client, name string) error {
			return client.Done(c.DeleteSecret(ctx, name))
		}),
	)
	cmd.Example = `  hutch secret set API_KEY                 # asks for the value
  hutch secret set API_KEY < key.txt
  hutch create --secret API_KEY@api.example.com`
	return cmd
}

func secretSetCommand() *cobra.Command {
	var metadata pairs
	var fromEnv string
	cmd := withJSON(&cobra.Command{
		Use:     "set NAME",
		Aliases: []string{"create"},
		Short:   "Store a secret, or a new value for one",
		Long: `Store a secret, or a new value for one. The value comes from standard input, less
its final line end, or from --from-env. It is never an argument, which other users
and your shell's history would see.`,
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) > 1 || (len(args) == 1 && strings.Contains(args[0], "=")) {
				return usagef("a secret's value is never an argument; pipe it in, or leave it out to be asked")
			}
			return arguments(1, 1)(cmd, args)
		},
		ValidArgsFunction: complete(secretNames),
		RunE: onServer(func(cmd *cobra.Command, c *client.Client, args []string) error {
			value, err := readSecret(cmd, fromEnv)
			if err != nil {
				return err
			}
			ctx, name := cmd.Context(), args[0]
			stored, err := client.Decode[apiv1.Secret](c.UpdateSecret(ctx, name, apiv1.SecretUpdate{Value: value, Metadata: metadata}))
			if client.Status(err) == http.StatusNotFound {
				stored, err = client.Decode[apiv1.Secret](c.CreateSecret(ctx, apiv1.NewSecret{Name: name, Value: value, Metadata: metadata}))
			}
			if err != nil {
				return err
			}
			return printMade(cmd, stored.Name, stored)
		}),
	})
	cmd.Flags().StringVar(&fromEnv, "from-env", "", "take the value from this `VARIABLE`")
	cmd.Flags().VarP(&metadata, "metadata", "m", "label it with `KEY=VALUE` (repeatable)")
	return cmd
}

func readSecret(cmd *cobra.Command, fromEnv string) (string, error) {
	var raw []byte
	var err error
	switch {
	case fromEnv != "":
		if raw = []byte(os.Getenv(fromEnv)); len(raw) == 0 {
			return "", fmt.Errorf("%s is not set here; export it first", fromEnv)
		}
	case isTerminal(os.Stdin):
		raw, err = askHidden(cmd, "Value (not shown): ")
	default:
		raw, err = io.ReadAll(io.LimitReader(cmd.InOrStdin(), maxSecretInput+1))
	}
	value := strings.TrimRight(config.Decode(raw), "\n")
	switch {
	case err != nil:
		return "", err
	case value == "":
		return "", errors.New("the value is empty; pipe it in, or use --from-env")
	case len(raw) > maxSecretInput || strings.ContainsRune(value, '\ufffd'):
		return "", errors.New("the value is not a short piece of text, so no request header could carry it; check what you piped in")
	}
	return value, nil
}

func listSecrets(ctx context.Context, c *client.Client) ([]apiv1.Secret, error) {
	return client.Pages[apiv1.Secret](func(token *string) (*http.Response, error) {
		return c.ListSecrets(ctx, &apiv1.ListSecretsParams{NextToken: token})
	})
}
