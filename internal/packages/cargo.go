package packages

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/pelletier/go-toml/v2"
)

const (
	cargoUsual   = "crates-io"
	sparsePrefix = "sparse+"
	// indexTimeout bounds asking an index where its downloads are.
	indexTimeout = 5 * time.Second
)

// cargoConfig is the part of cargo's settings that is about registries.
type cargoConfig struct {
	Registries map[string]cargoRegistry `toml:"registries,omitempty"`
	Source     map[string]cargoSource   `toml:"source,omitempty"`
	HTTP       struct {
		CAInfo string `toml:"cainfo,omitempty"`
	} `toml:"http,omitempty"`
	Registry map[string]any `toml:"registry,omitempty"`
}

type cargoRegistry struct {
	Index string `toml:"index,omitempty"`
	Token string `toml:"token,omitempty"`
}

type cargoSource struct {
	Registry    string `toml:"registry,omitempty"`
	ReplaceWith string `toml:"replace-with,omitempty"`
}

func (f *finder) cargo(ctx context.Context) {
	home := cmp.Or(f.env["CARGO_HOME"], f.home(".cargo"), os.DevNull)
	config := f.cargoSettings(home)
	f.trust(cmp.Or(f.env["CARGO_HTTP_CAINFO"], config.HTTP.CAInfo))
	carried := cargoConfig{Registries: map[string]cargoRegistry{}, Source: map[string]cargoSource{}}
	for _, name := range slices.Sorted(maps.Keys(config.Registries)) {
		r := config.Registries[name]
		if r.Index = f.cargoIndex(ctx, home, r.Index, r.Token, true); r.Index == "" {
			continue
		}
		if r.Token != "" {
			// cargo does not ask a private index at all unless it has some token.
			r.Token, carried.Registry = "hutch-placeholder", map[string]any{"global-credential-providers": []string{"cargo:token"}}
		}
		carried.Registries[name] = r
	}
	for _, name := range slices.Sorted(maps.Keys(config.Source)) {
		if name == cargoUsual {
			continue
		}
		if index := f.cargoIndex(ctx, home, config.Source[name].Registry, "", true); index != "" {
			carried.Source[name] = cargoSource{Registry: index}
		}
	}
	for name := range config.Source {
		last := config.lastSource(name)
		if source := carried.Source[name]; last != name && carried.has(last) && (source.Registry != "" || name == cargoUsual) {
			carried.Source[name] = cargoSource{Registry: source.Registry, ReplaceWith: last}
		}
	}
	if carried.Source[cargoUsual].ReplaceWith == "" {
		f.cargoIndex(ctx, home, f.cargoDefault(ctx), "", false)
	}
	if text, err := toml.Marshal(carried); err == nil && len(carried.Registries)+len(carried.Source) > 0 {
		// cargo looks in each folder above a project, whoever runs it.
		f.Files["/.cargo/config.toml"] = text
	}
}

func (c cargoConfig) has(name string) bool {
	return c.Source[name].Registry != "" || c.Registries[name].Index != ""
}

// lastSource follows replace-with, and gives up on a loop.
func (c cargoConfig) lastSource(name string) string {
	for range len(c.Source) {
		name = cmp.Or(c.Source[name].ReplaceWith, name)
	}
	return name
}

func (f *finder) cargoSettings(home string) cargoConfig {
	all := cargoConfig{Registries: map[string]cargoRegistry{}, Source: map[string]cargoSource{}}
	for _, path := range []string{filepath.Join(f.system, ".cargo/config"), filepath.Join(home, "config"), filepath.Join(home, "credentials")} {
		text := f.text(path)
		if text == "" {
			path += ".toml"
			text = f.text(path)
		}
		var file cargoConfig
		if err := toml.Unmarshal([]byte(text), &file); err != nil {
			f.note("did not read %s, which cargo could not either", path) // the error may quote a token
			continue
		}
		for name, r := range file.Registries {
			all.setRegistry(name, r)
		}
		maps.Copy(all.Source, file.Source)
		if ca := file.HTTP.CAInfo; filepath.IsAbs(ca) {
			all.HTTP.CAInfo = ca
		} else if ca != "" {
			all.HTTP.CAInfo = filepath.Join(path, "../..", ca)
		}
	}
	for variable, value := range f.env {
		match := cargoVariable.FindStringSubmatch(variable)
		if match == nil {
			continue
		}
		name := strings.ToLower(strings.ReplaceAll(match[1], "_", "-"))
		for known := range all.Registries {
			if strings.EqualFold(strings.ReplaceAll(known, "_", "-"), name) {
				name = known
			}
		}
		if match[2] == "INDEX" {
			all.setRegistry(name, cargoRegistry{Index: value})
		} else {
			all.setRegistry(name, cargoRegistry{Token: value})
		}
	}
	return all
}

var cargoVariable = regexp.MustCompile(`^CARGO_REGISTRIES_(.+)_(INDEX|TOKEN)$`)

func (c cargoConfig) setRegistry(name string, r cargoRegistry) {
	old := c.Registries[name]
	c.Registries[name] = cargoRegistry{Index: cmp.Or(r.Index, old.Index), Token: cmp.Or(r.Token, old.Token)}
}

// cargoIndex opens an index and its downloads, and returns it less any login.
func (f *finder) cargoIndex(ctx context.Context, home, index, token string, configured bool) string {
	if index == "" {
		return ""
	}
	location, sparse := strings.CutPrefix(index, sparsePrefix)
	a, ok := f.address("index", location)
	if !ok {
		return ""
	}
	f.open(a, configured)
	if !sparse {
		f.authorize(a, a.path, a.login)
		f.query(a, "/git-upload-pack", a.login)
		return a.public
	}
	if token != "" {
		a.login = login{value: token}
		if scheme, value, ok := strings.Cut(token, " "); ok && (scheme == "Bearer" || scheme == "Basic") {
			a.login = login{scheme, value}
		}
	}
	f.authorize(a, a.path, a.login)
	template, err := f.cargoDownloads(ctx, home, a)
	template, _, _ = strings.Cut(template, "{")
	switch files, ok := parseAddress(template); {
	case err != nil:
		f.note("%s did not say where its downloads are (%v), so only its own host is open", a.Host, err)
		f.authorize(a, strings.TrimSuffix(a.path, "/index"), a.login)
	case ok && files.origin() == a.origin():
		f.authorize(a, files.path, a.login)
	case ok && (!files.IsLoopback() || a.IsLoopback()):
		f.open(files, configured && files.Host == a.Host)
	}
	return sparsePrefix + a.public
}

// cargoDownloads returns the "dl" of an index's config.json. cargo's own copy
// is filed by host alone, so an index with a login is always asked.
func (f *finder) cargoDownloads(ctx context.Context, home string, a address) (string, error) {
	var config struct {
		Downloads string `json:"dl"`
	}
	entries, _ := os.ReadDir(filepath.Join(home, "registry/index"))
	for _, entry := range entries {
		if at := strings.LastIndexByte(entry.Name(), '-'); at > 0 && entry.Name()[:at] == a.String() && a.login.value == "" && a.path == "" {
			if json.Unmarshal(f.bytes(filepath.Join(home, "registry/index", entry.Name(), "config.json")), &config) == nil {
				return config.Downloads, nil
			}
		}
	}
	ctx, cancel := context.WithTimeout(ctx, indexTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, strings.TrimRight(a.public, "/")+"/config.json", nil)
	if err != nil {
		return "", err
	}
	if a.login.value != "" {
		request.Header.Set("Authorization", strings.TrimSpace(a.login.scheme+" "+a.login.value))
	}
	roots, err := x509.SystemCertPool()
	if err != nil {
		roots = x509.NewCertPool()
	}
	roots.AppendCertsFromPEM(f.roots)
	transport := &http.Transport{Proxy: http.ProxyFromEnvironment, TLSClientConfig: &tls.Config{RootCAs: roots}, DisableKeepAlives: true}
	reply, err := transport.RoundTrip(request) // which follows no redirect
	if err != nil {
		return "", err
	}
	defer reply.Body.Close()
	if reply.StatusCode != http.StatusOK || json.NewDecoder(io.LimitReader(reply.Body, 64<<10)).Decode(&config) != nil {
		return "", fmt.Errorf("no config.json, with status %d", reply.StatusCode)
	}
	return config.Downloads, nil
}

var cargoWanted = regexp.MustCompile("`(https://[^`\\s]+/)config\\.json`")

// cargoDefault returns cargo's own index. No command prints it, so cargo is set
// to resolve a dependency through a proxy of no known kind. It connects
// nowhere, and names what it wanted.
func (f *finder) cargoDefault(ctx context.Context) string {
	if len(f.programs("cargo")) == 0 {
		return ""
	}
	const manifest = "[package]\nname = 'probe'\nversion = '0.0.0'\n[lib]\npath = 'none'\n[dependencies]\nany = '1'\n[workspace]\n"
	dir, err := os.MkdirTemp("", "hutch-cargo-")
	if err == nil {
		defer os.RemoveAll(dir)
		err = os.WriteFile(filepath.Join(dir, "Cargo.toml"), []byte(manifest), 0o600)
	}
	if err == nil {
		_, complaint, askErr := f.ask(ctx, []string{
			"CARGO_HOME=" + dir, "CARGO_HTTP_PROXY=none://none", "NO_PROXY=", "no_proxy=", "CARGO_NET_RETRY=0", "CARGO_NET_OFFLINE=false",
			"CARGO_REGISTRIES_CRATES_IO_PROTOCOL=sparse", "CARGO_TERM_COLOR=never", "RUSTUP_AUTO_INSTALL=0",
		}, "cargo", "generate-lockfile", "--manifest-path", filepath.Join(dir, "Cargo.toml"))
		if match := cargoWanted.FindStringSubmatch(complaint); match != nil {
			return sparsePrefix + match[1]
		}
		err = errors.Join(askErr, errors.New("no address"))
	}
	f.noteSilence(err)
	return ""
}
