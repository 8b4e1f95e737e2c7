package api

import (
	"encoding/json"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/sandbox"
	"github.com/hutchbox/hutch/internal/size"
)

func newCall(target, body string) *call {
	r := httptest.NewRequest(http.MethodPost, target, strings.NewReader(body))
	return &call{w: httptest.NewRecorder(), r: r, ctx: r.Context()}
}

func parseCreate(body string) (sandbox.CreateRequest, error) {
	wire, err := decode[apiv1.NewSandbox](newCall("/", body))
	if err != nil {
		return sandbox.CreateRequest{}, err
	}
	return createRequest(wire, longTimeout)
}

func TestRoutesAndRolesAreThoseOfTheSpecification(t *testing.T) {
	spec, err := os.ReadFile("../../api/openapi.yaml")
	if err != nil {
		t.Fatal(err)
	}
	specified := map[string]access{}
	var path, operation string
	for _, m := range regexp.MustCompile(`(?m)^  (/\S+):$|^    (get|post|put|patch|delete):$|^      x-role: (\w+)$`).FindAllStringSubmatch(string(spec), -1) {
		switch {
		case m[1] != "":
			path = m[1]
		case m[2] != "":
			operation = strings.ToUpper(m[2]) + " " + path
			specified[operation] = anyone
		default:
			specified[operation] = access(m[3])
		}
	}
	for _, rt := range new(server).routes() {
		if operation := rt.method + " " + rt.path; specified[operation] == rt.need {
			delete(specified, operation)
		} else {
			t.Errorf("%s needs %q, and is specified as %q", operation, rt.need, specified[operation])
		}
	}
	if len(specified) > 0 {
		t.Errorf("not served as specified: %v", specified)
	}
}

func TestBadCreateNamesItsCauseAndNoValue(t *testing.T) {
	with := func(fields string) string { return `{"templateID":"base",` + fields + `}` }
	option := func(key, value string) string { return with(`"metadata":{"` + key + `":"` + value + `"}`) }
	for body, want := range map[string]string{
		``:                      "templateID is required",
		`{"templateID":`:        "ends too soon",
		`{"templateID":marker}`: "at byte 14",
		`{} {}`:                 "text follows",
		`["marker"]`:            "must be a JSON object",
		"\xff\xfe{\x00}\x00":    "not UTF-8",
		strings.Repeat("[", 99): "nested",

		with(`"templateID":"marker"`):                   `"templateID" is given twice`,
		with(`"timeout":"marker"`):                      `"timeout" must be a whole number`,
		with(`"timeout":1.5`):                           `"timeout" must be a whole number`,
		with(`"envVars":{"A":["marker"]}`):              `"envVars.A" must be a string`,
		with(`"allowInternetAccess":false`):             `"allowInternetAccess" is not supported`,
		with(`"network":{"denyout":["marker"]}`):        `"network.denyout" is not supported`,
		with(`"network":{"rules":{"a":[{"if":true}]}}`): `"network.rules.a.0.if" is not supported`,
		with(`"network":{"httpsPorts":[65979]}`):        "httpsPorts",
		with(`"iam":{"tokens":{}}`):                     "iam",
		with(`"mcp":{}`):                                "mcp",
		with(`"volumeMounts":[{"path":"/x"}]`):          "volumeMounts",

		option("hutch.memmory", "1g"):     "hutch.memory",
		option("Hutch.egress", "ask"):     "is not an option",
		option("hutch.cpus", "0"):         "hutch.cpus",
		option("hutch.memory", "lots"):    "such as 512MiB",
		option("hutch.idle", "-1"):        "hutch.idle",
		option("hutch.egress", "maybe"):   "hutch.egress",
		option("hutch.mounts", "/a:/b:x"): "hutch.mounts",
		option("hutch.mounts", "a:/b"):    "hutch.mounts",
	} {
		_, err := parseCreate(body)
		if fault.KindOf(err) != fault.Invalid || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "marker") {
			t.Errorf("%s: got %v, want %q", body, err, want)
		}
	}
	if _, err := parseCreate(option("k", strings.Repeat("x", maxBody))); fault.KindOf(err) != fault.TooLarge {
		t.Errorf("a large body: %v", err)
	}
}

func TestKeyRevokedWhileItsBodyArrivesIsRefused(t *testing.T) {
	c, revoked := newCall("/", "{}"), make(chan struct{})
	c.revoked = revoked
	close(revoked)
	if _, err := decode[apiv1.NewKey](c); fault.KindOf(err) != fault.Unauthenticated {
		t.Errorf("got %v", err)
	}
}

func TestCreateTakesOptionsAsPeopleWriteThem(t *testing.T) {
	got, err := parseCreate("\ufeff" + `{"templateID":" base", "mcp":null, "later":null, "timeout":999999999999999999,
		"network":{"dnsServers":[]}, "metadata":{"hutch.cpus":" 4", "hutch.memory":"512m", "hutch.idle":"90",
		"hutch.mounts":"/a:/b, /c:/d:rw", "hutch":"a label"}}` + "\r\n")
	if err != nil {
		t.Fatal(err)
	}
	mounts := []sandbox.Mount{{Host: "/a", Path: "/b", ReadOnly: true}, {Host: "/c", Path: "/d"}}
	if got.Template != "base" || got.Limits != (sandbox.Limits{CPUs: 4, Memory: 512 * size.MiB}) || !reflect.DeepEqual(got.Mounts, mounts) ||
		got.Lifetime.PauseWhenIdle != 90*time.Second || got.Lifetime.Timeout < 1e6*time.Hour || got.Egress.DNSServers == nil {
		t.Errorf("%+v", got)
	}
}

func FuzzCreateIsAcceptedOrRefusedByName(f *testing.F) {
	f.Add(`{"templateID":"base","a":null,"metadata":{"hutch.mounts":"/a:/b"},"network":{"rules":{"a":[{"transform":{"headers":{"A":"b"}}},null]}}}`)
	f.Fuzz(func(t *testing.T, body string) {
		_, err := parseCreate(body)
		if err != nil && fault.KindOf(err) != fault.Invalid || err == nil && !json.Valid([]byte(strings.TrimPrefix(body, "\ufeff"))) {
			t.Errorf("got %v", err)
		}
	})
}

func TestMaskedHeaderSentBackKeepsItsValue(t *testing.T) {
	req, err := parseCreate(`{"templateID":"base","metadata":{"hutch.max-requests":"5"},"network":{
		"egressProxy":{"address":"proxy.test:1080","password":"marker"},"rules":{"a.test":[{"transform":{"headers":{"A":"marker"}}}]}}}`)
	if err != nil {
		t.Fatal(err)
	}
	shown := maskedNetwork(sandbox.Config{Egress: req.Egress})
	if text := string(encode(shown)); strings.Contains(text, "marker") {
		t.Error(text)
	}
	spec, err := replaceEgress(req.Egress, apiv1.NetworkUpdate{Rules: shown.Rules})
	if err != nil || spec.Rules["a.test"][0].Headers["A"] != "marker" || spec.Proxy != nil || spec.Budget.Requests != 5 {
		t.Errorf("%+v, %v", spec, err)
	}
	moved := map[string][]apiv1.NetworkRule{"b.test": shown.Rules["a.test"]}
	if _, err := replaceEgress(req.Egress, apiv1.NetworkUpdate{Rules: moved}); fault.KindOf(err) != fault.Invalid {
		t.Errorf("moved to another host: %v", err)
	}
}

func TestMetadataFilterSurvivesItsEscaping(t *testing.T) {
	if got := newCall("/?metadata=a%252520b%3Dc%252526d%25253D%252525", "").params().metadata(); got["a b"] != "c&d=%" {
		t.Errorf("the SDK's form gives %q", got)
	}
	rapid.Check(t, func(t *rapid.T) {
		pairs := rapid.MapOf(rapid.String(), rapid.String()).Draw(t, "pairs")
		p := newCall("/?metadata="+url.QueryEscape(apiv1.MetadataFilter(pairs)), "").params()
		if got := p.metadata(); !maps.Equal(got, pairs) || p.check() != nil {
			t.Fatalf("got %q, %v", got, p.check())
		}
	})
}
