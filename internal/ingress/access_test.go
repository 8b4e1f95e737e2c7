package ingress

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/ids"
	"github.com/hutchbox/hutch/internal/sandbox"
)

var wakes = sandbox.Lifetime{WakeOnTraffic: true}

func TestWebPageCannotDriveTheAPI(t *testing.T) {
	g := newRig(t, Settings{AllowHosts: []string{"hutch.internal"}})
	b := g.add(sandbox.Config{})
	b.serve(8080, hello)
	for _, method := range []string{"GET", "POST", "DELETE", "OPTIONS"} {
		g.want(g.request(method, "http://rebound.test/sandboxes", nil), 403, "--allow-host")
		g.want(g.request(method, "http://localhost.rebound.test/sandboxes", nil), 403, "--allow-host")
		for _, origin := range []string{"http://page.test", "null", b.preview(8080), "http://127.0.0.1:1"} {
			reply := g.want(g.request(method, "/sandboxes", nil, "Origin", origin), 403, "another origin")
			equal(t, "CORS", reply.Header.Get("Access-Control-Allow-Origin"), "")
		}
		g.want(g.request(method, "/sandboxes", nil, "Sec-Fetch-Site", "same-site"), 403, "another origin")
	}
	g.want(g.request("GET", "/", nil, "Origin", "http://page.test", "Connection", "Upgrade", "Upgrade", "websocket"), 403, "another origin")
	g.want(g.request("GET", "/", nil, "Sec-Fetch-Site", "cross-site", "Sec-Fetch-Dest", "iframe"), 403, "another origin")
	g.want(g.request("OPTIONS", "/sandboxes", nil, "Origin", "http://page.test",
		"Access-Control-Request-Method", "POST", "Access-Control-Request-Headers", "x-api-key"), 403, "another origin")
	g.want(b.routed(8080, "POST", "/", nil, "Origin", "http://page.test"), 403, "another origin")
	g.want(b.routed(8080, "GET", "http://rebound.test/", nil), 403, "--allow-host")
	equal(t, "calls that reached the API", g.apiCalls.Load(), 0)
	b.wantUntouched()

	for _, base := range []string{"", "http://LOCALHOST.:7070", "http://api.localhost", "http://[::1]:7070", "http://hutch.internal"} {
		g.want(g.request("POST", base+"/sandboxes", nil), 200, "control API")
	}
	g.want(g.request("POST", "/sandboxes", nil, "Origin", "http://"+g.address), 200, "control API")
	g.want(g.request("GET", "/", nil, "Sec-Fetch-Site", "cross-site", "Sec-Fetch-Dest", "document"), 200, "control API")
}

func TestPageWithATokenCanCallTheDaemon(t *testing.T) {
	g := newRig(t, Settings{})
	b := g.add(sandbox.Config{})
	b.serve(guestapi.DaemonPort, hello)
	const asked = "e2b-sandbox-id,e2b-sandbox-port,x-access-token"
	for _, url := range []string{"/envs", b.preview(guestapi.DaemonPort) + "/envs", b.preview(guestapi.InterpreterPort) + "/execute"} {
		reply := g.want(g.request("OPTIONS", url, nil, "Origin", "http://page.test",
			"Access-Control-Request-Method", "POST", "Access-Control-Request-Headers", asked), 204, "")
		equal(t, "allowed headers", reply.Header.Get("Access-Control-Allow-Headers"), asked)
	}
	b.wantUntouched()
	reply := g.want(b.daemon("GET", "/envs", nil, "Origin", "http://page.test"), 200, "hello")
	equal(t, "allowed origin", reply.Header.Get("Access-Control-Allow-Origin"), "*")
	equal(t, "credentials", reply.Header.Get("Access-Control-Allow-Credentials"), "")
}

func TestDaemonIsNeverPublic(t *testing.T) {
	g := newRig(t, Settings{})
	b, other := g.add(sandbox.Config{}), g.add(sandbox.Config{})
	b.serve(guestapi.DaemonPort, hello)
	for path, route := range daemonRoutes {
		status := 401
		if path == healthPath {
			status = 204
		}
		for _, token := range []string{"", other.AccessToken, b.TrafficToken, b.AccessToken[1:]} {
			g.want(b.daemon(route.methods[0], path, nil, headerAccessToken, token, headerTrafficToken, b.TrafficToken), status, "")
			g.want(g.request(route.methods[0], b.preview(guestapi.DaemonPort)+path, nil, headerAccessToken, token), status, "")
		}
	}
	b.wantUntouched()
	g.want(b.daemon("GET", "/envs", nil), 200, "hello")
}

func TestLifecycleRoutesAreUnreachable(t *testing.T) {
	g := newRig(t, Settings{})
	b := g.add(sandbox.Config{})
	b.serve(guestapi.DaemonPort, hello)
	b.serve(guestapi.ControlPort, hello)
	for _, path := range []string{"/init", "/freeze", "/fsfreeze", "/files/../init", "/metrics", "/files/compose", "/hutch%2Fv1%2Farchive", "//files", "/process.Process/Other"} {
		g.want(b.daemon("POST", path, nil), 404, "no such route")
	}
	g.want(b.daemon("DELETE", "/files", nil), 405, "GET, HEAD, POST")
	g.want(b.routed(guestapi.ControlPort, "GET", "/", nil), 403, "reserved")
	g.want(g.request("GET", b.preview(guestapi.ControlPort), nil), 403, "reserved")
	for _, port := range []string{"049982", "+49982", "115518", "0", "http"} {
		g.want(b.daemon("GET", "/", nil, headerSandboxPort, port), 400, "from 1 to 65535")
	}
	g.want(b.daemon("GET", "/", nil, headerSandboxPort, ""), 400, "Send both")
	g.want(b.daemon("GET", "/", nil, headerSandboxID, "<b>"), 400, "lower-case")
	b.wantUntouched()
}

func TestInterpreterAlwaysNeedsAToken(t *testing.T) {
	g := newRig(t, Settings{})
	b := g.add(sandbox.Config{})
	b.serve(guestapi.InterpreterPort, hello)
	base := b.preview(guestapi.InterpreterPort)
	for _, path := range []string{"/execute", "/contexts", "/health"} {
		g.want(g.request("POST", base+path, nil), 401, "access token")
	}
	for _, path := range []string{"/execute", "/contexts/../execute", "/contexts/..%2Fexecute"} {
		g.want(g.request("POST", base+path, nil, headerTrafficToken, b.TrafficToken), 401, "access token")
	}
	b.wantUntouched()
	g.want(g.request("POST", base+"/contexts/a-1/restart", nil, headerTrafficToken, b.TrafficToken), 200, "hello")
	g.want(b.routed(guestapi.InterpreterPort, "POST", "/execute", strings.NewReader("{}")), 200, "hello")
	equal(t, "recorded action", g.recorded(1)[0].Action, "execute")
}

func TestCredentialsAreCheckedBeforeWaking(t *testing.T) {
	g := newRig(t, Settings{})
	config := sandbox.Config{Lifetime: wakes, Ingress: sandbox.Ingress{Private: true}}
	a, b := g.add(config), g.add(config)
	b.serve(8080, hello)
	b.become(sandbox.Paused)
	g.want(g.request("GET", b.preview(8080), nil), 403, "private")
	g.want(g.request("GET", b.preview(8080), nil, headerTrafficToken, a.TrafficToken), 403, "private")
	g.want(b.routed(8080, "GET", "/", nil, headerTrafficToken, a.TrafficToken), 403, "private")
	g.want(b.daemon("GET", "/health", nil, headerAccessToken, ""), 403, "access token")
	g.want(b.daemon("GET", "/envs", nil, headerAccessToken, a.AccessToken), 403, "access token")
	g.want(b.routed(guestapi.InterpreterPort, "POST", "/execute", nil, headerAccessToken, a.AccessToken), 403, "access token")
	g.want(g.request("GET", b.preview(guestapi.DaemonPort)+sign(a.AccessToken, "read", "f", "", 0), nil), 401, "invalid signature")
	b.wantUntouched()
	g.want(g.request("GET", b.preview(8080), nil, headerTrafficToken, b.TrafficToken), 200, "hello")
}

func TestGuestNeverSeesOurCredentials(t *testing.T) {
	g := newRig(t, Settings{})
	b := g.add(sandbox.Config{})
	for _, port := range []uint16{guestapi.DaemonPort, guestapi.InterpreterPort, 8080} {
		b.serve(port, hello)
	}
	key := "e2b_" + ids.Token(20)
	ours := []string{headerAPIKey, key, "Authorization", "Bearer " + key, headerAccessToken, b.AccessToken, headerTrafficToken, b.TrafficToken}
	for _, r := range []*http.Request{
		b.daemon("GET", "/envs", nil, append(ours, guestapi.AckHeader, "1")...),
		b.routed(guestapi.InterpreterPort, "GET", "/contexts", nil, ours...),
		b.routed(8080, "GET", "/", nil, ours...),
		g.request("GET", b.preview(8080), nil, ours...),
		g.request("GET", sign(b.AccessToken, "read", "f", "", 0), nil),
	} {
		g.want(r, 200, "hello")
		seen := fmt.Sprint(b.last().URL, b.last().Header)
		for _, secret := range []string{key, b.AccessToken, b.TrafficToken, "signature", guestapi.AckHeader} {
			if strings.Contains(seen, secret) {
				t.Errorf("%s: the guest saw %s in %s", r.URL, secret, seen)
			}
		}
	}

	g.want(g.request("GET", b.preview(8080), nil, headerAPIKey, "the app's", "Authorization", "Bearer its own"), 200, "hello")
	equal(t, "the app's key", b.last().Header.Get(headerAPIKey), "the app's")
	equal(t, "the app's bearer", b.last().Header.Get("Authorization"), "Bearer its own")
}

func TestSignedURLBindsPathUserOperationAndExpiry(t *testing.T) {
	g := newRig(t, Settings{})
	other, b := g.add(sandbox.Config{}), g.add(sandbox.Config{})
	b.serve(guestapi.DaemonPort, hello)
	later := time.Now().Add(time.Hour).Unix()
	good := sign(b.AccessToken, "read", "/a b+c", "user", later)
	altered := func(name, value string) string {
		u, _ := url.Parse(good)
		query := u.Query()
		query.Set(name, value)
		return "/files?" + query.Encode()
	}
	// Signed for reading a path that spells out a write.
	posing, _ := url.Parse(sign(b.AccessToken, "read", "/etc/passwd:write:root", "", 0))
	for _, base := range []string{"", b.preview(guestapi.DaemonPort)} {
		for _, bad := range []string{
			altered("path", "/etc/shadow"), altered("username", "root"), altered("signature", "v1_short"), altered("signature", ""),
			altered("signature_expiration", fmt.Sprint(later+1)), altered("signature_expiration", ""),
		} {
			g.want(g.request("GET", base+bad, nil), 401, "invalid signature")
		}
		g.want(g.request("POST", base+good, nil), 401, "invalid signature")
		g.want(g.request("POST", base+"/files?path=/etc/passwd&username=root:read:&signature="+url.QueryEscape(posing.Query().Get("signature")), nil), 401, "invalid")
		g.want(g.request("GET", base+good, nil, headerAccessToken, "wrong"), 401, "access token")
		g.want(g.request("GET", base+sign(b.AccessToken, "read", "f", "", time.Now().Unix()-5), nil), 401, `"signature is already expired"`)
	}
	g.want(g.request("GET", b.preview(guestapi.DaemonPort)+strings.Replace(good, "/files", "/hutch/v1/archive", 1), nil), 401, "access token")
	b.wantUntouched()

	g.want(g.request("GET", good+"&path=/etc/shadow&username=root", nil, "Authorization", "Basic cm9vdDo="), 200, "hello")
	equal(t, "the guest's query", b.last().URL.RawQuery, "path=%2Fa+b%2Bc&username=user")
	equal(t, "the guest's Authorization", b.last().Header.Get("Authorization"), "")
	g.want(g.request("POST", sign(b.AccessToken, "write", "", "", 0), strings.NewReader("data")), 200, "hello")
	other.wantUntouched()
}

func TestSignatureMatchesTheSDKs(t *testing.T) {
	// Printed by getSignature in the npm package e2b.
	r := httptest.NewRequest("GET", "/files?path=notes.txt&username=root&signature=v1_IWkZjv7OsQU%2BlHm27RcAvLBR7j4AFLfstrZSAjNeFkY", nil)
	sig, err := parseSignature(r, time.Now())
	check(t, err)
	equal(t, "another token", sig.madeWith("other"), false)
	equal(t, "its token", sig.madeWith("token"), true)
}

func TestBadSignaturesAreRateLimited(t *testing.T) {
	g := newRig(t, Settings{})
	b := g.add(sandbox.Config{})
	b.serve(guestapi.DaemonPort, hello)
	good := sign(b.AccessToken, "read", "f", "", 0)
	g.want(g.request("GET", good, nil), 200, "hello")

	var tries int64
	for status := 401; status != 429; tries++ {
		if status != 401 || tries > 100*missBurst {
			t.Fatalf("try %d got %d", tries, status)
		}
		reply := g.open(g.request("HEAD", sign("guess", "read", "f", "", 0), nil))
		status = reply.StatusCode
	}
	equal(t, "searches, which a refused try must not cause", g.searches.Load(), tries)
	g.want(g.request("GET", good, nil), 200, "hello")
	equal(t, "searches after a known sandbox's URL", g.searches.Load(), tries)
}

func BenchmarkSignedSearchOf10000(b *testing.B) {
	tokens := make([]string, 10000)
	for i := range tokens {
		tokens[i] = ids.Token(32)
	}
	sig, err := parseSignature(httptest.NewRequest("GET", sign("absent", "read", strings.Repeat("/dir", 1000), "", 0), nil), time.Now())
	check(b, err)
	for b.Loop() {
		for _, token := range tokens {
			if sig.madeWith(token) {
				b.Fatal("matched")
			}
		}
	}
}
