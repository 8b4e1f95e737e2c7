package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"
	"unicode"

	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/config"
)

const (
	sshProxyName     = "ssh-proxy"
	defaultSSHSuffix = "hutch"
	maxKeyFile       = 4 << 10
)

// sshFlags are what `ssh-config` writes into the command line of `ssh-proxy`.
type sshFlags struct {
	suffix, keyFile string
	keepAlive       bool
	url, caFile     string
}

func (f *sshFlags) add(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.suffix, "suffix", defaultSSHSuffix, "host names end in this `NAME`; give each server its own")
	cmd.Flags().StringVar(&f.keyFile, "key-file", "", "read a remote server's API key from this `FILE`, not from HUTCH_API_KEY")
	cmd.Flags().BoolVar(&f.keepAlive, "keep-alive", false, "keep a sandbox from timing out while it has a connection")
}

func sshProxyCommand() *cobra.Command {
	var f sshFlags
	cmd := &cobra.Command{
		Use:               sshProxyName + " SANDBOX",
		Short:             "Carry an SSH connection to a sandbox, as ssh's ProxyCommand",
		Long:              "Join standard input and output to a sandbox's SSH server. `hutch ssh-config` sets ssh up to run this.",
		Example:           `  ssh -o ProxyCommand='hutch ssh-proxy %n' "user@$id"`,
		Hidden:            true,
		Args:              arguments(1, 1),
		ValidArgsFunction: complete(sandboxIDs("")),
		RunE: func(cmd *cobra.Command, args []string) error {
			all, err := f.hosts(cmd)
			if err != nil {
				return err
			}
			s, err := findAmong(cmd.Context(), all, strings.TrimSuffix(args[0], "."+f.suffix))
			if err != nil {
				return err
			}
			if f.keepAlive {
				defer keepAlive(cmd.Context(), s.Client, s.id, time.Minute)()
			}
			return s.ProxySSH(cmd.Context(), s.id, s.workdir(), cmd.InOrStdin(), cmd.OutOrStdout())
		},
	}
	f.add(cmd)
	cmd.Flags().StringVar(&f.url, "url", "", "the server's `URL`, in place of HUTCH_URL")
	cmd.Flags().StringVar(&f.caFile, "ca-file", "", "with --url, a `FILE` with a private CA to trust")
	return cmd
}

func (f *sshFlags) hosts(cmd *cobra.Command) ([]host, error) {
	if f.url == "" {
		return hosts(cmd)
	}
	c, err := f.remote()
	return []host{{Client: c}}, err
}

// remote returns a client of the server at f.url.
func (f *sshFlags) remote() (*client.Client, error) {
	key, err := f.key()
	if err != nil {
		return nil, err
	}
	return client.New(client.Target{URL: f.url, Key: key, CAFile: f.caFile})
}

func (f *sshFlags) key() (string, error) {
	const fix = "or write the stanza with `hutch ssh-config --key-file FILE`"
	switch key, other := variable("HUTCH_API_KEY"), cmp.Or(variable("HUTCH_URL"), f.url); {
	case f.keyFile != "":
		return readKeyFile(f.keyFile)
	case key == "":
		return "", errors.New("HUTCH_API_KEY is not set; set it, " + fix)
	case strings.TrimRight(other, "/") != strings.TrimRight(f.url, "/"):
		return "", fmt.Errorf("HUTCH_API_KEY is for the server in HUTCH_URL, and this host is on %s; change them, %s", f.url, fix)
	default:
		return key, nil
	}
}

func readKeyFile(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", fmt.Errorf("cannot read --key-file: %w", err)
	}
	defer file.Close()
	raw, err := io.ReadAll(io.LimitReader(file, maxKeyFile+1))
	if err != nil {
		return "", fmt.Errorf("cannot read --key-file: %w", err)
	}
	key := strings.TrimSpace(config.Decode(raw))
	if key == "" || len(raw) > maxKeyFile || strings.ContainsFunc(key, func(r rune) bool { return r <= ' ' || r >= unicode.MaxASCII }) {
		return "", fmt.Errorf("%s must hold one API key and nothing else; `hutch key create` makes one", path)
	}
	return key, nil
}
