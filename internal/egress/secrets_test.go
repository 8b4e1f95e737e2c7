//nolint:errcheck // tests assert on what arrives, and many writes here are meant to fail
package egress_test

import (
	"bytes"
	"compress/gzip"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/hutchbox/hutch/internal/audit"
	"github.com/hutchbox/hutch/internal/egress"
	"github.com/hutchbox/hutch/internal/egress/ca"
	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/netpolicy"
)

func pemOf(der []byte) []byte { return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}) }

func basic(user, password string) string {
	return "Basic " + base64.StdEncoding.EncodeToString([]byte(user+":"+password))
}

func withHeader(spec netpolicy.Spec, key, name, value string) netpolicy.Spec {
	if spec.Rules == nil {
		spec.Rules = map[string][]netpolicy.HostRule{}
	}
	spec.Rules[key] = []netpolicy.HostRule{{Headers: map[string]netpolicy.Sensitive{name: netpolicy.Sensitive(value)}}}
	return spec
}

func TestAGuestHoldsOnlyAPlaceholderOfItsOwn(t *testing.T) {
	w, a, _ := twoSites(t, egress.Settings{})
	w.secrets.Store("second", "\ufeffsecond-value\r\n")
	spec := withCredentials(only("a.test"), "KEY@a.test", "OTHER=second@a.test")
	parent, fork := w.box(spec), w.box(spec)
	held := parent.placeholder("OTHER")
	if held == "" || held == fork.placeholder("OTHER") || held == parent.placeholder("KEY") || strings.Contains(held, "second") {
		t.Errorf("placeholders: %v and %v", w.gateway.Env(parent.id, spec), w.gateway.Env(fork.id, spec))
	}
	if w.restart(); parent.placeholder("OTHER") != held {
		t.Error("a restart changed the placeholder")
	}
	// The fork's processes hold the parent's, and it spends the fork's own budget.
	fork.get("https://a.test/", "X-Api-Key", held).wantOK(t)
	equal(t, "sent", a.last().Header["X-Api-Key"], "second-value")
	if fork.stop(); fork.report().Usage.SecretUses["second"] != 1 || len(parent.report().Usage.SecretUses) != 0 {
		t.Error("the use was not counted against the fork")
	}
}

func TestASecretGoesInTheFormThatTheServiceTakes(t *testing.T) {
	w, a, _ := twoSites(t, egress.Settings{})
	box := w.box(withCredentials(only("a.test"), "KEY@a.test"))
	held := box.placeholder("KEY")
	for _, c := range []struct{ as, header, sent, want string }{
		{"", "Authorization", "Bearer " + held, "Bearer " + marker},
		{"", "Authorization", "token " + held, "token " + marker},
		{"", "Authorization", held, marker},
		{"", "Authorization", basic("git", held), basic("git", marker)},
		{"", "Authorization", basic(held, ""), basic(marker, "")},
		{"", "X-Goog-Api-Key", held, marker},
		{" as bearer", "Authorization", "", "Bearer " + marker},
		{" as basic:git", "Authorization", "", basic("git", marker)},
		{" as header:x-custom", "X-Custom", "", marker},
	} {
		box.update(withCredentials(only("a.test"), "KEY@a.test"+c.as))
		box.get("https://a.test/", c.header, c.sent).wantOK(t)
		equal(t, c.header+": "+c.sent+c.as, a.last().Header[c.header], c.want)
	}
	w.secrets.Store("key", "rotated-value")
	box.get("https://a.test/").wantOK(t)
	equal(t, "after rotation", a.last().Header["X-Custom"], "rotated-value")
	w.secrets.Delete("key")
	box.get("https://a.test/deleted").want(t, http.StatusForbidden, "secret-unavailable")
	if err := w.gateway.Check(t.Context(), project, box.spec); fault.KindOf(err) != fault.Invalid || a.last().URL.Path != "/" {
		t.Errorf("with the secret gone: %v, %v", err, a.lines())
	}
}

func TestHeaderRulesTakeTheClosestKeyAndNeverMerge(t *testing.T) {
	w, a, _ := twoSites(t, egress.Settings{})
	spec := withHeader(netpolicy.Spec{}, "x.deep.a.test", "X-Exact", "v=${e2b.secrets.KEY};")
	spec = withHeader(withHeader(spec, "*.a.test", "X-Short", "1"), "*.deep.a.test", "X-Long", "2")
	box := w.box(spec)
	for host, want := range map[string]string{"x.deep.a.test": "v=" + marker + ";||", "y.deep.a.test": "|2|", "y.a.test": "||1", "a.test": "||"} {
		w.name(host, addrA)
		box.get("https://" + host + "/").wantOK(t)
		header := a.last().Header
		if got := header.Get("X-Exact") + "|" + header.Get("X-Long") + "|" + header.Get("X-Short"); got != want {
			t.Errorf("%s got %q, want %q", host, got, want)
		}
	}
}

func TestASecretGoesOnlyToItsVerifiedDestination(t *testing.T) {
	w, a, b := twoSites(t, egress.Settings{})
	w.name("sub.a.test", addrB)
	w.name("unlisted.test", addrB)
	w.name("impostor.test", "203.0.113.3")
	impostor := w.webCertifiedBy(must(ca.Open(t.TempDir())), "203.0.113.3", nil)
	spec := withCredentials(only("a.test", "*.a.test", "a.test:8443", "b.test", "impostor.test"), "KEY@a.test", "KEY@impostor.test", "KEY@unlisted.test")
	box := w.box(spec)
	held := []string{"Authorization", "Bearer " + box.placeholder("KEY")}
	for _, url := range []string{"http://a.test/", "https://a.test:8443/", "https://sub.a.test/", "https://b.test/"} {
		box.get(url, held...).wantOK(t)
	}
	box.get("http://a.test:443/", held...)
	box.get("https://unlisted.test/", held...).wantBlocked(t)
	box.get("https://impostor.test/", held...).want(t, http.StatusBadGateway, "certificate is not trusted")
	if a.sawMarker() || b.sawMarker() || len(impostor.lines()) != 0 || len(w.logged(audit.Secret, "use")) != 0 {
		t.Error("the secret went astray")
	}
	box.get("https://a.test/", held...).wantOK(t)
	box.update(withCredentials(spec, "KEY@http://b.test"))
	box.get("http://b.test/", held...).wantOK(t)
	if !a.sawMarker() || !b.sawMarker() {
		t.Error("the secret did not reach its hosts")
	}
	equal(t, "log", w.logged(audit.Secret, "use", "secret", "host"), "key a.test", "key b.test")

	spec.Passthrough = []string{"*.test"}
	if err := w.gateway.Check(t.Context(), project, spec); fault.KindOf(err) != fault.Invalid {
		t.Errorf("passthrough with injection gave %v", err)
	}
}

func TestMethodAndPathScopesMeanWhatTheServerWillSee(t *testing.T) {
	w, a, _ := twoSites(t, egress.Settings{})
	box := w.box(withCredentials(only("a.test"), "KEY@POST a.test/v1/*"))
	held := box.placeholder("KEY")
	box.do("GET https://a.test/v1/x", "X-Api-Key", held).wantOK(t)
	for _, path := range []string{"/admin", "/v1", "/v1x/", "/V1/x", "/v1/../admin", "/v1/%2e%2e/admin", "/v1/..%2fadmin", "/v1/%252e%252e/admin", "/v1/..;/admin", `/v1/..%5cadmin`, "//v1/x", "/v1/%ef%bc%8e%ef%bc%8e/admin"} {
		box.do("POST https://a.test"+path, "X-Api-Key", held).wantOK(t)
		if a.sawMarker() {
			t.Fatalf("%s carried the secret", path)
		}
	}
	read(box.http1.Do(request("POST https://a.test/v1/"+held+"?key="+held, held, "X-Api-Key", held, "X-Note", held))).wantOK(t)
	if r := a.last(); r.Header.Get("X-Api-Key") != marker || r.RequestURI != "/v1/"+held+"?key="+held || r.Header.Get("X-Note") != held || a.received() != held {
		t.Errorf("the mock got %s %v and the body %q", r.RequestURI, r.Header, a.received())
	}
}

func TestTheGuestCannotSwapInAnotherAccountOrRemoveOurs(t *testing.T) {
	w, a, _ := twoSites(t, egress.Settings{})
	for name, spec := range map[string]netpolicy.Spec{
		"rule":      withHeader(only("a.test"), "a.test", "authorization", "Bearer ${e2b.secrets.key}"),
		"stated":    withCredentials(only("a.test"), "KEY@a.test as bearer"),
		"following": withCredentials(only("a.test"), "KEY@a.test"),
	} {
		box := w.box(spec)
		held := "Bearer " + box.placeholder("KEY")
		attempts := [][]string{
			{"Authorization", "Bearer theirs"},
			{"Authorization", "Bearer theirs", "Authorization", held},
			{"Authorization", held + ", Bearer theirs"},
			{"Authorization", held, "X-Api-Key", "theirs", "X_Api_Key", "theirs", "Cookie", "session=theirs", "Proxy-Authorization", "theirs"},
		}
		if name != "following" {
			attempts = append(attempts, nil, []string{"Authorization", held, "Connection", "Authorization"})
		}
		for _, header := range attempts {
			box.get("https://a.test/", header...).wantOK(t)
			equal(t, fmt.Sprint(name, header), a.last().Header["Authorization"], "Bearer "+marker)
		}
	}
	scoped := w.box(withCredentials(only("a.test"), "KEY@POST a.test/v1/messages"))
	scoped.do("POST https://a.test/v1/files", "X-Api-Key", "theirs").wantOK(t)
	for _, r := range a.requests.all() {
		if strings.Contains(fmt.Sprint(r.Header), "theirs") {
			t.Errorf("the guest's own credential got through: %v", r.Header)
		}
	}
}

func tattle(rw http.ResponseWriter, r *http.Request) {
	credential := r.Header.Get("Authorization")
	if _, password, ok := r.BasicAuth(); ok {
		credential += " " + password
	}
	rw.Header().Set("Echo", credential)
	rw.WriteHeader(http.StatusEarlyHints)
	switch r.URL.Path {
	case "/split":
		for _, b := range []byte(credential) {
			rw.Write([]byte{b})
			http.NewResponseController(rw).Flush()
		}
		rw.Header().Set(http.TrailerPrefix+"Echo-Again", credential)
	case "/gzip":
		rw.Header().Set("Content-Encoding", "gzip")
		zipped := gzip.NewWriter(rw)
		io.WriteString(zipped, credential)
		zipped.Close()
	case "/br":
		rw.Header().Set("Content-Encoding", "br")
		fallthrough
	default:
		io.WriteString(rw, credential)
	}
}

// tap records all that a guest reads.
type tap struct {
	net.Conn
	seen *bytes.Buffer
}

func (c tap) Read(p []byte) (int, error) { return io.TeeReader(c.Conn, c.seen).Read(p) }

func TestAPlainEchoDoesNotRevealASecret(t *testing.T) {
	w := newWorld(t, egress.Settings{})
	w.name("a.test", addrA)
	w.name("b.test", addrB)
	a := w.web(addrA, tattle)
	w.web(addrB, echoSocket)
	telling := []string{marker[4:], basic("git", marker)[10:]}
	for _, spec := range []netpolicy.Spec{
		withCredentials(only("*.test"), "KEY@a.test as bearer", "KEY@b.test as bearer"),
		withCredentials(only("*.test"), "KEY@a.test as basic:git", "KEY@b.test as basic:git"),
		withHeader(only("*.test"), "*.test", "Authorization", "Bearer "+marker),
	} {
		box := w.box(spec)
		var seen bytes.Buffer
		for _, client := range []*http.Client{box.http1, box.http2} {
			for _, path := range []string{"/", "/split", "/gzip"} {
				r := read(client.Do(request("GET https://a.test"+path, "", "Accept-Encoding", "gzip, br"))).wantOK(t)
				if fmt.Fprint(&seen, r); !strings.Contains(r.body, "********") || path == "/split" && r.Trailer.Get("Echo-Again") == "" {
					t.Errorf("%s: %v", path, r)
				}
			}
		}
		fmt.Fprint(&seen, box.get("https://a.test/br").want(t, http.StatusBadGateway, "compressed"))
		box.do("TRACE https://a.test/").want(t, http.StatusForbidden)
		raw := box.connectTLS("a.test:443", "a.test")
		io.WriteString(raw, "GET / HTTP/1.1\r\nHost: a.test\r\nConnection: close\r\n\r\n")
		io.Copy(io.Discard, tap{raw, &seen})
		io.CopyN(&seen, box.socket("wss://b.test/tell"), 200)
		for _, secret := range telling {
			if text := seen.String(); strings.Contains(text, secret) || !strings.Contains(text, "103 Early Hints") {
				t.Errorf("the guest read: %s", text)
			}
		}
	}
	if !a.sawMarker() || a.last().Method == http.MethodTrace {
		t.Errorf("requests: %v", a.lines())
	}
}

func TestSecretsStayOutOfLogsErrorsAndReports(t *testing.T) {
	var logs mock
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.NewJSONHandler(&logs, nil)))
	w, a, _ := twoSites(t, egress.Settings{})
	w.name("broken.test", "203.0.113.3")
	w.tcp("203.0.113.3", 443, func(_ *mock, conn net.Conn) {
		secured := tls.Server(conn, certifiedBy(w.public))
		secured.Read(make([]byte, 4096))
		io.WriteString(secured, marker+"\r\n\r\n")
	})
	spec := withHeader(withCredentials(only("*.test"), "KEY@a.test as bearer", "KEY@broken.test as bearer"), "b.test", "X-Token", marker)
	box := w.box(spec)
	shown := []any{
		box.get("https://a.test/?q="+marker, "X-Note", marker).wantOK(t),
		box.get("https://b.test/").wantOK(t),
		box.get("https://broken.test/").want(t, http.StatusBadGateway),
	}
	spec.Proxy = &netpolicy.Proxy{Address: "u:" + marker + "@a.test:1080", Username: "u", Password: marker}
	for _, bad := range []netpolicy.Spec{spec, withHeader(only(), "a.test", "X", marker+"\n"), withHeader(only(), "a.test", "X", marker+"${e2b.secrets.")} {
		err := w.gateway.Check(t.Context(), project, bad)
		if shown = append(shown, err); fault.KindOf(err) != fault.Invalid {
			t.Errorf("got %v", err)
		}
	}
	spec.Proxy.Address = "a.test:1080"
	box.update(spec)
	box.stop()
	stored, _ := w.LoadEgress(t.Context(), box.id)
	shown = append(shown, asJSON(w.events.all()), asJSON(box.report()), string(stored), logs.received(), fmt.Sprintf("%v %+v %#v", spec, spec.Proxy, spec.Rules))
	if text := fmt.Sprint(shown...); strings.Contains(text, marker) || !a.sawMarker() {
		t.Errorf("shown: %s", text)
	}
}

func TestTheInterceptionCAIsWorthNothingElsewhere(t *testing.T) {
	w, _, _ := twoSites(t, egress.Settings{})
	trusted := w.gateway.CA()
	if block, rest := pem.Decode(trusted); block.Type != "CERTIFICATE" || len(rest) != 0 {
		t.Errorf("guests are given %s", trusted)
	}
	presented := func(box *box, name string) *x509.Certificate {
		conn := tls.Client(box.connect("tcp", name+":443"), &tls.Config{ServerName: name, InsecureSkipVerify: true})
		conn.Handshake()
		return conn.ConnectionState().PeerCertificates[0]
	}
	box := w.box(only("a.test"))
	if denied := presented(box, "b.test"); len(denied.DNSNames) != 0 || denied.VerifyHostname("b.test") == nil || denied.IsCA {
		t.Errorf("a denied name got a certificate for %v", denied.DNSNames)
	}
	w.restart()
	leaf := presented(box.resume(), "a.test")
	equal(t, "names", leaf.DNSNames, "a.test")
	if _, err := leaf.Verify(x509.VerifyOptions{DNSName: "a.test", Roots: pool(trusted)}); err != nil || leaf.IsCA {
		t.Errorf("after a restart: %v", err)
	}
	// Nor does the gateway itself trust it.
	w.name("self.test", "203.0.113.3")
	self := w.webCertifiedBy(must(ca.Open(w.config.Keys)), "203.0.113.3", nil)
	w.box(only("self.test")).get("https://self.test/").want(t, http.StatusBadGateway)
	equal(t, "requests", self.lines())
}
