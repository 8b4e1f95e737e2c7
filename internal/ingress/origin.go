package ingress

import (
	"net/http"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// fromOtherOrigin reports whether a web page on another origin sent r. Every
// method counts, since a GET can open a WebSocket. Following a link does not:
// the other page can neither add a key to it nor read the reply.
func (s *Site) fromOtherOrigin(r *http.Request) bool {
	if origin := r.Header.Get("Origin"); origin != "" {
		_, host, _ := strings.Cut(origin, "://")
		return origin != s.publicOrigin && (host == "" || !strings.EqualFold(host, r.Host))
	}
	switch r.Header.Get("Sec-Fetch-Site") {
	case "", "none", "same-origin":
		return false
	}
	return r.Method != http.MethodGet || r.Header.Get("Sec-Fetch-Dest") != "document"
}

func refuseOtherOrigin(w http.ResponseWriter, r *http.Request) {
	refuse(w, r, http.StatusForbidden, "A web page on another origin cannot call this server; call it from the page's back end")
}

func isPreflight(r *http.Request) bool {
	return r.Method == http.MethodOptions && r.Header.Get("Access-Control-Request-Method") != ""
}

// isRoutedPreflight recognises the preflight of a request that will carry the
// routing headers; the preflight itself only names them. Allowing it gives a
// page nothing more, because the request that follows is checked again.
func isRoutedPreflight(r *http.Request) bool {
	return isPreflight(r) &&
		(isSigned(r) || httpguts.HeaderValuesContainsToken(r.Header["Access-Control-Request-Headers"], headerSandboxID))
}

func answerPreflight(w http.ResponseWriter, r *http.Request) {
	header := w.Header()
	allowAnyOrigin(header)
	header.Set("Access-Control-Allow-Methods", "GET, HEAD, POST, PUT, DELETE")
	header["Access-Control-Allow-Headers"] = r.Header["Access-Control-Request-Headers"]
	header.Set("Access-Control-Max-Age", "7200")
	w.WriteHeader(http.StatusNoContent)
}

// allowAnyOrigin is for replies that a token guards. No browser adds a token by
// itself, so only a page that was given one gains anything.
func allowAnyOrigin(header http.Header) {
	header.Set("Access-Control-Allow-Origin", "*")
	header.Set("Access-Control-Expose-Headers", "*")
}

// inertReplyHeaders describe a body and cannot change what a browser, or a
// proxy in front of hutch, believes about the origin that sent them.
var inertReplyHeaders = []string{
	"Accept-Ranges", "Allow", "Connect-Accept-Encoding", "Connect-Content-Encoding", "Content-Encoding",
	"Content-Length", "Content-Range", "Content-Type", "Etag", "Last-Modified", "Retry-After",
}

// confine fills header for a guest's reply that a browser must not render, run
// or cache as part of the origin that served it.
func confine(header, fromGuest http.Header) {
	copyHeaders(header, fromGuest, inertReplyHeaders)
	if header.Get("Content-Type") == "" {
		header.Set("Content-Type", "application/octet-stream")
	}
	header.Set("Content-Disposition", "attachment")
	header.Set("Content-Security-Policy", "sandbox; default-src 'none'")
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Cache-Control", "no-store")
}

// copyHeaders copies the named headers, which must be in canonical form.
func copyHeaders(to, from http.Header, names []string) {
	for _, name := range names {
		if values := from[name]; len(values) > 0 {
			to[name] = values
		}
	}
}
