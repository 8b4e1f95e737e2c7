//nolint:errcheck // tests assert on what arrives, and many writes here are meant to fail
package egress_test

import (
	"bufio"
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"testing"
	"time"

	"github.com/hutchbox/hutch/internal/egress"
	"github.com/hutchbox/hutch/internal/netpolicy"
)

const addrProxy = "203.0.113.80"

// tunnel joins conn to the mock at addrA, whatever was asked for.
func (w *world) tunnel(conn net.Conn, port string) {
	local, _ := w.listeners.Load("tcp " + addrA + ":" + port)
	far := must(net.Dial("tcp", local.(string)))
	go func() {
		io.Copy(far, conn)
		far.Close()
	}()
	io.Copy(conn, far)
}

// socks records "user:password host:port" for each tunnel.
func (w *world) socks(m *mock, conn net.Conn) {
	take := func(n int) []byte {
		data := make([]byte, n)
		io.ReadFull(conn, data)
		return data
	}
	counted := func() string { return string(take(int(take(1)[0]))) }
	if take(1)[0] != 5 {
		return
	}
	counted()
	conn.Write([]byte{5, 2})
	take(1)
	login := counted() + ":" + counted()
	conn.Write([]byte{1, 0})
	var host string
	if take(4)[3] == 3 {
		host = counted()
	} else {
		host = netip.AddrFrom4([4]byte(take(4))).String()
	}
	port := fmt.Sprint(binary.BigEndian.Uint16(take(2)))
	m.bytes.add(login + " " + host + ":" + port)
	conn.Write([]byte{5, 0, 0, 1, 0, 0, 0, 0, 0, 0})
	w.tunnel(conn, port)
}

func TestASandboxsProxyCarriesWhatThePolicyAllows(t *testing.T) {
	w, a, _ := twoSites(t, egress.Settings{})
	w.name("proxy.test", addrProxy)
	plain := w.tcp(addrProxy, 1080, w.socks)
	secured := w.tcp(addrProxy, 1443, func(m *mock, conn net.Conn) { w.socks(m, tls.Server(conn, certifiedBy(w.public))) })
	datagrams := w.udp(addrA, 7, func(p []byte) []byte { return p })

	spec := only("known-to-proxy.test", addrA)
	spec.Proxy = &netpolicy.Proxy{Address: "proxy.test:1080", Username: "u", Password: "p"}
	box := w.box(spec)
	io.WriteString(box.connect("udp", addrA+":7"), "around the proxy")
	box.get("https://known-to-proxy.test/").wantOK(t)
	box.get("http://" + addrA + "/").wantOK(t)
	box.get("http://b.test/").wantBlocked(t)
	equal(t, "tunnels", plain.bytes.all(), "u:p known-to-proxy.test:443", "u:p "+addrA+":80")

	// Connections through the old proxy are not used again.
	spec.Proxy = &netpolicy.Proxy{Address: addrProxy + ":1443", Username: "u", Password: "p", TLS: netpolicy.ProxyTLS{Enabled: true, ServerName: "proxy.test", CACert: string(w.gateway.CA())}}
	box.update(spec)
	box.get("https://known-to-proxy.test/").want(t, http.StatusBadGateway, "egressProxy")
	spec.Proxy.TLS.CACert = string(w.public.PEM())
	box.update(spec)
	box.get("https://known-to-proxy.test/").wantOK(t)
	equal(t, "tunnels", secured.bytes.all(), "u:p known-to-proxy.test:443")
	equal(t, "lookups", w.lookups.all(), "proxy.test")
	if datagrams.wantUntouched(t); len(a.lines()) != 3 {
		t.Errorf("requests: %v", a.lines())
	}

	// A denied range needs the address, so the name is not left to the proxy.
	box.update(netpolicy.Spec{DenyOut: []string{addrB}, Proxy: spec.Proxy})
	box.get("http://b.test/").wantBlocked(t)
	box.get("http://a.test/").wantOK(t)
	equal(t, "tunnels", secured.bytes.all()[1:], "u:p "+addrA+":80")
}

func TestTheOperatorsProxyCarriesAllButTheExceptions(t *testing.T) {
	for scheme, login := range map[string]string{"http": basic("u", "p"), "socks5": "u:p"} {
		w, _, b := twoSites(t, egress.Settings{Proxy: scheme + "://u:p@" + addrInternal + ":3128", NoProxy: []string{"b.test"}})
		w.name("internal.test", "198.51.100.2")
		serve := w.socks
		if scheme == "http" {
			serve = func(m *mock, conn net.Conn) {
				r := must(http.ReadRequest(bufio.NewReader(conn)))
				m.bytes.add(r.Header.Get("Proxy-Authorization") + " " + r.RequestURI)
				io.WriteString(conn, "HTTP/1.1 200 OK\r\n\r\n")
				w.tunnel(conn, r.URL.Port())
			}
		}
		proxy := w.tcp(addrInternal, 3128, serve)
		box := w.box(netpolicy.Spec{})
		for _, url := range []string{"https://a.test/", "https://known-to-proxy.test/", "https://b.test/"} {
			box.get(url).wantOK(t)
		}
		box.get("http://internal.test/").want(t, http.StatusForbidden)
		box.get("http://" + addrInternal + ":3128/").wantBlocked(t)
		equal(t, "tunnels", proxy.bytes.all(), login+" a.test:443", login+" known-to-proxy.test:443")
		equal(t, "direct", b.lines(), "GET b.test/")
	}
}

func TestLookingUpTooFastLeavesNoNameUncheckedToTheOperatorsProxy(t *testing.T) {
	w, _, _ := twoSites(t, egress.Settings{Proxy: "socks5://u:p@" + addrInternal + ":3128"})
	frozen := time.Now()
	w.config.Now = func() time.Time { return frozen }
	w.restart()
	w.name("internal.test", "198.51.100.2")
	proxy := w.tcp(addrInternal, 3128, w.socks)
	box := w.box(inMode(netpolicy.Learn))
	box.hosts["internal.test"] = must(box.resolve("internal.test")).String()
	for i := range 200 {
		name := fmt.Sprintf("n%d.test", i)
		w.name(name, "198.51.100.2")
		box.hosts[name] = box.hosts["internal.test"]
		box.get("http://"+name+"/").want(t, http.StatusForbidden)
		box.http1.CloseIdleConnections()
	}
	got := box.get("http://internal.test/")
	proxy.wantUntouched(t)
	got.want(t, http.StatusBadGateway, "too fast")
}
