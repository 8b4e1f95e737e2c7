package netpolicy

import (
	"encoding/json"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/hutchbox/hutch/internal/fault"
)

// No address in this file is ever dialled: the package does no I/O.
var ownAddr = netip.MustParseAddr("11.0.0.1")

type fakeMachine struct{}

func (fakeMachine) Owns(addr netip.Addr) bool { return addr == ownAddr }
func (fakeMachine) Serves(Target) bool        { return false }
func (fakeMachine) NamedOn(uint16) bool       { return false }

func compile(t *testing.T, spec Spec, operator CeilingSpec) *Policy {
	t.Helper()
	ceiling, err := NewCeiling(operator, fakeMachine{})
	if err != nil {
		t.Fatal(err)
	}
	policy, err := Compile(spec, ceiling)
	if err != nil {
		t.Fatal(err)
	}
	return policy
}

func at(addr netip.Addr, port uint16) Target {
	return Target{Host: Host{Addr: addr}, Port: port, Protocol: TCP}
}

func lastOf(prefix netip.Prefix) netip.Addr {
	bytes := prefix.Addr().AsSlice()
	for bit := prefix.Bits(); bit < 8*len(bytes); bit++ {
		bytes[bit/8] |= 0x80 >> (bit % 8)
	}
	addr, _ := netip.AddrFromSlice(bytes)
	return addr
}

func TestBothEndsOfEachSpecialRangeAreBannedWhateverACallerAllows(t *testing.T) {
	named := Target{Host: Host{Name: Name{"a.test"}}, Port: 443, Protocol: HTTPS}
	for text := range strings.FieldsSeq(`0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12
		192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/4 240.0.0.0/4
		168.63.129.16/32 11.0.0.1/32 ::/96 ::ffff:0:0:0/96 64:ff9b::/96 64:ff9b:1::/48 100::/64 2001::/23 2001:db8::/32 2002::/16
		3fff::/20 5f00::/16 fc00::/7 fe80::/10 fec0::/10 ff00::/8`) {
		prefix := netip.MustParsePrefix(text)
		policy := compile(t, Spec{AllowOut: []string{text, "a.test"}, DenyOut: []string{AllTraffic}}, CeilingSpec{})
		for _, end := range []netip.Addr{prefix.Addr(), lastOf(prefix)} {
			for _, addr := range []netip.Addr{end, netip.AddrFrom16(end.As16()), netip.AddrFrom16(end.As16()).WithZone("eth0")} {
				if policy.Decide(at(addr, 443)).Reason != Banned || policy.Admit(named, addr).Reason != Banned {
					t.Errorf("%v is not banned", addr)
				}
			}
		}
	}
	open := compile(t, Spec{}, CeilingSpec{})
	for text := range strings.FieldsSeq(`1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 126.255.255.255 128.0.0.0 169.253.255.255
		172.15.255.255 172.32.0.0 192.167.255.255 192.169.0.0 198.17.255.255 198.20.0.0 223.255.255.255 ::ffff:11.0.0.2 2001:200:: 2003::`) {
		if verdict := open.Decide(at(netip.MustParseAddr(text), 443)); !verdict.Allowed() {
			t.Errorf("%s: %+v", text, verdict)
		}
	}
}

func TestAnExceptionOpensOnlyWhatItStates(t *testing.T) {
	for _, c := range []struct {
		exception, address string
		want               bool
	}{
		{"10.1.0.0/16", "10.1.2.3:22", true}, {"10.1.0.0/16", "10.2.0.0:22", false},
		{"127.0.0.1:5432", "127.0.0.1:5432", true}, {"127.0.0.1:5432", "127.0.0.1:5433", false},
		{"11.0.0.1", "11.0.0.1:80", true},
		{"0.0.0.0/0", "0.0.0.0:80", false}, {"0.0.0.0/0", "224.0.0.1:80", false}, {"0.0.0.0/0", "[::1]:80", false},
		{"0.0.0.0/0", "169.254.169.254:80", false}, {"169.254.169.254", "169.254.169.254:80", true},
	} {
		address := netip.MustParseAddrPort(c.address)
		if got := compile(t, Spec{}, CeilingSpec{AllowPrivate: []string{c.exception}}).Decide(at(address.Addr(), address.Port())); got.Allowed() != c.want {
			t.Errorf("%s under %s: %+v", c.address, c.exception, got)
		}
	}
}

func TestPrecedence(t *testing.T) {
	all, mode := []string{AllTraffic}, func(m Mode) Options { return Options{Mode: m} }
	for _, c := range []struct {
		spec Spec
		host string
		want Reason
	}{
		{Spec{}, "12.0.0.1", Default},
		{Spec{AllowOut: []string{"13.0.0.1"}}, "12.0.0.1", Default},
		{Spec{DenyOut: []string{"12.0.0.0/8"}}, "::ffff:12.0.0.1", DeniedAddress},
		{Spec{AllowOut: []string{"12.0.0.0/8"}, DenyOut: []string{"12.0.0.1"}}, "12.0.0.1", Listed},
		{Spec{DenyOut: all}, "2003::1", Unlisted},
		{Spec{AllowInternet: new(false)}, "2003::1", Unlisted},
		{Spec{AllowOut: all, DenyOut: all}, "a.test", Default},
		{Spec{AllowOut: []string{"*"}, DenyOut: all}, "a.test", Listed},
		{Spec{AllowOut: []string{"*"}, DenyOut: all}, "12.0.0.1", Unlisted},
		{Spec{DenyOut: all, Options: mode(Open)}, "a.test", Unlisted},
		{Spec{DenyOut: all, Options: mode(Learn)}, "a.test", Unlisted},
		{Spec{DenyOut: all, Options: mode(Ask)}, "a.test", Unapproved},
		{Spec{DenyOut: []string{"12.0.0.1"}, Options: mode(Ask)}, "12.0.0.1", DeniedAddress},
	} {
		host, _ := ParseHost(c.host)
		if got := compile(t, c.spec, CeilingSpec{}).Decide(Target{Host: host, Port: 443, Protocol: HTTPS}); got.Reason != c.want {
			t.Errorf("%s under %+v: %s, want %s", c.host, c.spec, got.Reason, c.want)
		}
	}
}

func TestABadSpecIsRefusedByNamingTheEntry(t *testing.T) {
	for text, want := range map[string]string{
		`{"allowOut":["ok.test","a b c"],"denyOut":["0.0.0.0/0"]}`:                         `allowOut entry "a b c"`,
		`{"allowOut":["a.test"]}`:                                                          "0.0.0.0/0",
		`{"denyOut":["a.test"]}`:                                                           `denyOut entry "a.test"`,
		`{"dnsServers":["::1"]}`:                                                           `dnsServers entry "::1"`,
		`{"rules":{"*":[]}}`:                                                               `rules key "*"`,
		`{"rules":{"a.test":[],"A.test.":[]}}`:                                             "same host",
		`{"rules":{"a.test:80":[]}}`:                                                       "http://a.test",
		`{"rules":{"a.test":[{},{}]}}`:                                                     "one rule",
		`{"rules":{"a.test":[{"headers":{"host":"b.test"}}]}}`:                             `"Host"`,
		`{"rules":{"a.test":[{"headers":{"X":"a\r\nY: b"}}]}}`:                             "line break",
		`{"rules":{"a.test":[{"headers":{"X":"${e2b.secret.a}"}}]}}`:                       "malformed placeholder",
		`{"rules":{"a.test":[{"headers":{"X":"${e2b.identity.tokens.a}"}}]}}`:              "iam",
		`{"proxy":{"address":"socks5://a.test:1"}}`:                                        "egressProxy.address",
		`{"proxy":{"address":"a.test:1","tls":{"enabled":true,"caCert":"x"}}}`:             "caCert",
		`{"options":{"mode":"strict"}}`:                                                    `"strict"`,
		`{"options":{"credentials":[{"env":"K","secret":"k","host":"*.a"}]}}`:              `"*.a"`,
		`{"allowOut":["GET a.test"],"options":{"mode":"closed","passthrough":["a.test"]}}`: "passthrough",
	} {
		var spec Spec
		if err := json.Unmarshal([]byte(text), &spec); err != nil {
			t.Fatal(err)
		}
		if _, err := Compile(spec, nil); fault.KindOf(err) != fault.Invalid || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
}

func TestOptionsArriveAsMetadataAndAreStoredWhole(t *testing.T) {
	spec := Spec{DNSServers: []string{}}
	for key, value := range map[string]string{
		"hutch.egress": " Ask ", "hutch.passthrough": "a.test, b.test", "hutch.max-requests": "3", "hutch.max-bytes-sent": "1k",
		"hutch.max-secret-uses": "2", "hutch.secrets": "API_KEY@c.test,\r\nT=git@GET|POST d.test/x/* as basic:me",
	} {
		if known, err := ApplyOption(&spec, key, value); !known || err != nil {
			t.Errorf("%s: %v, %v", key, known, err)
		}
		if _, err := ApplyOption(new(Spec), key, "-1"); key != "hutch.passthrough" && (fault.KindOf(err) != fault.Invalid || !strings.Contains(err.Error(), key)) {
			t.Errorf("a bad %s gave %v", key, err)
		}
	}
	const stored = `{"dnsServers":[],"options":{"mode":"ask","passthrough":["a.test","b.test"],"credentials":[` +
		`{"env":"API_KEY","secret":"api_key","host":"c.test"},{"env":"T","secret":"git","host":"GET|POST d.test/x/*","as":"basic:me"}],` +
		`"budget":{"requests":3,"bytesSent":1024,"secretUses":2}}}`
	var loaded Spec
	if err := json.Unmarshal([]byte(stored), &loaded); err != nil || !reflect.DeepEqual(loaded, spec) {
		t.Errorf("got %+v, want %+v: %v", spec, loaded, err)
	}
	if text, _ := json.Marshal(spec); string(text) != stored {
		t.Errorf("stored as %s", text)
	}
}

func TestEntriesThatDoMoreOrLessThanTheySeemToAreWarnedOf(t *testing.T) {
	for entry, warned := range map[string]bool{"*.com": true, "*.github.io": true, "*": true, "10.0.0.1": true, "denied.test": true, "*.example.com": false, "*.internal": false, "12.0.0.1": false} {
		warnings := compile(t, Spec{AllowOut: []string{entry}, DenyOut: []string{AllTraffic}}, CeilingSpec{Deny: []string{"denied.test"}}).Describe().Warnings
		if slices.ContainsFunc(warnings, func(w string) bool { return strings.HasPrefix(w, entry) }) != warned {
			t.Errorf("%s: %q", entry, warnings)
		}
	}
}
