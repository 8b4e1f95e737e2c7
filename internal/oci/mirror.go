package oci

import (
	"fmt"
	"net/http"
	"net/url"
	"path"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
)

// Mirrors holds, by a registry's host, the server that stands in for it.
type Mirrors map[string]*url.URL

// ParseMirrors reads entries of the form [REGISTRY=]URL. The default registry is Docker Hub.
func ParseMirrors(entries []string) (Mirrors, error) {
	mirrors := Mirrors{}
	for i, entry := range entries {
		host, address, named := strings.Cut(entry, "=")
		if !named {
			host, address = "", entry
		}
		registry, hostErr := name.NewRegistry(host)
		u, err := url.Parse(strings.TrimSuffix(address, "/"))
		if err != nil || hostErr != nil || u.Scheme != "http" && u.Scheme != "https" || u.Host == "" || u.User != nil || u.RawQuery != "" ||
			u.Path != "" && !validRepository.MatchString(u.Path[1:]) {
			return nil, fmt.Errorf("entry %d must be [REGISTRY=]http[s]://HOST[/PREFIX], with any password in Docker's configuration", i+1)
		}
		mirrors[registry.RegistryStr()] = u
	}
	return mirrors, nil
}

// onMirror returns the name that a mirror has for a repository.
func onMirror(mirror *url.URL, repository name.Repository) (name.Repository, error) {
	var options []name.Option
	if mirror.Scheme == "http" {
		options = append(options, name.Insecure)
	}
	registry, err := name.NewRegistry(mirror.Host, options...)
	return registry.Repo(strings.TrimPrefix(path.Join(mirror.Path, repository.RepositoryStr()), "/")), err
}

// mirrorTransport trusts the mirror's own address, and none that it redirects to.
type mirrorTransport struct {
	mirror       *url.URL
	direct, rest http.RoundTripper
}

func (m mirrorTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.URL.Host != m.mirror.Host {
		return m.rest.RoundTrip(r)
	}
	// The library tries both schemes on some addresses.
	r = r.Clone(r.Context())
	r.URL.Scheme = m.mirror.Scheme
	return m.direct.RoundTrip(r)
}
