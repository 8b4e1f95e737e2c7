package ingress

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"regexp"
	"strconv"
	"strings"

	"github.com/spf13/pflag"
	"golang.org/x/net/idna"

	"github.com/hutchbox/hutch/internal/lazyregexp"
)

const (
	localhost          = "localhost"
	defaultMaxRequests = 512
)

// Settings are the operator's choices about names, TLS and caps.
type Settings struct {
	Domain          string
	TLSCert, TLSKey string
	AllowHosts      []string
	MaxRequests     int
}

// Flags sets the defaults and declares a flag for each setting.
func (s *Settings) Flags(fs *pflag.FlagSet) {
	fs.StringVar(&s.Domain, "domain", "", "serve the API at api.`NAME[:PORT]` and previews at <port>-<id>.NAME (default localhost)")
	fs.StringVar(&s.TLSCert, "tls-cert", "", "PEM certificate `FILE` that covers *.<domain> (default: issued by a local CA that hutch makes)")
	fs.StringVar(&s.TLSKey, "tls-key", "", "PEM private key `FILE` for --tls-cert")
	fs.StringSliceVar(&s.AllowHosts, "allow-host", nil, "a further host `NAME` that the API answers to")
	fs.IntVar(&s.MaxRequests, "max-sandbox-requests", defaultMaxRequests, "open requests per sandbox, counted separately for its SDK calls, its previews and its SSH channels")
}

// Place is where the server runs.
type Place struct {
	// Listen is the host and the real port that it listens on.
	Listen string
	// PublicURL is the name that other machines use, if there is one.
	PublicURL string
	// Keys is the directory that keeps the local CA. Without it, and without
	// the operator's certificate, the site has no TLS.
	Keys string
}

// Site is the names that the server answers to, and its certificate.
type Site struct {
	// domain is the parent of preview hosts, and port is how callers reach it.
	domain, port string
	hosts        map[string]bool
	// publicOrigin is the origin of Place.PublicURL.
	publicOrigin string
	maxRequests  int
	tls          *tls.Config
	caFile       string
}

// NewSite checks the settings and loads or makes the certificates.
func NewSite(s Settings, p Place) (*Site, error) {
	if s.MaxRequests < 1 {
		return nil, errors.New("--max-sandbox-requests must be at least 1")
	}
	listenHost, listenPort, err := net.SplitHostPort(p.Listen)
	if err != nil {
		return nil, fmt.Errorf("--listen must be HOST:PORT: %w", err)
	}
	site := &Site{domain: localhost, port: listenPort, maxRequests: s.MaxRequests, hosts: map[string]bool{}}
	if listenHost != "" {
		site.hosts[hostName(listenHost)] = true
	}
	if p.PublicURL != "" {
		public, err := url.Parse(p.PublicURL)
		if err != nil || public.Host == "" {
			return nil, fmt.Errorf("--public-url %q must look like https://hutch.example.com", p.PublicURL)
		}
		site.hosts[hostName(public.Host)] = true
		site.publicOrigin = public.Scheme + "://" + strings.ToLower(public.Host)
		if s.Domain != "" && (public.Port() != "" || public.Scheme == "https") {
			site.port = public.Port()
		}
	}
	if s.Domain != "" {
		name, port, err := parseName(s.Domain)
		if err != nil {
			return nil, fmt.Errorf("--domain %q: %w", s.Domain, err)
		}
		site.domain = name
		if port != "" {
			site.port = port
		}
	}
	for _, parent := range []string{site.domain, localhost} {
		for _, prefix := range []string{"", "api.", "sandbox."} {
			site.hosts[prefix+parent] = true
		}
	}
	for _, host := range s.AllowHosts {
		name, _, err := parseName(host)
		if err != nil {
			return nil, fmt.Errorf("--allow-host %q: %w", host, err)
		}
		site.hosts[name] = true
	}
	if err := site.loadTLS(s, p.Keys); err != nil {
		return nil, err
	}
	return site, nil
}

// Domain is the value for E2B_DOMAIN and for a sandbox's domain field. It has a
// port unless callers reach the server on 443.
func (s *Site) Domain() string {
	if s.port == "" || s.port == "443" {
		return s.domain
	}
	return s.domain + ":" + s.port
}

// CAFile is the PEM certificate that clients must trust to use https. It is
// empty when the operator gave a certificate.
func (s *Site) CAFile() string { return s.caFile }

var validName = lazyregexp.New(`^[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*$`)

// parseName reads NAME[:PORT] as people type it, or paste it from a URL or a
// certificate.
func parseName(text string) (name, port string, err error) {
	name = strings.ToLower(strings.TrimSpace(text))
	name = strings.TrimPrefix(strings.TrimPrefix(name, "https://"), "http://")
	name = strings.TrimPrefix(strings.TrimSuffix(name, "/"), "*.")
	if host, portText, err := net.SplitHostPort(name); err == nil {
		number, err := strconv.ParseUint(portText, 10, 16)
		if err != nil || number == 0 {
			return "", "", errors.New("the port must be a number from 1 to 65535")
		}
		name, port = host, strconv.FormatUint(number, 10)
	}
	name, err = idna.ToASCII(strings.TrimSuffix(name, "."))
	if err != nil || len(name) > 253 || !validName.MatchString(name) || isAddress(name) {
		return "", "", errors.New("give a DNS name such as sandboxes.example.com, not an address or a path")
	}
	return name, port, nil
}

// hostName is a Host header without its port, brackets, capitals or final dot.
func hostName(host string) string {
	if name, _, err := net.SplitHostPort(host); err == nil {
		host = name
	}
	return strings.TrimSuffix(strings.ToLower(strings.Trim(host, "[]")), ".")
}

func isAddress(host string) bool {
	_, err := netip.ParseAddr(host)
	return err == nil
}

// isOwnHost reports whether the control API answers to host. Any address will
// do: a page can rebind only a name, and HTTP/1.0 probes send no host at all.
func (s *Site) isOwnHost(host string) bool {
	return s.hosts[host] || host == "" || isAddress(host)
}

var validLabel = regexp.MustCompile(`^([0-9]+)-([^.]+)$`)

// previewLabel splits a host of the form <port>-<id>.<domain>. Names under
// localhost work whatever the domain is.
func (s *Site) previewLabel(host string) (port, id string, ok bool) {
	label, parent, _ := strings.Cut(host, ".")
	if parent != s.domain && parent != localhost {
		return "", "", false
	}
	match := validLabel.FindStringSubmatch(label)
	if match == nil {
		return "", "", false
	}
	return match[1], match[2], true
}
