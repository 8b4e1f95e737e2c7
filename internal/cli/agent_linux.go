package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/agent"
	"github.com/hutchbox/hutch/internal/api"
	"github.com/hutchbox/hutch/internal/config"
	"github.com/hutchbox/hutch/internal/egress"
	"github.com/hutchbox/hutch/internal/netpolicy"
	"github.com/hutchbox/hutch/internal/sandbox"
	"github.com/hutchbox/hutch/internal/server"
	"github.com/hutchbox/hutch/internal/skeleton"
)

// noAgent is the --agent that turns profiles off.
const noAgent = "none"

// profileDir holds the user's own profiles.
func profileDir() string {
	if file := config.DefaultFile(); file != "" {
		return filepath.Join(filepath.Dir(file), "agents")
	}
	return ""
}

// findProfile returns the one that --agent or else the command names, or nil.
func findProfile(name, command string) (*agent.Profile, error) {
	if name == noAgent {
		return nil, nil
	}
	profile, err := agent.Load(profileDir(), cmp.Or(name, path.Base(command)))
	switch {
	case !errors.Is(err, agent.ErrNoProfile):
		return profile, err
	case name == "":
		return nil, nil
	}
	return nil, usagef("%v; choose from %s, or write %s", err, strings.Join(agent.Names(profileDir()), ", "), filepath.Join(profileDir(), "NAME.toml"))
}

// addAgent adds what the profile's agent needs. Call settle before hutch exits.
func (r *runner) addAgent(ctx context.Context, p *runPlan, profile *agent.Profile, workspaceRoot string) (settle func(), err error) {
	given := map[string]string{}
	maps.Copy(given, r.machine.env.pairs)
	secrets, _ := r.network.credentials() // plan has checked them
	for _, c := range secrets {
		given[c.Env] = ""
	}
	home, _ := os.UserHomeDir()
	setup, err := profile.Prepare(agent.Host{
		Home: home, GuestHome: skeleton.Home, Folder: cmp.Or(workspaceRoot, r.dir, skeleton.Home), Given: given,
		Getenv: func(name string) string { return cmp.Or(given[name], os.Getenv(name)) },
		Stored: func(name string) bool { return server.HasSecret(ctx, p.options.Settings, strings.ToLower(name)) },
		Client: renewalClient(p.options.Settings.Egress.Proxy),
	})
	if err != nil {
		return nil, err
	}
	// Every template and user gets one home, so that mounts can name it.
	p.home = skeleton.Home
	p.setEnv("HOME", p.home)
	for name, value := range setup.Env {
		p.setEnv(name, value)
	}
	for name, file := range setup.Files {
		p.addFile("~/"+name, file.Content, file.Mode)
	}
	p.allow(setup.Allow...)
	p.notes = append(p.notes, setup.Notes...)
	if setup.Held != "" {
		p.request.Metadata[api.HoldsLabel] = setup.Held
		p.note("%s cannot keep its login on the host, so the sandbox holds a copy of %s; an API key would stay outside", profile.Name, setup.Held)
	}
	settle = func() {}
	if key := setup.Key; key != nil {
		p.injectKey(key)
		p.note("%s signs in with %s, which stays outside the sandbox", profile.Name, key.Source)
		settle = key.Settle
	}
	p.openAPI(setup.API)
	return settle, p.keepHistory(profile, workspaceRoot)
}

func (p *runPlan) injectKey(key *agent.Key) {
	secret := strings.ToLower(key.Variable)
	for _, request := range key.Requests {
		p.inject(netpolicy.Credential{Env: key.Variable, Secret: secret, Host: request}, "")
	}
	if key.Value != nil {
		p.options.SecretSources = map[string]func(context.Context) (string, error){secret: key.Value}
	}
	p.commandEnv[key.Variable] = key.Placeholder
}

// openAPI lifts the ban on private addresses for a model server that the user
// named, such as their company's gateway.
func (p *runPlan) openAPI(base *url.URL) {
	if base == nil {
		return
	}
	port := cmp.Or(base.Port(), map[string]string{"http": "80", "https": "443"}[base.Scheme])
	rule, err := netpolicy.ParseRule(strings.TrimSuffix(base.Host, ":"+port) + ":" + port)
	if host, port := rule.Endpoint(); err == nil && !host.IsLoopback() {
		p.openSite(egress.Site{Host: host, Port: port})
	}
}

func (p *runPlan) keepHistory(profile *agent.Profile, workspaceRoot string) error {
	if workspaceRoot == "" {
		return nil
	}
	data, err := p.options.Settings.OpenData()
	if err != nil {
		return err
	}
	for _, name := range profile.History {
		volume, err := agent.HistoryOf(data, workspaceRoot).Volume(profile.Name, name)
		if err != nil {
			return fmt.Errorf("making a folder for %s's history: %w", profile.Name, err)
		}
		p.share(path.Join(p.home, name), sandbox.Share{Source: volume, MaxBytes: agent.MaxHistoryBytes, MaxFiles: agent.MaxHistoryFiles})
	}
	return nil
}

// renewalClient goes by the gateway's proxy, or else by the usual variables.
func renewalClient(proxy string) *http.Client {
	transport := &http.Transport{Proxy: http.ProxyFromEnvironment, DisableKeepAlives: true}
	if address, err := url.Parse(proxy); err == nil && proxy != "" {
		transport.Proxy = http.ProxyURL(address)
	}
	return &http.Client{Transport: transport}
}

func agentNames(*cobra.Command, []string, string) ([]string, cobra.ShellCompDirective) {
	return agent.Names(profileDir()), cobra.ShellCompDirectiveNoFileComp
}

func agentCommand() *cobra.Command {
	cmd := group("agent", "See the agent profiles of hutch run, and drop their history", agentListCommand(), agentShowCommand(), agentForgetCommand())
	cmd.Example = `  hutch agent ls
  hutch agent show claude     # a start for ~/.config/hutch/agents/NAME.toml
  hutch agent forget          # this repository's conversations`
	return cmd
}

func agentListCommand() *cobra.Command {
	type listed struct {
		Name    string `json:"name"`
		About   string `json:"about"`
		BuiltIn bool   `json:"builtIn"`
		File    string `json:"file,omitempty"`
	}
	return withJSON(&cobra.Command{
		Use:               "ls",
		Aliases:           []string{"list"},
		Short:             "List the profiles, and check your own",
		Args:              arguments(0, 0),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			var all []listed
			for _, name := range agent.Names(profileDir()) {
				p, err := agent.Load(profileDir(), name)
				if err != nil {
					return err
				}
				all = append(all, listed{p.Name, p.About, p.BuiltIn, p.File})
			}
			return printList(cmd, all, "NAME AGENT FROM", func(p listed) []string {
				from := []string{"built in", p.File}
				if !p.BuiltIn {
					from = from[1:]
				}
				return []string{p.Name, p.About, strings.Join(slices.DeleteFunc(from, func(s string) bool { return s == "" }), ", then ")}
			})
		},
	})
}

func agentShowCommand() *cobra.Command {
	return &cobra.Command{
		Use:               "show NAME",
		Short:             "Print a built-in profile",
		Args:              arguments(1, 1),
		ValidArgsFunction: agentNames,
		RunE: func(cmd *cobra.Command, args []string) error {
			text := agent.BuiltInText(args[0])
			if text == nil {
				return usagef("no profile named %q is built in; choose from %s", args[0], strings.Join(agent.Names(""), ", "))
			}
			_, err := cmd.OutOrStdout().Write(text)
			return err
		},
	}
}

func agentForgetCommand() *cobra.Command {
	return &cobra.Command{
		Use:               "forget [NAME]",
		Short:             "Delete the conversations that runs have had in this repository",
		Args:              arguments(0, 1),
		ValidArgsFunction: agentNames,
		RunE: func(cmd *cobra.Command, args []string) error {
			_, data, root, err := findRepository(cmd)
			if err != nil {
				return err
			}
			found, err := agent.HistoryOf(data, root).Forget(append(args, "")[0])
			if !found {
				notef(cmd, "there is no such history for %s", root)
			}
			return err
		},
	}
}
