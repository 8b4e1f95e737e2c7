package egress

import (
	"crypto/x509"
	"slices"
	"sync"

	"github.com/hutchbox/hutch/internal/netpolicy"
)

// Site is a server that the operator chose. It may be on this machine or its
// own network, and a sandbox's policy must still allow it. One on loopback is
// reached at the same port of the gateway's address.
type Site struct {
	netpolicy.Host
	Port uint16
	// Roots is PEM, trusted beside the system's for this site alone.
	Roots []byte
	// Public keeps the ban on private addresses, for a site that only adds roots.
	Public bool
}

func (s Settings) siteEntries() (entries []string) {
	for _, site := range s.Sites {
		if !site.Public {
			entries = append(entries, site.WithPort(site.Port))
		}
	}
	return entries
}

// withSites keeps the sites on loopback away from the resolver and the proxy.
func (s Settings) withSites() Settings {
	for _, site := range s.Sites {
		if site.IsLoopback() {
			s.NoProxy = append(slices.Clip(s.NoProxy), site.WithPort(site.Port))
		}
	}
	if slices.ContainsFunc(s.Sites, func(site Site) bool { return site.Name == netpolicy.Localhost }) {
		s.Hosts = append(slices.Clip(s.Hosts), "localhost=127.0.0.1", "localhost=::1")
	}
	return s
}

// sites is what the gateway looks up about them. It never changes.
type sites struct {
	// loopback says, by port, what a connection is for if it names no host.
	loopback map[uint16]netpolicy.Host
	roots    map[netpolicy.Target]func() *x509.CertPool
	usual    *x509.CertPool
}

// newSites takes the usual roots, which are nil for the system's.
func newSites(list []Site, usual *x509.CertPool) sites {
	s := sites{loopback: map[uint16]netpolicy.Host{}, roots: map[netpolicy.Target]func() *x509.CertPool{}, usual: usual}
	extra := map[netpolicy.Target][]byte{}
	for _, site := range list {
		if site.IsLoopback() && !s.loopback[site.Port].Addr.IsValid() {
			s.loopback[site.Port] = site.Host
		}
		if t := (netpolicy.Target{Host: site.Host, Port: site.Port, Protocol: netpolicy.HTTPS}); len(site.Roots) > 0 {
			extra[t] = slices.Concat(extra[t], site.Roots, []byte("\n"))
		}
	}
	for t, pem := range extra {
		s.roots[t] = sync.OnceValue(func() *x509.CertPool {
			pool := x509.NewCertPool()
			if usual != nil {
				pool = usual.Clone()
			} else if system, err := x509.SystemCertPool(); err == nil {
				pool = system
			}
			pool.AppendCertsFromPEM(pem)
			return pool
		})
	}
	return s
}

func (s sites) rootsFor(t netpolicy.Target) *x509.CertPool {
	if roots := s.roots[t.Connection()]; roots != nil {
		return roots()
	}
	return s.usual
}
