package egress_test

import (
	"cmp"
	"fmt"
	"net/http"
	"testing"

	"github.com/hutchbox/hutch/internal/audit"
	"github.com/hutchbox/hutch/internal/egress"
	"github.com/hutchbox/hutch/internal/netpolicy"
)

// registryWorld has a site with downloads, which anyone can make redirect to
// a.test, and which keeps its files at b.test.
func registryWorld(t *testing.T, mode netpolicy.Mode, settings egress.Settings) (_ *box, registry, a, b *mock) {
	settings.Sites = []egress.Site{{Host: must(netpolicy.ParseHost("registry.test")), Port: 443, Downloads: true}}
	w, a, b := twoSites(t, settings)
	w.name("registry.test", "203.0.113.3")
	w.name("hops.test", "203.0.113.3")
	w.name("internal.test", addrInternal)
	places := map[string]string{
		"/file": "https://b.test/blob?signature=1", "/far": "https://hops.test/file", "/loop": "https://hops.test/loop",
		"/plain": "http://b.test/", "/internal": "https://internal.test/", "/address": "https://" + addrB + "/", "/out/A.test": "https://a.test/",
	}
	registry = w.web("203.0.113.3", func(rw http.ResponseWriter, r *http.Request) {
		http.Redirect(rw, r, cmp.Or(r.URL.Query().Get("next"), r.Header.Get("X-Base"), places[r.URL.Path]), http.StatusFound)
	})
	return w.box(withCredentials(inMode(mode, "registry.test"), "KEY@registry.test as bearer")), registry, a, b
}

func TestASitesDownloadsArriveAndTheirHostHearsNothingOfTheGuest(t *testing.T) {
	for _, mode := range []netpolicy.Mode{netpolicy.Closed, netpolicy.Ask} {
		box, registry, a, b := registryWorld(t, mode, egress.Settings{})
		box.get("https://registry.test/file", "X-Note", "private", "X-Base", "https://a.test/").wantOK(t)
		box.get("https://registry.test/far").wantOK(t)
		equal(t, "downloads", b.lines(), "GET b.test/blob?signature=1", "GET b.test/blob?signature=1")
		for _, r := range b.requests.all() {
			if got := fmt.Sprint(r.Header); got != "map[Accept:[*/*] User-Agent:[hutch]]" {
				t.Errorf("the download's host got %s", got)
			}
		}
		if asked := registry.requests.all()[1]; asked.Header.Get("Authorization") != "Bearer "+marker {
			t.Error("the site was asked again without its token")
		}
		a.wantUntouched(t)
		equal(t, "the log", box.logged(audit.Network, "allow", "host", "reason")[:3], "registry.test listed", "registry.test listed", "b.test referred")
		if mode == netpolicy.Closed {
			box.get("https://b.test/blob?signature=1").wantBlocked(t)
		}
	}
}

func TestOtherRedirectsOfASiteAreNotFollowed(t *testing.T) {
	box, _, a, b := registryWorld(t, netpolicy.Closed, egress.Settings{})
	for _, path := range []string{"/?next=https://a.test/", "/out/A.test", "/plain", "/address", "/loop"} {
		box.get("https://registry.test"+path).want(t, http.StatusFound)
	}
	box.do("POST https://registry.test/file").want(t, http.StatusFound)
	box.get("https://registry.test/internal").want(t, http.StatusForbidden, "internal.test", "not public")
	a.wantUntouched(t)
	b.wantUntouched(t)

	box, _, _, b = registryWorld(t, netpolicy.Closed, egress.Settings{Deny: []string{"b.test"}})
	box.get("https://registry.test/file").want(t, http.StatusFound)
	b.wantUntouched(t)
}
