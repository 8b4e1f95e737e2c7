package egress

import (
	"cmp"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/hutchbox/hutch/internal/netpolicy"
)

const (
	// referred allows a download that a Site with Downloads redirected to.
	referred netpolicy.Reason = "referred"
	// maxReferrals bounds the redirects that are followed for one request.
	maxReferrals = 5
)

var redirectStatuses = []int{
	http.StatusMovedPermanently, http.StatusFound, http.StatusSeeOther, http.StatusTemporaryRedirect, http.StatusPermanentRedirect,
}

// mayRefer reports whether a verdict is only that nobody has listed the target.
func mayRefer(reason netpolicy.Reason) bool {
	return reason == netpolicy.Unlisted || reason == netpolicy.Unapproved
}

// fetchDownload takes a site's reply to r. If that redirects to a host that the
// guest may not reach, it returns what the gateway finds there instead.
//
// The guest must not choose that host, or send it anything. Servers build
// redirects from queries and from headers such as X-Forwarded-Host, so the site
// is asked again with the path alone, and only that answer is followed.
func (e *exchange) fetchDownload(r *http.Request, reply *http.Response) (*http.Response, error) {
	if r.Method != http.MethodGet && r.Method != http.MethodHead || r.URL.RawQuery != "" {
		return reply, nil
	}
	if _, next := e.referral(reply); next == nil {
		return reply, nil
	}
	_ = reply.Body.Close()
	again := bareRequest(r, r.URL)
	again.Host = r.Host
	reply, err := e.send(again)
	for hop := 0; err == nil; hop++ {
		location, next := e.referral(reply)
		if next == nil || hop == maxReferrals {
			if hop > 0 {
				asFromSite(reply)
			}
			return reply, nil
		}
		_ = reply.Body.Close()
		reply, err = next.send(bareRequest(r, location))
		e.upstreamBody = next.upstreamBody
		if err != nil {
			e.target = next.target // for the failure to name
		}
	}
	return nil, err
}

// referral returns where reply leads, and an exchange that takes no credential
// there. It returns nil if the redirect is the guest's own to follow, or none.
func (e *exchange) referral(reply *http.Response) (*url.URL, *exchange) {
	location, err := reply.Location()
	if err != nil || !slices.Contains(redirectStatuses, reply.StatusCode) || location.User != nil {
		return nil, nil
	}
	t := netpolicy.Target{Protocol: netpolicy.Protocol(location.Scheme), Method: e.target.Method, Path: cmp.Or(location.EscapedPath(), "/")}
	if t.Protocol != netpolicy.HTTPS && location.Scheme != reply.Request.URL.Scheme {
		return nil, nil
	}
	if t.Host, t.Port, err = netpolicy.ParseAuthority(location.Host); t.Port == 0 {
		t.Port = map[netpolicy.Protocol]uint16{netpolicy.HTTP: 80, netpolicy.HTTPS: 443}[t.Protocol]
	}
	// A host that the guest's path spells out may be the guest's choice.
	path, _ := url.PathUnescape(e.target.Path)
	if err != nil || t.Name.IsZero() || strings.Contains(strings.ToLower(path), strings.ToLower(location.Hostname())) || !mayRefer(e.decide(t).Reason) {
		return nil, nil
	}
	return location, &exchange{
		session: e.session, target: t, verdict: netpolicy.Verdict{Reason: referred}, flow: &flow{},
		kind: transportKind{protocol: t.Protocol, roots: e.kind.roots, referred: true},
	}
}

// bareRequest has nothing of r's but its method and context.
func bareRequest(r *http.Request, location *url.URL) *http.Request {
	bare := &http.Request{Method: r.Method, URL: location, Header: http.Header{"User-Agent": {"hutch"}, "Accept": {"*/*"}}}
	return bare.WithContext(r.Context())
}

// asFromSite fits another host's reply for a guest that takes it for the site's.
func asFromSite(reply *http.Response) {
	if location, err := reply.Location(); err == nil {
		reply.Header.Set("Location", location.String())
	}
	for _, name := range []string{"Accept-Ranges", "Set-Cookie", "Www-Authenticate"} {
		reply.Header.Del(name)
	}
}
