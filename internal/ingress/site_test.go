package ingress

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/hutchbox/hutch/internal/sandbox"
)

func TestReportedDomainIsHowCallersReachTheServer(t *testing.T) {
	for _, c := range []struct{ domain, listen, public, want string }{
		{"", "127.0.0.1:7070", "", "localhost:7070"},
		{"", ":7070", "https://hutch.test", "localhost:7070"},
		{"box.test", ":7070", "", "box.test:7070"},
		{"box.test", ":443", "", "box.test"},
		{"box.test:443", ":7070", "", "box.test"},
		{"box.test", ":7070", "https://api.box.test", "box.test"},
		{"box.test", ":7070", "https://api.box.test:8443/", "box.test:8443"},
		{" https://*.Box.Test./ ", ":443", "", "box.test"},
		{"bücher.test", ":443", "", "xn--bcher-kva.test"},
	} {
		site, err := NewSite(Settings{Domain: c.domain, MaxRequests: 1}, Place{Listen: c.listen, PublicURL: c.public, Keys: t.TempDir()})
		check(t, err)
		equal(t, c.domain+" on "+c.listen, site.Domain(), c.want)
	}
}

func TestBadSettingsNameTheirFlag(t *testing.T) {
	cert, key := writePair(t, t.TempDir(), "*.other.test")
	for _, c := range []struct {
		Settings
		want string
	}{
		{Settings{Domain: "127.0.0.1"}, "--domain"},
		{Settings{Domain: "../keys"}, "--domain"},
		{Settings{Domain: "a.test:99999"}, "--domain"},
		{Settings{AllowHosts: []string{"a b"}}, "--allow-host"},
		{Settings{TLSCert: cert}, "both --tls-cert and --tls-key"},
		{Settings{TLSCert: cert, TLSKey: cert}, "--tls-key must be"},
		{Settings{Domain: "box.test", TLSCert: cert, TLSKey: key}, "needs *.box.test"},
	} {
		c.MaxRequests = 1
		if _, err := NewSite(c.Settings, Place{Listen: ":1", Keys: t.TempDir()}); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v: got %v", c.Settings, err)
		}
	}
}

func TestOnePortServesPlainHTTPAndHTTP2OverTLS(t *testing.T) {
	for _, domain := range []string{"", "box.test"} {
		g := newRig(t, Settings{Domain: domain})
		b := g.add(sandbox.Config{})
		b.serve(8080, hello)
		silent, err := net.Dial("tcp", g.address) // must hold nobody up
		check(t, err)
		equal(t, "plain", g.want(g.request("GET", "/", nil), 200, "control API").Proto, "HTTP/1.1")
		equal(t, "API", g.want(g.request("GET", "https://api."+g.site.Domain(), nil), 200, "control API").Proto, "HTTP/2.0")
		equal(t, "preview", g.want(g.request("GET", strings.Replace(b.preview(8080), "http", "https", 1), nil), 200, "hello").Proto, "HTTP/2.0")
		equal(t, "scheme", b.last().Header.Get("X-Forwarded-Proto"), "https")
		g.want(g.request("GET", "http://8080-"+b.ID+".localhost", nil), 200, "hello")
		silent.Close()
	}
}

func TestLocalCAVouchesForItsDomainAlone(t *testing.T) {
	dir := t.TempDir()
	first, err := openLocalCA(dir, "box.test")
	check(t, err)
	public, err := os.ReadFile(first.certFile)
	check(t, err)
	equal(t, "a key in the public file", strings.Contains(string(public), "KEY"), false)
	info, err := os.Stat(filepath.Join(dir, "site-ca-box.test.key"))
	check(t, err)
	equal(t, "the key's mode", info.Mode().Perm(), 0o600)
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(public)

	ca, err := openLocalCA(dir, "box.test") // as after a restart
	check(t, err)
	for name, trusted := range map[string]bool{"api.box.test": true, "bank.test": false, "evilbox.test": false, "127.0.0.1": false, "::1": false} {
		template := &x509.Certificate{DNSNames: []string{name}}
		if ip := net.ParseIP(name); ip != nil {
			template = &x509.Certificate{IPAddresses: []net.IP{ip}}
		}
		pair, err := issue(template, time.Hour, &ca.pair)
		check(t, err)
		_, err = pair.Leaf.Verify(x509.VerifyOptions{Roots: roots, DNSName: name})
		equal(t, name+" is trusted", err == nil, trusted)
	}
}

func TestRenewedCertificateIsPickedUp(t *testing.T) {
	dir := t.TempDir()
	files := &certFiles{}
	files.cert, files.key = writePair(t, dir, "old.test")
	check(t, files.load())
	served := func() string {
		files.checked = time.Time{}
		pair, err := files.certificate(&tls.ClientHelloInfo{})
		check(t, err)
		return pair.Leaf.DNSNames[0]
	}
	check(t, os.WriteFile(files.cert, []byte("-----BEGIN"), 0o600))
	equal(t, "while half written", served(), "old.test")
	writePair(t, dir, "new.test")
	equal(t, "once renewed", served(), "new.test")
}

// writePair saves a certificate and its key as a Windows editor would.
func writePair(t *testing.T, dir, name string) (cert, key string) {
	pair, err := issue(&x509.Certificate{DNSNames: []string{name}}, time.Hour, nil)
	check(t, err)
	der, err := x509.MarshalPKCS8PrivateKey(pair.PrivateKey)
	check(t, err)
	cert, key = filepath.Join(dir, "cert.pem"), filepath.Join(dir, "key.pem")
	for path, block := range map[string]*pem.Block{cert: {Type: "CERTIFICATE", Bytes: pair.Leaf.Raw}, key: {Type: "PRIVATE KEY", Bytes: der}} {
		check(t, os.WriteFile(path, []byte("\ufeff"+strings.ReplaceAll(string(pem.EncodeToMemory(block)), "\n", "\r\n")), 0o600))
	}
	return cert, key
}
