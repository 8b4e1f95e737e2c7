package cli

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/egress"
	"github.com/hutchbox/hutch/internal/netpolicy"
	"github.com/hutchbox/hutch/internal/packages"
	"github.com/hutchbox/hutch/internal/template"
	"github.com/hutchbox/hutch/internal/workspace"
)

// openNetwork finishes the plan's network, once all else has added to it and
// the template is settled.
func (r *runner) openNetwork(cmd *cobra.Command, p *runPlan) error {
	if netpolicy.Mode(r.network.mode) == netpolicy.Ask {
		p.note("a request to a host that is not allowed will wait; answer with `hutch approve --watch` in another terminal")
	}
	p.allow()
	allowed := &p.request.Network.AllowOut
	if slices.Contains(*allowed, allowPackages) {
		*allowed = slices.DeleteFunc(*allowed, func(entry string) bool { return entry == allowPackages })
		repository, err := r.repository()
		if err != nil {
			return err
		}
		p.openPackages(packages.Find(cmd.Context(), os.Environ(), repository), r.template == template.Host)
	}
	return p.openHostPorts()
}

// repository is the folder whose files have no say in the policy, workspace or not.
func (r *runner) repository() (string, error) {
	data, err := r.settings.OpenData()
	if err != nil {
		return "", err
	}
	here, _ := currentFolder()
	root, _ := workspace.FindRoot(data, cmp.Or(here, "/")) // there is none in the home directory or a system folder
	return root, nil
}

func (p *runPlan) openSite(site egress.Site) {
	p.options.Settings.Egress.Sites = append(p.options.Settings.Egress.Sites, site)
}

// openHostPorts makes each allowed port of localhost mean this machine's.
func (p *runPlan) openHostPorts() error {
	rules, err := netpolicy.ParseRules("--allow", p.request.Network.AllowOut)
	if err != nil {
		return usageError{err}
	}
	for _, rule := range rules {
		switch host, port := rule.Endpoint(); {
		case host.IsLoopback() && port != 0:
			p.openSite(egress.Site{Host: host, Port: port})
		case host.Name == netpolicy.Localhost:
			return usagef("--allow %s: name the one port of this machine to open, as in localhost:5432", rule)
		}
	}
	return nil
}

func (p *runPlan) openPackages(access packages.Access, hostSystem bool) {
	var tools []string
	hosts := map[string][]string{}
	for _, registry := range access.Registries {
		p.allow(registry.Entry())
		p.openSite(egress.Site{Host: registry.Host, Port: registry.Port, Roots: registry.Roots, Public: !registry.Configured})
		name := netpolicy.Target{Host: registry.Host, Port: registry.Port}.Entry()
		if hosts[registry.Tool] == nil {
			tools = append(tools, registry.Tool)
		}
		if !slices.Contains(hosts[registry.Tool], name) {
			hosts[registry.Tool] = append(hosts[registry.Tool], name)
		}
	}
	p.allow(access.Queries...)
	p.request.Network.Rules = map[string][]apiv1.NetworkRule{}
	for i, token := range access.Tokens {
		name := fmt.Sprintf("hutch-packages-%d", i+1)
		p.options.Secrets[name] = string(token.Value)
		header := strings.TrimSpace(token.Scheme + " ${e2b.secrets." + name + "}")
		p.request.Network.Rules[token.Scope] = []apiv1.NetworkRule{{Transform: apiv1.Transform{Headers: map[string]string{"Authorization": header}}}}
	}
	for name, value := range access.Env {
		p.setEnv(name, value)
	}
	if hostSystem {
		maps.Copy(access.Files, access.SystemFiles)
	}
	for name, content := range access.Files {
		p.addFile(name, content, 0o644)
	}
	for i, tool := range tools {
		tools[i] = fmt.Sprintf("%s (%s)", strings.Join(hosts[tool], ", "), tool)
	}
	if len(tools) == 0 {
		p.note("%s opens nothing: no npm, pip, go, cargo or apt is installed or set up here", allowPackages)
	} else {
		p.note("%s can read from %s", allowPackages, strings.Join(tools, "; "))
	}
	for _, note := range access.Notes {
		p.note("%s: %s", allowPackages, note)
	}
}
