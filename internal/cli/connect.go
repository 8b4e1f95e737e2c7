package cli

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/hutchbox/hutch/internal/auth"
	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/config"
	"github.com/hutchbox/hutch/internal/datadir"
)

// errNoServer is wrapped when the local data directory has no server running.
var errNoServer = errors.New("no server is running")

func noServer(dir datadir.Dir) error {
	return fmt.Errorf("%w on %s; start one with `hutch serve`, or name another with --data or HUTCH_URL", errNoServer, dir)
}

// dataDir returns the local data directory without making it.
func dataDir(cmd *cobra.Command) (datadir.Dir, error) {
	data := cmd.Flags().Lookup("data")
	settings := pflag.NewFlagSet("", pflag.ContinueOnError)
	settings.AddFlag(new(*data))
	if err := config.Load(settings, config.Source{File: configFile(cmd), Partial: true}); err != nil {
		return "", err
	}
	path := data.Value.String()
	if path == "" {
		var err error
		if path, err = datadir.Default(); err != nil {
			return "", err
		}
	}
	path, err := filepath.Abs(path)
	if err != nil {
		return "", err
	}
	if _, err := os.Stat(filepath.Join(path, "FORMAT")); errors.Is(err, fs.ErrPermission) {
		return "", fmt.Errorf("%s belongs to another user; run this as its owner, or set HUTCH_URL and HUTCH_API_KEY", path)
	}
	return datadir.Dir(path), nil
}

func configFile(cmd *cobra.Command) string { return cmd.Flags().Lookup("config").Value.String() }

// remoteTarget returns the server that HUTCH_URL names, unless --data overrides it.
func remoteTarget(cmd *cobra.Command) (target client.Target, ok bool, err error) {
	target = client.Target{URL: variable("HUTCH_URL"), Key: variable("HUTCH_API_KEY"), CAFile: variable("HUTCH_CA_FILE")}
	if target.URL == "" || cmd.Flags().Changed("data") {
		return target, false, nil
	}
	if target.Key == "" {
		err = errors.New("HUTCH_URL is set but HUTCH_API_KEY is not; make a key with `hutch key create` on the server's machine")
	}
	return target, true, err
}

func variable(name string) string { return strings.TrimSpace(os.Getenv(name)) }

// localTarget returns the server that is running on dir.
func localTarget(dir datadir.Dir) (client.Target, datadir.Endpoint, error) {
	endpoint, err := dir.ReadEndpoint()
	if errors.Is(err, datadir.ErrNoEndpoint) || !dir.Serving() {
		err = noServer(dir)
	}
	if err != nil {
		return client.Target{}, endpoint, err
	}
	target := client.Target{URL: endpoint.URL, CAFile: endpoint.CAFile, Check: func() error {
		// Once the server has gone, anyone may take its port and would get the key.
		if !dir.Serving() {
			return errNoServer
		}
		return nil
	}}
	// With HUTCH_URL, the key in the environment is another server's.
	if target.Key = variable("HUTCH_API_KEY"); target.Key == "" || variable("HUTCH_URL") != "" {
		target.Key, err = auth.ReadLocalKey(dir)
	}
	return target, endpoint, err
}

// connect returns a client of the server.
func connect(cmd *cobra.Command) (*client.Client, error) {
	target, remote, err := remoteTarget(cmd)
	if !remote {
		var dir datadir.Dir
		if dir, err = dataDir(cmd); err == nil {
			target, _, err = localTarget(dir)
		}
	}
	if err != nil {
		return nil, err
	}
	return client.New(target)
}

// onServer adapts the body of a command that needs only the server.
func onServer(run func(cmd *cobra.Command, c *client.Client, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		c, err := connect(cmd)
		if err != nil {
			return err
		}
		return run(cmd, c, args)
	}
}

// A host is something that has sandboxes: the server, or a `hutch run`.
type host struct {
	*client.Client
	run bool
	// name is a run's.
	name string
}

func runClient(socket, key string) (*client.Client, error) {
	return client.New(client.Target{URL: "http://localhost", Socket: socket, Key: key})
}

// hosts returns the server, if it is running, and then each local run. It fails
// if there is neither.
func hosts(cmd *cobra.Command) ([]host, error) {
	server, serverErr := connect(cmd)
	if serverErr != nil && !errors.Is(serverErr, errNoServer) {
		return nil, serverErr
	}
	var all []host
	if serverErr == nil {
		all = append(all, host{Client: server})
		// A key in the environment confines the command to that key's project.
		if variable("HUTCH_API_KEY") != "" && !cmd.Flags().Changed("data") {
			return all, nil
		}
	}
	dir, err := dataDir(cmd)
	if err != nil {
		return nil, err
	}
	runs, err := dir.LiveRuns()
	if err != nil {
		return nil, err
	}
	for _, run := range runs {
		c, err := runClient(run.Socket, run.Key)
		if err != nil {
			return nil, err
		}
		all = append(all, host{Client: c, run: true, name: run.Name})
	}
	if len(all) == 0 {
		return nil, serverErr
	}
	return all, nil
}

// gone reports that err only means that a run has ended since it was listed.
func (h host) gone(err error) bool { return h.run && errors.Is(err, client.ErrUnreachable) }
