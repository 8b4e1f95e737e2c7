package netpolicy

import (
	"net/netip"
	"testing"
)

type bareMachine struct{}

func (bareMachine) Owns(netip.Addr) bool { return false }
func (bareMachine) Serves(Target) bool   { return false }
func (bareMachine) NamedOn(uint16) bool  { return false }

func TestAChosenSiteLiftsTheBanForItselfAlone(t *testing.T) {
	ceiling, err := NewCeiling(CeilingSpec{Chosen: []string{"mirror.test:443", "10.1.2.3:8081", "169.254.169.254:80"}}, bareMachine{})
	if err != nil {
		t.Fatal(err)
	}
	p, err := Compile(Spec{Options: Options{Mode: Closed}, AllowOut: []string{"*", "GET http://10.1.2.3:8081/a/*", "GET http://10.1.2.3:8081/b/*/c", "169.254.169.254"}}, ceiling)
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		name, addr string
		port       uint16
		want       bool
	}{
		{"mirror.test", "10.9.9.9", 443, true},
		{"mirror.test", "127.0.0.1", 443, true},
		{"mirror.test", "10.9.9.9", 80, false},
		{"mirror.test", "169.254.169.254", 443, false},
		{"other.test", "10.9.9.9", 443, false},
	} {
		if p.Admit(Target{Host: Host{Name: Name{c.name}}, Port: c.port, Protocol: HTTPS}, netip.MustParseAddr(c.addr)).Allowed() != c.want {
			t.Errorf("%+v", c)
		}
	}
	mirror := Host{Addr: netip.MustParseAddr("10.1.2.3")}
	for target, want := range map[Target]bool{
		{mirror, 8081, HTTP, "GET", "/a/x"}:                                   true,
		{mirror, 8081, HTTP, "GET", "/a/./x"}:                                 true,
		{mirror, 8081, HTTP, "GET", "/a/./../x"}:                              false,
		{mirror, 8081, HTTP, "GET", "/b/./c"}:                                 false,
		{mirror, 8081, HTTP, "PUT", "/a/x"}:                                   false,
		{mirror, 8081, TCP, "", ""}:                                           false,
		{mirror, 8081, UDP, "", ""}:                                           false,
		{mirror, 8082, HTTP, "GET", "/a/x"}:                                   false,
		{Host{Addr: netip.MustParseAddr("169.254.169.254")}, 80, TCP, "", ""}: false,
	} {
		if p.Decide(target).Allowed() != want {
			t.Errorf("%s %s %s %s: want %v", target.Protocol, target.Method, target, target.Path, want)
		}
	}
}
