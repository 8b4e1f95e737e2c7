// Package web serves the dashboard: static files that call the public API.
//
// The dashboard shares its origin with replies that carry a guest's bytes, such
// as downloads, and its site with previews, which run a guest's scripts. So it
// uses no cookie, and its policy trusts scripts by nonce and never by origin.
package web

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"embed"
	"fmt"
	"html/template"
	"io/fs"
	"net/http"
	"path"
	"strings"
	"sync"
	"time"
)

// Path is where the dashboard is served.
const Path = "/dashboard/"

//go:embed index.html app frame all:xterm
var files embed.FS

// pagePolicy takes the nonce twice. A module's imports inherit its nonce.
const pagePolicy = "default-src 'none'; script-src 'nonce-%s'; style-src 'nonce-%s'; connect-src 'self'; img-src data:; " +
	"frame-src 'self'; worker-src 'none'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; " +
	"require-trusted-types-for 'script'; trusted-types 'none'"

// assetTypes does not depend on the host's mime.types.
var assetTypes = map[string]string{".js": "text/javascript; charset=utf-8", ".css": "text/css; charset=utf-8"}

var pageTemplate = sync.OnceValue(func() *template.Template { return template.Must(template.ParseFS(files, "index.html")) })

// New serves the dashboard in front of next, which gets every other request.
// It must never be given a request for a preview's host.
func New(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		name, within := strings.CutPrefix(r.URL.Path, Path)
		switch {
		case r.Method != http.MethodGet && r.Method != http.MethodHead:
			next.ServeHTTP(w, r)
		case within:
			serve(w, r, name)
		case r.URL.Path+"/" == Path, r.URL.Path == "/" && strings.HasPrefix(r.Header.Get("Accept"), "text/html"):
			// Relative, so that it holds behind a proxy that adds a prefix.
			w.Header().Set("Location", "."+Path)
			w.WriteHeader(http.StatusFound)
		default:
			next.ServeHTTP(w, r)
		}
	})
}

func serve(w http.ResponseWriter, r *http.Request, name string) {
	header := w.Header()
	header.Set("Content-Security-Policy", "sandbox; default-src 'none'; frame-ancestors 'none'")
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Referrer-Policy", "same-origin")
	header.Set("Cross-Origin-Resource-Policy", "same-origin")
	header.Set("Origin-Agent-Cluster", "?1")
	header.Set("Cache-Control", "no-cache")
	switch {
	case name == "":
		servePage(w)
	case name == "terminal" && hasXterm():
		serveTerminal(w, r)
	default:
		serveAsset(w, r, name)
	}
}

func servePage(w http.ResponseWriter) {
	nonce := rand.Text()
	header := w.Header()
	header.Set("Content-Security-Policy", fmt.Sprintf(pagePolicy, nonce, nonce))
	header.Set("X-Frame-Options", "DENY")
	header.Set("Cross-Origin-Opener-Policy", "same-origin")
	header.Set("Cache-Control", "no-store")
	header.Set("Content-Type", "text/html; charset=utf-8")
	_ = pageTemplate().Execute(w, map[string]any{"Nonce": nonce, "Xterm": hasXterm()}) // The caller has gone.
}

func serveAsset(w http.ResponseWriter, r *http.Request, name string) {
	kind := assetTypes[path.Ext(name)]
	body, err := fs.ReadFile(files, "app/"+name)
	if err != nil || kind == "" {
		http.NotFound(w, r)
		return
	}
	serveBytes(w, r, kind, body)
}

func serveBytes(w http.ResponseWriter, r *http.Request, kind string, body []byte) {
	w.Header().Set("Content-Type", kind)
	w.Header().Set("Etag", fmt.Sprintf(`"%.12x"`, sha256.Sum256(body)))
	http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(body))
}
