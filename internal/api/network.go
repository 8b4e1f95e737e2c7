package api

import (
	"maps"
	"math"
	"slices"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/ingress"
	"github.com/hutchbox/hutch/internal/netpolicy"
	"github.com/hutchbox/hutch/internal/sandbox"
)

// masked stands in replies for the value of a header that the gateway sets.
const masked = "[redacted]"

// applyNetwork fills in req's egress, which the gateway checks, and its ingress.
func applyNetwork(req *sandbox.CreateRequest, n *apiv1.Network, allowInternet *bool) (err error) {
	if n == nil {
		n = &apiv1.Network{}
	}
	req.Egress, err = replaceEgress(netpolicy.Spec{}, apiv1.NetworkUpdate{
		AllowOut: n.AllowOut, DenyOut: n.DenyOut, DNSServers: n.DNSServers,
		Rules: n.Rules, EgressProxy: n.EgressProxy, AllowInternetAccess: allowInternet,
	})
	if err != nil {
		return err
	}
	req.Ingress = sandbox.Ingress{Private: isFalse(n.AllowPublicTraffic), MaskHost: n.MaskRequestHost}
	for _, port := range n.HTTPSPorts {
		if port < 1 || port > math.MaxUint16 {
			return invalid("network.httpsPorts has %d; a port is from 1 to %d", port, math.MaxUint16)
		}
		req.Ingress.HTTPSPorts = append(req.Ingress.HTTPSPorts, uint16(port))
	}
	return ingress.Check(req.Ingress)
}

// replaceEgress returns what n states. Only the options, which n has no way to
// state, and the values that n gives as masked, carry over from old.
func replaceEgress(old netpolicy.Spec, n apiv1.NetworkUpdate) (netpolicy.Spec, error) {
	spec := netpolicy.Spec{
		AllowOut: n.AllowOut, DenyOut: n.DenyOut, AllowInternet: n.AllowInternetAccess, DNSServers: n.DNSServers,
		Options: old.Options,
	}
	if p := n.EgressProxy; p != nil {
		spec.Proxy = &netpolicy.Proxy{
			Address: p.Address, Username: p.Username, Password: netpolicy.Sensitive(p.Password),
			TLS: netpolicy.ProxyTLS{Enabled: p.TLS.Enabled, ServerName: p.TLS.ServerName, CACert: p.TLS.CaCert},
		}
	}
	if len(n.Rules) > 0 {
		spec.Rules = map[string][]netpolicy.HostRule{}
	}
	for _, host := range slices.Sorted(maps.Keys(n.Rules)) {
		spec.Rules[host] = make([]netpolicy.HostRule, len(n.Rules[host]))
		for i, rule := range n.Rules[host] {
			headers := map[string]netpolicy.Sensitive{}
			for name, value := range rule.Transform.Headers {
				if headers[name] = netpolicy.Sensitive(value); value != masked {
					continue
				}
				var had bool
				if i < len(old.Rules[host]) {
					headers[name], had = old.Rules[host][i].Headers[name]
				}
				if !had {
					return spec, invalid("the header %.64q for %.253q has the value %s, which only stands for one in a reply; give the real one", name, host, masked)
				}
			}
			spec.Rules[host][i].Headers = headers
		}
	}
	return spec, nil
}

// maskedNetwork is a sandbox's configuration without header values or password.
func maskedNetwork(config sandbox.Config) *apiv1.Network {
	spec, in := config.Egress, config.Ingress
	n := &apiv1.Network{
		AllowOut: spec.AllowOut, DenyOut: spec.DenyOut, DNSServers: spec.DNSServers,
		Rules:              map[string][]apiv1.NetworkRule{},
		AllowPublicTraffic: new(!in.Private), MaskRequestHost: in.MaskHost,
		HTTPSPorts: convert(in.HTTPSPorts, func(port uint16) int { return int(port) }),
	}
	if p := spec.Proxy; p != nil {
		n.EgressProxy = &apiv1.EgressProxy{
			Address: p.Address, Username: p.Username,
			TLS: apiv1.ProxyTLS{Enabled: p.TLS.Enabled, ServerName: p.TLS.ServerName, CaCert: p.TLS.CACert},
		}
	}
	for host, rules := range spec.Rules {
		n.Rules[host] = convert(rules, func(rule netpolicy.HostRule) apiv1.NetworkRule {
			headers := map[string]string{}
			for name := range rule.Headers {
				headers[name] = masked
			}
			return apiv1.NetworkRule{Transform: apiv1.Transform{Headers: headers}}
		})
	}
	return n
}

func (s *server) updateNetwork(c *call) (reply, error) {
	body, err := decode[apiv1.NetworkUpdate](c)
	if err != nil {
		return reply{}, err
	}
	return noContent, s.Sandboxes.UpdateEgress(c.ctx, c.key.Project, c.sandboxID(), func(old netpolicy.Spec) (netpolicy.Spec, error) {
		return replaceEgress(old, body)
	})
}
