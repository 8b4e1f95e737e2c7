package cli

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"unicode"

	"github.com/spf13/cobra"
	"golang.org/x/crypto/ssh"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/datadir"
	"github.com/hutchbox/hutch/internal/lazyregexp"
	"github.com/hutchbox/hutch/internal/sshserver/hostkey"
)

// sshStanza takes the suffix, the proxy's words, the host key and the user. The
// second pattern keeps a host name from breaking out of its quotes.
const sshStanza = `Host *.%[1]s "!*'*"
    ProxyCommand %[2]s -- '%%n'
    User %[4]s
    HostKeyAlias %[1]s
    KnownHostsCommand /usr/bin/env echo %[1]s %[3]s
    UserKnownHostsFile /dev/null
    StrictHostKeyChecking yes
    UpdateHostKeys no
    ForwardAgent no
    ForwardX11 no
    ServerAliveInterval 30
`

var validSuffix = lazyregexp.New(`^[a-z0-9][a-z0-9-]*(\.[a-z0-9][a-z0-9-]*)*$`)

func sshConfigCommand() *cobra.Command {
	var f sshFlags
	cmd := &cobra.Command{
		Use:        "ssh-config",
		SuggestFor: []string{"ssh", "scp", "sftp"},
		Short:      "Print the stanza that lets ssh, scp, rsync and editors reach sandboxes",
		Long: `Print a stanza for ~/.ssh/config. With it, SANDBOX.hutch is a host name for ssh,
scp, sftp, rsync and editors, where SANDBOX is an id, its beginning, or the name
of a hutch run. It pins the server's host key, and needs OpenSSH 8.5 or later.

The stanza holds no API key. For a server that HUTCH_URL names, ssh must have
HUTCH_API_KEY in its environment, unless you give --key-file.`,
		Example: `  hutch ssh-config >> ~/.ssh/config
  ssh "$(hutch create).hutch"
  rsync -a src/ "root@$id.hutch:/srv/"
  HUTCH_URL=https://hutch.example hutch ssh-config --key-file ~/.hutch-key --suffix work`,
		Args:              arguments(0, 0),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if !validSuffix.MatchString(f.suffix) {
				return usagef("--suffix must be lower-case letters, digits, - and dots, as in work.hutch")
			}
			key, words, err := f.pin(cmd)
			if err != nil {
				return err
			}
			proxy, err := f.proxyCommand(words)
			if err != nil {
				return err
			}
			_, err = fmt.Fprintf(cmd.OutOrStdout(), "\n"+sshStanza, f.suffix, proxy, hostkey.Text(key), apiv1.SSHDefaultUser)
			return err
		},
	}
	f.add(cmd)
	return cmd
}

// pin returns the server's host key, and the flags that lead the proxy to that
// server whatever ssh's environment and directory are.
func (f *sshFlags) pin(cmd *cobra.Command) (key ssh.PublicKey, flags []string, err error) {
	target, remote, _ := remoteTarget(cmd)
	if !remote {
		return f.pinLocal(cmd)
	}
	f.url, f.caFile = target.URL, target.CAFile
	c, err := f.remote()
	if err != nil {
		return nil, nil, err
	}
	served, err := client.Decode[apiv1.SSHHostKey](c.GetSSHHostKey(cmd.Context()))
	if err != nil {
		return nil, nil, err
	}
	// Parsing it keeps anything else of the server's out of ssh's configuration.
	if key, _, _, _, err = ssh.ParseAuthorizedKey([]byte(served.PublicKey)); err != nil {
		return nil, nil, fmt.Errorf("%s gave no valid host key: %w", f.url, err)
	}
	flags = []string{"--url", f.url}
	for _, file := range [][2]string{{"--key-file", f.keyFile}, {"--ca-file", f.caFile}} {
		if file[1] != "" {
			path, err := filepath.Abs(file[1])
			if err != nil {
				return nil, nil, err
			}
			flags = append(flags, file[0], path)
		}
	}
	return key, flags, nil
}

// pinLocal needs no server, so that the stanza can be in place before a run.
func (f *sshFlags) pinLocal(cmd *cobra.Command) (ssh.PublicKey, []string, error) {
	switch {
	case f.keyFile != "":
		return nil, nil, usagef("--key-file is for a server that HUTCH_URL names; set that, or leave the flag out")
	case runtime.GOOS != "linux":
		return nil, nil, errors.New("sandboxes run only on Linux; set HUTCH_URL and HUTCH_API_KEY to a server there")
	}
	dir, err := dataDir(cmd)
	if err == nil {
		dir, err = datadir.Open(string(dir))
	}
	if err != nil {
		return nil, nil, err
	}
	signer, err := hostkey.Open(dir.Keys())
	if err != nil {
		return nil, nil, err
	}
	return signer.PublicKey(), []string{"--data", string(dir)}, nil
}

// proxyCommand is written for ssh, which expands % and hands it to a shell.
func (f *sshFlags) proxyCommand(flags []string) (string, error) {
	// A link on the PATH outlasts an upgrade, which its target may not.
	program, err := exec.LookPath(os.Args[0])
	if err == nil {
		program, err = filepath.Abs(program)
	} else {
		program, err = os.Executable()
	}
	if err != nil {
		return "", err
	}
	words := append([]string{program, sshProxyName}, flags...)
	if f.suffix != defaultSSHSuffix {
		words = append(words, "--suffix", f.suffix)
	}
	if f.keepAlive {
		words = append(words, "--keep-alive")
	}
	for i, word := range words {
		if strings.ContainsFunc(word, unicode.IsControl) {
			return "", fmt.Errorf("ssh's configuration cannot hold %q; use a path without control characters", word)
		}
		words[i] = strings.ReplaceAll(shellQuote(word), "%", "%%")
	}
	return strings.Join(words, " "), nil
}
