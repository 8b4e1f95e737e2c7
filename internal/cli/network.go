package cli

import (
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/netpolicy"
	"github.com/hutchbox/hutch/internal/size"
)

// allowPackages, as an entry, stands for this machine's package registries.
const allowPackages = "@packages"

// networkFlags are the boundary's flags, which `create`, `run` and `mcp` share.
type networkFlags struct {
	mode                        string
	allow, secrets, passthrough []string
	maxRequests, maxSecretUses  int64
	maxBytesSent                size.Bytes
	// local is set where the sandbox runs in this process, as this user.
	local bool
}

// add registers the flags. With no default mode, the network is open unless
// something is allowed by name.
func (n *networkFlags) add(cmd *cobra.Command, mode netpolicy.Mode) {
	n.mode = string(mode)
	flags := cmd.Flags()
	choiceFlag(cmd, &n.mode, "egress", "what happens to a host that is not allowed", "closed", "ask", "learn", "open")
	usage := "let it reach `HOST[:PORT]`, *.SUFFIX, a CIDR, or 'GET HOST/PATH/*' (repeatable)"
	if n.local = cmd.Name() == "run" || cmd.Name() == "mcp"; n.local {
		usage += "; also @packages, or this machine's localhost:PORT"
	}
	flags.StringSliceVar(&n.allow, "allow", nil, usage)
	flags.StringArrayVar(&n.secrets, "secret", nil, "`VAR@HOST`: allow HOST and send it the secret, while VAR holds a placeholder (repeatable)")
	flags.StringSliceVar(&n.passthrough, "passthrough", nil, "relay TLS to an allowed `HOST` unread, for a client that pins certificates")
	flags.Int64Var(&n.maxRequests, "max-requests", 0, "allow it `N` outbound requests in all")
	flags.Int64Var(&n.maxSecretUses, "max-secret-uses", 0, "allow it `N` uses of each secret")
	flags.Var(&n.maxBytesSent, "max-bytes-sent", "most that it may send out in all, such as 100m")
	flags.Lookup("max-bytes-sent").DefValue = "0"
}

func (n *networkFlags) credentials() ([]netpolicy.Credential, error) {
	var all []netpolicy.Credential
	for _, text := range n.secrets {
		credential, err := netpolicy.ParseCredential(text)
		if err != nil {
			return nil, usagef("--secret: %v", err)
		}
		all = append(all, credential)
	}
	return all, nil
}

func (n *networkFlags) apply(cmd *cobra.Command, request *apiv1.NewSandbox) error {
	var hosts []string
	for i, entry := range n.allow {
		switch group := strings.ToLower(strings.TrimSpace(entry)); {
		case !strings.HasPrefix(group, "@"):
			hosts = append(hosts, entry)
		case group != allowPackages:
			return usagef("--allow %.40q: the only group is %s", entry, allowPackages)
		case !n.local:
			return usagef("--allow %s reads this machine's settings, so only `hutch run` and `hutch mcp` take it; name the hosts", allowPackages)
		default:
			n.allow[i] = group
		}
	}
	rules, err := netpolicy.ParseRules("--allow", hosts)
	if err != nil {
		return usageError{err}
	}
	for _, rule := range rules {
		if host, _ := rule.Endpoint(); !n.local && host.Name == netpolicy.Localhost {
			return usagef("--allow %s opens a port of this machine only for `hutch run` and `hutch mcp`; a server names one with --egress-host and --egress-allow-private", rule)
		}
	}
	credentials, err := n.credentials()
	if err != nil {
		return err
	}
	mode := netpolicy.Mode(n.mode)
	if mode == "" && len(n.allow) > 0 {
		mode = netpolicy.Closed
	}
	allow := slices.Clone(n.allow)
	for _, credential := range credentials {
		allow = append(allow, credential.Host)
	}
	if mode != "" && len(allow) > 0 {
		request.Network = &apiv1.Network{AllowOut: allow}
	}
	for key, value := range map[string]string{
		"hutch.egress":      string(mode),
		"hutch.secrets":     strings.Join(n.secrets, "\n"),
		"hutch.passthrough": strings.Join(n.passthrough, "\n"),
	} {
		if value != "" {
			request.Metadata[key] = value
		}
	}
	return setAmounts(cmd, request, map[string]int64{
		"max-requests": n.maxRequests, "max-secret-uses": n.maxSecretUses, "max-bytes-sent": int64(n.maxBytesSent),
	})
}

// setAmounts passes on each flag that was given as the option of the same name.
func setAmounts(cmd *cobra.Command, request *apiv1.NewSandbox, amounts map[string]int64) error {
	for name, amount := range amounts {
		if amount > 0 {
			request.Metadata["hutch."+name] = strconv.FormatInt(amount, 10)
		} else if cmd.Flags().Changed(name) {
			return usagef("--%s must be above zero; leave it out for the default", name)
		}
	}
	return nil
}
