package test

import (
	"net"
	"net/http"
	"net/netip"
	"testing"

	"github.com/hutchbox/hutch/test/harness"
)

func TestTestsHaveNoRouteBeyondTheirOwnHosts(t *testing.T) {
	host := harness.NewHost(t)
	for _, on := range []*harness.Host{nil, host} {
		if routes := (harness.Cmd{Args: []string{"ip", "route", "show", "default"}, Host: on}).Run(t).OK(t); routes != "" {
			t.Errorf("there is a default route: %s", routes)
		}
	}
	addrs, err := net.InterfaceAddrs()
	if err != nil {
		t.Fatal(err)
	}
	for _, addr := range addrs {
		ip := netip.MustParsePrefix(addr.String()).Addr()
		if ip.Is4() && !ip.IsLoopback() && !netip.MustParsePrefix("192.0.2.0/24").Contains(ip) {
			t.Errorf("the tests have the address %v", ip)
		}
	}

	listener := host.Listen(t, 0)
	go http.Serve(listener, http.NotFoundHandler()) //nolint:errcheck // it ends with the listener
	response, err := http.Get("http://" + listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusNotFound {
		t.Errorf("the test host answered %s", response.Status)
	}
}
