//nolint:errcheck // tests assert on what arrives, and many writes here are meant to fail
package egress_test

import (
	"context"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/hutchbox/hutch/internal/audit"
	"github.com/hutchbox/hutch/internal/egress"
	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/netpolicy"
)

// twoSites has a.test and b.test at an address each.
func twoSites(t testing.TB, settings egress.Settings) (w *world, a, b *mock) {
	w = newWorld(t, settings)
	w.name("a.test", addrA)
	w.name("b.test", addrB)
	return w, w.web(addrA, nil), w.web(addrB, nil)
}

func TestTheGatewayIsTheOnlyWayOut(t *testing.T) {
	w, a, b := twoSites(t, egress.Settings{})
	box := w.box(only("a.test"))
	box.get("https://a.test/").wantOK(t)
	box.get("https://b.test/").wantBlocked(t)
	box.get("http://" + addrB + "/").wantBlocked(t)

	box.session.Close()
	box.hosts["a.test"] = addrA
	box.get("https://a.test/stopped").wantBlocked(t)
	box.link.SetHandler(nil)
	box.get("http://a.test/absent").wantBlocked(t)
	equal(t, "requests", a.lines(), "GET a.test/")
	b.wantUntouched(t)
}

func TestAMissingOrBrokenControlNeverOpensTheNetwork(t *testing.T) {
	w, a, _ := twoSites(t, egress.Settings{})
	for _, spec := range []netpolicy.Spec{only(), inMode(netpolicy.Closed), {AllowInternet: new(false)}} {
		box := w.box(spec)
		if err := box.session.Update(t.Context(), netpolicy.Spec{AllowOut: []string{"a..test"}}); fault.KindOf(err) != fault.Invalid {
			t.Errorf("a bad update gave %v", err)
		}
		for _, url := range []string{"http://a.test/", "https://a.test/", "http://" + addrA + "/"} {
			box.get(url).wantBlocked(t)
		}
	}
	equal(t, "dials", w.dials.all())

	for record, want := range map[string]string{`{"format":2}`: "newer hutch", `{"format":`: "network record"} {
		w.records.Store("damaged", []byte(record))
		if _, err := w.gateway.Open(t.Context(), project, "damaged", netpolicy.Spec{}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("opening on the record %s: %v", record, err)
		}
	}
	w.box(netpolicy.Spec{}).get("http://a.test/no-policy").wantOK(t)
	equal(t, "requests", a.lines(), "GET a.test/no-policy")
}

func TestAllowingANameNeverAllowsAnAddressTheGuestPicked(t *testing.T) {
	w, a, b := twoSites(t, egress.Settings{})
	raw := w.tcp(addrB, 22, echo)
	box := w.box(only("a.test", "a.test:22"))
	box.hosts["a.test"] = addrB
	box.get("http://a.test/").wantOK(t)
	box.get("https://a.test/").wantOK(t)
	if box.reaches("a.test:22") {
		t.Error("raw TCP went to the guest's choice of address")
	}
	equal(t, "requests", a.lines(), "GET a.test/", "GET a.test/")
	b.wantUntouched(t)
	raw.wantUntouched(t)
}

func TestTheAddressThatWasCheckedIsTheAddressThatIsDialled(t *testing.T) {
	for name, spec := range map[string]netpolicy.Spec{"listed": only("a.test"), "open": {}} {
		t.Run(name, func(t *testing.T) {
			w, a, _ := twoSites(t, egress.Settings{})
			internal := w.web(addrInternal, nil)
			const dead = "203.0.113.9"
			w.name("a.test", addrInternal, dead, "::ffff:"+addrInternal, addrA)
			box := w.box(spec)
			box.hosts["a.test"] = must(w.box(only()).resolve("a.test")).String()
			box.get("http://a.test/mixed", "Connection", "close").wantOK(t)

			w.name("a.test", addrInternal)
			w.skipped.Add(int64(time.Minute))
			box.get("https://a.test/changed").wantBlocked(t)
			equal(t, "dials", w.dials.all(), "tcp "+dead+":80", "tcp "+addrA+":80")
			equal(t, "requests", a.lines(), "GET a.test/mixed")
			internal.wantUntouched(t)
		})
	}
}

func TestInternalNetworksStayClosedEvenUnderAllowAll(t *testing.T) {
	w, _, _ := twoSites(t, egress.Settings{AllowPrivate: []string{addrInternal + ":8080"}})
	w.name("internal.test", addrInternal)
	internal := w.web(addrInternal, nil)
	for _, spec := range []netpolicy.Spec{{}, only("*", "internal.test", addrInternal, "0.0.0.0/0"), only("*", addrInternal), inMode(netpolicy.Learn)} {
		box := w.box(spec)
		box.get("http://a.test/").wantOK(t)
		box.get("http://" + addrInternal + "/").wantBlocked(t)
		box.get("http://internal.test/").wantBlocked(t)
		box.get("https://internal.test/").wantBlocked(t)
	}
	internal.wantUntouched(t)
	w.box(netpolicy.Spec{}).get("http://internal.test:8080/excepted").wantOK(t)
	w.box(only()).get("http://" + addrInternal + ":8080/").wantBlocked(t)
	equal(t, "requests", internal.lines(), "GET internal.test:8080/excepted")
}

func TestIPv6FormsGiveNoExtraReach(t *testing.T) {
	w := newWorld(t, egress.Settings{AllowPrivate: []string{"2001:db8::/64"}})
	w.name("six.test", "2001:db8::1")
	w.name("mapped.test", "::ffff:"+addrB)
	w.name("zoned.test", "2001:db8::1%eth0")
	six, plain := w.web("2001:db8::1", nil), w.web(addrB, nil)
	w.box(only()).get("http://six.test/").wantBlocked(t)
	box := w.box(netpolicy.Spec{DenyOut: []string{addrB}})
	box.get("http://mapped.test/").wantBlocked(t)
	box.get("http://zoned.test/").wantBlocked(t)
	w.box(netpolicy.Spec{DenyOut: []string{"::/0"}}).get("http://six.test/").wantBlocked(t)
	equal(t, "dials", w.dials.all())
	plain.wantUntouched(t)

	box.get("http://six.test/").wantOK(t)
	equal(t, "requests", six.lines(), "GET six.test/")
}

func TestARuleCoversOnlyWhatItStates(t *testing.T) {
	w, a, _ := twoSites(t, egress.Settings{})
	denied := []string{"http://evila.test/", "http://a.test.evil.test/", "http://sub.a.test/", "http://wild.test/", "http://notwild.test/", "http://a.test:8080/", "https://a.test:8443/", "http://secure.test/"}
	for _, name := range []string{"evila.test", "a.test.evil.test", "sub.a.test", "wild.test", "notwild.test", "x.y.wild.test", "secure.test"} {
		w.name(name, addrA)
	}
	box := w.box(only("a.test", "*.wild.test", "https://secure.test/"))
	for _, url := range denied {
		box.get(url).wantBlocked(t)
	}
	a.wantUntouched(t)
	for _, url := range []string{"http://a.test/", "https://x.y.wild.test/", "https://secure.test/"} {
		box.get(url).wantOK(t)
	}
}

func TestSharingAnAddressWithAnAllowedSiteGrantsNothing(t *testing.T) {
	w, shared, _ := twoSites(t, egress.Settings{})
	w.name("neighbour.test", addrA)
	box := w.box(only("a.test"))
	box.get("https://a.test/").wantOK(t)
	box.hosts["neighbour.test"] = must(box.resolve("a.test")).String()
	for _, url := range []string{"https://neighbour.test/", "http://neighbour.test/", "http://" + addrA + "/", "https://" + addrA + "/"} {
		box.get(url).wantBlocked(t)
	}
	equal(t, "requests", shared.lines(), "GET a.test/")
}

func TestAllowBeatsDenyAndTheRestIsOpen(t *testing.T) {
	w, a, b := twoSites(t, egress.Settings{})
	box := w.box(netpolicy.Spec{DenyOut: []string{addrB}})
	box.get("https://a.test/default").wantOK(t)
	box.get("https://b.test/").wantBlocked(t)
	b.wantUntouched(t)

	box.update(netpolicy.Spec{AllowOut: []string{addrB}, DenyOut: []string{internet}})
	box.get("http://b.test/by-address").wantOK(t)
	box.get("http://a.test/").wantBlocked(t)

	box.update(netpolicy.Spec{AllowOut: []string{"a.test", addrB}, DenyOut: []string{internet, netpolicy.AllTraffic}})
	box.get("http://a.test/by-name").wantOK(t)
	box.hosts["unlisted.test"] = addrB
	box.get("https://unlisted.test/listed-address").wantOK(t)
	equal(t, "requests", a.lines(), "GET a.test/default", "GET a.test/by-name")
	equal(t, "requests", b.lines(), "GET b.test/by-address", "GET unlisted.test/listed-address")
}

func TestUDPIsNoSideDoor(t *testing.T) {
	w, _, _ := twoSites(t, egress.Settings{})
	same := func(datagram []byte) []byte { return datagram }
	quic, listed := w.udp(addrA, 443, same), w.udp(addrB, 4000, same)
	for _, spec := range []netpolicy.Spec{only("a.test", addrB), only("a.test:443", addrB), inMode(netpolicy.Ask, addrB), inMode(netpolicy.Learn)} {
		box := w.box(spec)
		conn := box.connect("udp", "a.test:443")
		io.WriteString(conn, "quic")
		eventually(t, "the guest is told that the port is closed", func() bool {
			conn.SetReadDeadline(time.Now().Add(time.Millisecond))
			_, err := conn.Read(make([]byte, 1))
			return err != nil && strings.Contains(err.Error(), "refused")
		})
		if !echoes(box.connect("udp", addrB+":4000"), "x") {
			t.Error("UDP to a listed address got no reply")
		}
	}
	w.box(only("a.test")).get("https://a.test/").wantOK(t)
	quic.wantUntouched(t)
	if listed.received() != "xxxx" {
		t.Errorf("the listed mock received %q", listed.received())
	}
	if !echoes(w.box(netpolicy.Spec{}).connect("udp", "a.test:443"), "open") {
		t.Error("UDP under an open policy got no reply")
	}
}

func TestSandboxesCannotReachOrPoseAsEachOther(t *testing.T) {
	// Even an operator who excepts the guests' own range joins no two links.
	w, a, b := twoSites(t, egress.Settings{AllowPrivate: []string{guestapi.Subnet.String()}})
	first := w.box(withCredentials(only("a.test"), "KEY@a.test"))
	second := w.box(only("a.test", "b.test", guestapi.Subnet.String()))
	listener := must(first.guest.Listen(8000))
	defer listener.Close()
	dropped, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	if _, err := second.dialContext(dropped, "tcp", guestapi.GuestAddr.String()+":8000"); err == nil || second.reaches(guestapi.GatewayAddr.String()+":8000") {
		t.Error("one guest reached another")
	}
	// What the listener accepts first is the host's own connection.
	io.WriteString(must(first.link.Dial(t.Context(), 8000)), "host")
	if got := must(io.ReadAll(io.LimitReader(must(listener.Accept()), 4))); string(got) != "host" {
		t.Errorf("the listener first heard %q", got)
	}
	equal(t, "dials", w.dials.all())

	first.get("https://b.test/", "Sandbox-Id", second.id).wantBlocked(t)
	b.wantUntouched(t)
	second.get("https://a.test/", "Authorization", "Bearer "+first.placeholder("KEY"), "Sandbox-Id", first.id).wantOK(t)
	if a.sawMarker() {
		t.Error("one sandbox spent another's secret")
	}
	if first.get("https://a.test/", "Authorization", "Bearer "+first.placeholder("KEY")); !a.sawMarker() {
		t.Error("the owner's secret was not sent")
	}
}

func TestAGuestCannotReachTheControlAPI(t *testing.T) {
	w, api, _ := twoSites(t, egress.Settings{})
	for _, name := range []string{"hutch.test", "8000-id.previews.test", "alias.test"} {
		w.name(name, addrA)
	}
	for _, own := range []string{addrA + ":8080", "hutch.test:443", "*.previews.test:443"} {
		if err := w.gateway.Protect(own); err != nil {
			t.Fatal(err)
		}
	}
	for _, spec := range []netpolicy.Spec{{}, only("*", "*:8080", internet)} {
		box := w.box(spec)
		for _, url := range []string{"http://" + addrA + ":8080/", "http://alias.test:8080/", "https://hutch.test/", "https://8000-id.previews.test/"} {
			box.get(url).wantBlocked(t)
		}
		box.get("https://b.test/").wantOK(t)
	}
	api.wantUntouched(t)
}

func TestFetchesMadeForACallerObeyAddressRules(t *testing.T) {
	w := newWorld(t, egress.Settings{})
	w.name("registry.test", addrA)
	w.name("internal.test", addrInternal)
	internal := w.web(addrInternal, nil)
	w.web(addrA, func(rw http.ResponseWriter, r *http.Request) {
		if to := r.URL.Query().Get("to"); to != "" {
			http.Redirect(rw, r, "http://"+to+"/", http.StatusFound)
		}
	})
	client := &http.Client{Transport: w.gateway.Transport()}
	defer client.CloseIdleConnections()
	read(client.Get("https://registry.test/?to=registry.test")).wantOK(t)
	for _, to := range []string{"internal.test", addrInternal} {
		if r := read(client.Get("https://registry.test/?to=" + to)); fault.KindOf(r.err) != fault.Invalid || !strings.Contains(r.String(), "--egress-allow-private") {
			t.Errorf("a redirect to %s gave %v", to, r)
		}
	}

	spec := netpolicy.Spec{Proxy: &netpolicy.Proxy{Address: addrInternal + ":80"}}
	if err := w.gateway.Check(t.Context(), project, spec); fault.KindOf(err) != fault.Invalid {
		t.Errorf("a proxy on an internal address gave %v", err)
	}
	spec.Proxy.Address = "internal.test:80"
	w.box(spec).get("http://registry.test/").wantBlocked(t)
	internal.wantUntouched(t)
}

func TestNoCallerLoosensTheOperatorsCeiling(t *testing.T) {
	w, a, b := twoSites(t, egress.Settings{Allow: []string{"a.test", "*.b.test"}, Deny: []string{"bad.b.test"}})
	w.name("bad.b.test", addrB)
	for _, spec := range []netpolicy.Spec{{}, only("*", "*:443", internet), inMode(netpolicy.Learn), inMode(netpolicy.Ask, "a.test")} {
		box := w.box(spec)
		box.get("https://a.test/").wantOK(t)
		box.get("https://a.test/", "Host", "b.test").want(t, http.StatusForbidden)
		box.get("http://b.test/").want(t, http.StatusForbidden, "--egress-allow")
		box.get("http://bad.b.test/").want(t, http.StatusForbidden, "--egress-deny")
		box.get("http://" + addrB + "/").wantBlocked(t)
	}
	b.wantUntouched(t)
	equal(t, "lookups", w.lookups.all(), "a.test", "a.test", "a.test", "a.test")
	if len(a.lines()) != 4 {
		t.Errorf("requests: %v", a.lines())
	}
	for _, spec := range []netpolicy.Spec{
		{Options: netpolicy.Options{Passthrough: []string{"a.test"}}},
		{Proxy: &netpolicy.Proxy{Address: "b.test:1080"}},
		{DNSServers: []string{addrB}},
	} {
		if err := w.gateway.Check(t.Context(), project, spec); fault.KindOf(err) != fault.Invalid {
			t.Errorf("%s gave %v", asJSON(spec), err)
		}
	}
}

func TestAnOpenRelayKeepsHalfClosesAndRefusals(t *testing.T) {
	w := newWorld(t, egress.Settings{Hosts: []string{"Static.Test=" + addrA}})
	w.tcp(addrA, 9000, func(_ *mock, conn net.Conn) { conn.Write(must(io.ReadAll(conn))) })
	box := w.box(netpolicy.Spec{})
	conn, sent := box.connect("tcp", "static.test:9000"), strings.Repeat("0123456789", 300_000)
	io.WriteString(conn, sent)
	conn.(interface{ CloseWrite() error }).CloseWrite()
	if got := must(io.ReadAll(conn)); string(got) != sent {
		t.Errorf("got %d bytes back of %d", len(got), len(sent))
	}
	if _, err := box.dialContext(t.Context(), "tcp", "static.test:9001"); err == nil {
		t.Error("a closed port seemed to accept")
	}
	equal(t, "lookups", w.lookups.all())
	equal(t, "failures", w.logged(audit.Network, "fail", "port", "error"), "9001 connection refused")
}

func TestBadSettingsAreRefusedByName(t *testing.T) {
	for flag, settings := range map[string]egress.Settings{
		"--egress-allow-private":    {AllowPrivate: []string{"a.test"}},
		"--egress-allow ":           {Allow: []string{"a b c"}},
		"--egress-deny":             {Deny: []string{"GET a.test/x"}},
		"--egress-passthrough":      {Passthrough: []string{"*"}},
		"--egress-host":             {Hosts: []string{"a.test=b.test"}},
		"--egress-proxy":            {Proxy: "ftp://user:" + marker + "@a.test"},
		"--egress-no-proxy":         {NoProxy: []string{".a.test"}},
		"--egress-approval-timeout": {ApprovalTimeout: -1},
	} {
		_, err := egress.New(egress.Config{Settings: settings, Keys: t.TempDir()})
		if err == nil || !strings.Contains(err.Error(), flag) || strings.Contains(err.Error(), marker) {
			t.Errorf("%s: %v", flag, err)
		}
	}
}
