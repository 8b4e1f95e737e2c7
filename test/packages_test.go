//nolint:errcheck // tests assert on what arrives
package test

import (
	"crypto/sha256"
	"crypto/tls"
	"encoding/base64"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hutchbox/hutch/internal/egress/ca"
	"github.com/hutchbox/hutch/test/harness"
)

const registryToken = "MARKER-token"

// mockRegistry is a server on loopback that serves its files only with a login.
type mockRegistry struct {
	// url has no final slash, and roots is the file that trusts it.
	url, roots string

	mu   sync.Mutex
	seen []string
}

// newMockRegistry takes its files from a function of its own URL.
func newMockRegistry(t *testing.T, scheme, host, authorization string, files func(url string) map[string]string) *mockRegistry {
	dir := harness.Dir(t)
	r := &mockRegistry{roots: filepath.Join(dir, "roots.pem")}
	authority, err := ca.Open(filepath.Join(dir, "keys"))
	if err != nil {
		t.Fatal(err)
	}
	os.WriteFile(r.roots, authority.PEM(), 0o644)
	certificate, _ := authority.Issue(host, time.Now())
	server := &http.Server{ErrorLog: log.New(io.Discard, "", 0), TLSConfig: &tls.Config{Certificates: []tls.Certificate{*certificate}}}
	server.Handler = http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.seen = append(r.seen, fmt.Sprintf("%s %s %s;", request.Method, request.URL.Path, request.Header.Get("Authorization")))
		body, found := files(r.url)[request.URL.Path]
		switch {
		case request.Header.Get("Authorization") != authorization:
			http.Error(w, "who are you?", http.StatusUnauthorized)
		case !found:
			http.NotFound(w, request)
		default:
			io.WriteString(w, body)
		}
	})
	r.mu.Lock()
	defer r.mu.Unlock()
	r.url = scheme + "://" + host + ":" + serveOn(t, "127.0.0.1", func(l net.Listener) {
		if scheme == "https" {
			server.ServeTLS(l, "", "")
		} else {
			server.Serve(l)
		}
	})
	return r
}

func (r *mockRegistry) log() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return strings.Join(r.seen, "\n")
}

var basicLogin = "Basic " + base64.StdEncoding.EncodeToString([]byte("me:"+registryToken))

func npmFiles(url string) map[string]string {
	return map[string]string{
		"/npm/@scope/tiny": `{"name":"@scope/tiny","dist-tags":{"latest":"1.0.0"},"versions":{"1.0.0":
			{"name":"@scope/tiny","version":"1.0.0","dist":{"tarball":"` + url + `/npm/tiny.tgz"}}}}`,
		"/npm/tiny.tgz":                          string(tarballOf("package/package.json", `{"name":"@scope/tiny","version":"1.0.0"}`, "package/index.js", "console.log('from npm')")),
		"/npm/-/npm/v1/security/advisories/bulk": "{}",
	}
}

func pipFiles(string) map[string]string {
	return map[string]string{
		"/pypi/simple/tiny/": `<!DOCTYPE html><a href="../../files/tiny-1-py3-none-any.whl">tiny-1-py3-none-any.whl</a>`,
		"/pypi/files/tiny-1-py3-none-any.whl": string(zipOf("tiny.py", "print('from pip')\n",
			"tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n",
			"tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n", "tiny-1.dist-info/RECORD", "")),
	}
}

func goFiles(string) map[string]string {
	return map[string]string{
		"/go/tiny.test/m/@v/v1.0.0.info": `{"Version":"v1.0.0"}`,
		"/go/tiny.test/m/@v/v1.0.0.mod":  "module tiny.test/m\n",
		"/go/tiny.test/m/@v/v1.0.0.zip":  string(zipOf("tiny.test/m@v1.0.0/go.mod", "module tiny.test/m\n", "tiny.test/m@v1.0.0/said", "from go\n")),
	}
}

func cargoFiles(url string) map[string]string {
	crate := tarballOf("tiny-1.0.0/Cargo.toml", "[package]\nname = 'tiny'\nversion = '1.0.0'\n", "tiny-1.0.0/src/lib.rs", "// from cargo\n")
	return map[string]string{
		"/index/config.json":          `{"dl":"` + url + `/crates","auth-required":true}`,
		"/index/ti/ny/tiny":           fmt.Sprintf(`{"name":"tiny","vers":"1.0.0","deps":[],"features":{},"cksum":"%x"}`, sha256.Sum256(crate)),
		"/crates/tiny/1.0.0/download": string(crate),
	}
}

func aptFiles(string) map[string]string {
	const control = "Package: tiny\nVersion: 1\nArchitecture: all\nMaintainer: test\nDepends: libc6\nDescription: tiny\n"
	deb := archiveOf("debian-binary", "2.0\n", "control.tar.gz", string(tarballOf("./control", control)), "data.tar.gz", string(tarballOf("./usr/share/tiny", "from apt\n")))
	return map[string]string{
		"/apt/tiny.deb":   string(deb),
		"/apt/./Packages": fmt.Sprintf("%sFilename: tiny.deb\nSize: %d\nSHA256: %x\n", control, len(deb), sha256.Sum256(deb)),
	}
}

// toolFolder returns where a tool's real program is, or skips if it is not installed.
func toolFolder(t *testing.T, ask ...string) string {
	out, err := exec.Command(ask[0], ask[1:]...).Output()
	if err != nil {
		t.Skipf("this machine has no %s: %v", ask[0], err)
	}
	return strings.TrimSpace(string(out))
}

func TestPackagesInstallFromTheHostsRegistriesWithItsTokens(t *testing.T) {
	t.Parallel()
	npm := newMockRegistry(t, "https", "localhost", "Bearer "+registryToken, npmFiles)
	pip := newMockRegistry(t, "http", "127.0.0.1", basicLogin, pipFiles)
	proxy := newMockRegistry(t, "https", "127.0.0.1", basicLogin, goFiles)
	cargo := newMockRegistry(t, "https", "127.0.0.1", registryToken, cargoFiles)
	apt := newMockRegistry(t, "http", "apt.test", basicLogin, aptFiles)
	planted := newMockRegistry(t, "http", "127.0.0.1", "", npmFiles)
	hostOf := func(r *mockRegistry) string { return r.url[strings.Index(r.url, "//"):] }

	// The repository has a setting for each tool, and tools of its own.
	d := newDesk(t, false, `mkdir -p .cargo bin ~/.config/{pip,go} ~/.cargo ~/apt; git init -q
		printf 'registry=`+planted.url+`\n' > .npmrc; printf '[global]\nindex-url=`+planted.url+`\n' > pip.conf
		printf '[registries.corp]\nindex="sparse+`+planted.url+`/"\n' > .cargo/config.toml
		for tool in go npm python3 cargo apt-config; do printf '#!/bin/sh\ntouch ~/ran\n' > bin/$tool; chmod +x bin/$tool; done; git add -f .; cd ~
		printf '; mine\r\nregistry = `+npm.url+`/npm/\r\n`+hostOf(npm)+`/npm/:_authToken=${NPM_TOKEN}\r\ncafile=`+npm.roots+`\r\n' > .npmrc
		printf '[global]\nindex_url = http://me:`+registryToken+`@`+hostOf(pip)[2:]+`/pypi/simple\n' > .config/pip/pip.conf
		printf 'GOPROXY=`+proxy.url+`/go\nGOSUMDB=off\n' > .config/go/env; printf 'machine 127.0.0.1\n login me\n password `+registryToken+`\n' > .netrc
		printf '[source.crates-io]\nreplace-with="corp"\n[registries.corp]\nindex="sparse+`+cargo.url+`/index/"\n[http]\ncainfo="`+cargo.roots+`"\n' > .cargo/config.toml
		printf '[registries.corp]\ntoken="`+registryToken+`"\n' > .cargo/credentials.toml
		echo "Dir::Etc \"$HOME/apt\";" > apt.conf; echo 'deb [trusted=yes] `+apt.url+`/apt ./' > apt/sources.list
		echo 'machine http://apt.test/apt login me password `+registryToken+`' > apt/auth.conf`)
	goroot := toolFolder(t, "go", "env", "GOROOT")
	d.server.Env = []string{
		"PATH=" + d.dir + "/bin:" + goroot + "/bin:/usr/bin:/bin", "NPM_TOKEN=" + registryToken, "SSL_CERT_FILE=" + proxy.roots,
		"APT_CONFIG=" + d.sh("echo ~/apt.conf"), "PIP_CONFIG_FILE=" + d.dir + "/pip.conf",
		"npm_execpath=npx", "npm_config_registry=" + planted.url,
	}
	for _, name := range []string{"GOPROXY", "GOSUMDB", "GOENV", "NETRC", "CARGO_HOME", "PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS", "NPM_CONFIG_REGISTRY", "NPM_CONFIG_USERCONFIG"} {
		d.server.Env = append(d.server.Env, name+"=")
	}
	install := func(t *testing.T, script string, flags ...string) harness.Result {
		d := &desk{t: t, server: d.server, dir: d.dir}
		flags = append(flags, "--no-toolchains", "--allow", "@packages", "--egress-host", "apt.test=127.0.0.1", "--workdir", "/tmp", "--env", "PATH=/tools/bin:/usr/bin:/bin:/usr/sbin:/sbin")
		return d.agent("mkdir -p work; cd work; "+script, flags...)
	}

	t.Run("npm", func(t *testing.T) {
		run := install(t, `echo '{"name":"mine","version":"1.0.0"}' > package.json; npm install @scope/tiny; node -e 'require("@scope/tiny")'
			npm publish --`+hostOf(npm)+`/npm/:_authToken=own 2>&1 || echo unpublished
			curl -sS `+npm.url+`/admin; curl -s `+planted.url+` || echo closed
			env; cat ~/.npmrc /etc/pip.conf /.cargo/config.toml; grep -r '' /etc/apt`)
		wantText(t, run.Stdout, "from npm", "403", "unpublished", "who are you?", "closed", "!MARKER", "!"+basicLogin[6:], pip.url+"/pypi/simple")
		wantText(t, run.Stderr, "@packages can read from "+hostOf(npm)[2:]+" (npm)", "out-of-scope", "pip.conf, which the repository could have written", "!MARKER")
		wantText(t, npm.log(), "GET /admin ;", "POST /npm/-/npm/v1/security/advisories/bulk Bearer", "!PUT")
	})
	t.Run("pip", func(t *testing.T) {
		toolFolder(t, "/usr/bin/python3", "-c", "import pip")
		wantText(t, install(t, `python3 -m pip install --target . tiny; python3 -m tiny`).Stdout, "from pip")
	})
	t.Run("go", func(t *testing.T) {
		run := install(t, `go mod download tiny.test/m@v1.0.0; cat ~/go/pkg/mod/tiny.test/m@v1.0.0/said`, "--mount", goroot+":/tools")
		wantText(t, run.Stdout, "from go")
	})
	t.Run("cargo", func(t *testing.T) {
		run := install(t, `printf '[package]\nname="mine"\n[lib]\npath="x"\n[dependencies]\ntiny="1"\n' > Cargo.toml
			cargo fetch; cat ~/.cargo/registry/src/*/tiny-1.0.0/src/lib.rs`, "--mount", toolFolder(t, "rustc", "--print", "sysroot")+":/tools")
		wantText(t, run.Stdout, "from cargo")
	})
	t.Run("apt", func(t *testing.T) {
		toolFolder(t, "/usr/bin/apt-get", "--version")
		wantText(t, install(t, `apt-get update; apt-get install -y tiny; cat /usr/share/tiny`, "--user", "root", "--name", "apt").Stdout, "from apt")
		wantText(t, install(t, `apt-get update; dpkg -s tiny`, "--user", "root", "--name", "apt").Stdout, "install ok installed")
	})
	if planted.log() != "" {
		t.Errorf("the repository's own registry was asked:\n%s", planted.log())
	}
	d.want(`ls ~/ran /usr/share/tiny 2> /dev/null || true`, "")
}
