package web

import (
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"io/fs"
	"net/http"
	"strings"
	"sync"
)

// terminalPolicy takes the script's hash. xterm.js is others' code that reads a
// guest's bytes, so its frame has no origin, no storage and no network.
const terminalPolicy = "sandbox allow-scripts; default-src 'none'; script-src 'sha256-%s'; style-src 'unsafe-inline'; " +
	"worker-src 'none'; base-uri 'none'; form-action 'none'; frame-ancestors 'self'; " +
	"require-trusted-types-for 'script'; trusted-types 'none'"

// terminalPage has its script and style inline, since the server refuses
// requests from a page without its origin.
const terminalPage = `<!doctype html>
<html lang="en">
<meta charset="utf-8">
<title>Terminal</title>
<!--
%s-->
<style>%s</style>
<body>
<script>%s</script>
</html>
`

// hasXterm reports whether scripts/web-assets ran before this program was built.
func hasXterm() bool {
	_, err := fs.Stat(files, "xterm/xterm.js")
	return err == nil
}

var terminal = sync.OnceValues(func() (page []byte, policy string) {
	script := joined("xterm/xterm.js", "xterm/addon-fit.js", "frame/screen.js")
	sum := sha256.Sum256([]byte(script))
	return fmt.Appendf(nil, terminalPage, joined("xterm/LICENSE"), joined("xterm/xterm.css", "frame/screen.css"), script),
		fmt.Sprintf(terminalPolicy, base64.StdEncoding.EncodeToString(sum[:]))
})

func joined(names ...string) string {
	var text strings.Builder
	for _, name := range names {
		body, _ := fs.ReadFile(files, name) // They are copied together.
		text.Write(body)
		text.WriteByte('\n')
	}
	// A browser drops carriage returns before it hashes a script.
	return strings.ReplaceAll(text.String(), "\r\n", "\n")
}

func serveTerminal(w http.ResponseWriter, r *http.Request) {
	page, policy := terminal()
	w.Header().Set("Content-Security-Policy", policy)
	serveBytes(w, r, "text/html; charset=utf-8", page)
}
