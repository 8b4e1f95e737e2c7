// Package registry gives tests and benchmarks a container registry on loopback,
// and small images that are made from this machine's programs.
package registry

import (
	"archive/tar"
	"bytes"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path"
	"regexp"
	"runtime"
	"strings"
	"sync"

	"github.com/google/go-containerregistry/pkg/name"
	inprocess "github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/hutchbox/hutch/test/harness"
)

const pusher = "test-pusher"

// Registry counts what it is asked for.
type Registry struct {
	// Host is 127.0.0.1:PORT.
	Host string

	mu        sync.Mutex
	requests  []string
	intercept func(http.ResponseWriter, *http.Request) (answered bool)
}

// Start serves an empty registry until t ends.
func Start(t harness.T) *Registry {
	r := &Registry{}
	store := inprocess.New(inprocess.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if !strings.Contains(req.UserAgent(), pusher) {
			r.mu.Lock()
			r.requests = append(r.requests, req.URL.Path)
			intercept := r.intercept
			r.mu.Unlock()
			if intercept != nil && intercept(w, req) {
				return
			}
		}
		store.ServeHTTP(w, req)
	}))
	t.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	r.Host = server.Listener.Addr().(*net.TCPAddr).String()
	return r
}

// Intercept shows f each request of a pull, before the registry sees it.
func (r *Registry) Intercept(f func(http.ResponseWriter, *http.Request) (answered bool)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.intercept = f
}

// RequirePassword refuses every pull that lacks these credentials.
func (r *Registry) RequirePassword(user, password string) {
	r.Intercept(func(w http.ResponseWriter, req *http.Request) bool {
		if u, p, _ := req.BasicAuth(); u == user && p == password {
			return false
		}
		w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
		w.WriteHeader(http.StatusUnauthorized)
		return true
	})
}

// Count returns how many requests of pulls had part in their path.
func (r *Registry) Count(part string) (n int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, request := range r.requests {
		if strings.Contains(request, part) {
			n++
		}
	}
	return n
}

// Push stores an image or an index, and returns its template id.
func (r *Registry) Push(t harness.T, repository string, image remote.Taggable) string {
	t.Helper()
	ref, err := name.ParseReference(r.Host + "/" + repository)
	must(t, err)
	must(t, remote.Push(ref, image, remote.WithUserAgent(pusher)))
	return "docker://" + r.Host + "/" + repository
}

// File is an entry of a layer. With no Typeflag it is a regular file, and with
// no Mode it has 0755.
type File struct {
	tar.Header
	Text string
}

// Text returns a regular file.
func Text(name, text string) File { return File{tar.Header{Name: name}, text} }

// Layer returns a compressed layer of files, in their order.
func Layer(t harness.T, files ...File) v1.Layer {
	t.Helper()
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, file := range files {
		if file.Size = int64(len(file.Text)); file.Mode == 0 {
			file.Mode = 0o755
		}
		must(t, w.WriteHeader(&file.Header))
		_, err := io.WriteString(w, file.Text)
		must(t, err)
	}
	must(t, w.Close())
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) {
		return io.NopCloser(bytes.NewReader(archive.Bytes())), nil
	}, tarball.WithCompressedCaching)
	must(t, err)
	return layer
}

var libraryPath = regexp.MustCompile(`(?m)(/\S+) \(0x`)

// System returns a layer like Alpine's: /bin/sh and the named programs with
// their libraries, but no bash, and no account but root.
func System(t harness.T, programs ...string) v1.Layer {
	t.Helper()
	files := []File{Text("etc/passwd", "root:x:0:0::/root:/bin/sh\n"), Text("etc/group", "root:x:0:\n"), {Header: tar.Header{Name: "root/", Typeflag: tar.TypeDir}}}
	added := map[string]bool{}
	add := func(name, source string) {
		if !added[name] {
			text, err := os.ReadFile(source)
			must(t, err)
			files, added[name] = append(files, Text(name, string(text))), true
		}
	}
	for _, program := range append(programs, "sh") {
		source, err := exec.LookPath(path.Join("/usr/bin", program))
		must(t, err)
		add("/bin/"+program, source)
		needs, _ := exec.Command("ldd", source).Output() // it fails for a static program
		for _, library := range libraryPath.FindAllStringSubmatch(string(needs), -1) {
			add(library[1], library[1])
		}
	}
	return Layer(t, files...)
}

// Image returns an image for this machine.
func Image(t harness.T, config v1.Config, layers ...v1.Layer) v1.Image {
	t.Helper()
	return ImageFor(t, runtime.GOARCH, config, layers...)
}

// ImageFor returns an image for Linux on an architecture.
func ImageFor(t harness.T, architecture string, config v1.Config, layers ...v1.Layer) v1.Image {
	t.Helper()
	image, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{OS: "linux", Architecture: architecture, Config: config, RootFS: v1.RootFS{Type: "layers"}})
	must(t, err)
	image, err = mutate.AppendLayers(image, layers...)
	must(t, err)
	return image
}

// Digest returns that of a layer or an image.
func Digest(t harness.T, of interface{ Digest() (v1.Hash, error) }) string {
	t.Helper()
	digest, err := of.Digest()
	must(t, err)
	return digest.String()
}

func must(t harness.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}
