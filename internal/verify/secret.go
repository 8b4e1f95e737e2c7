package verify

import (
	"net/http"
	"strings"

	"github.com/hutchbox/hutch/internal/apiv1"
)

// withSecret has the gateway send the secret to s.
func withSecret(s site) option { return metadata("hutch.secrets", secretVariable+"@"+s.origin) }

func checkSecrets(t *trial) string {
	meant, other := t.site(t.outside.secure), t.site(t.outside.secure)
	passed := newCanary()
	b := t.create(allowing(meant.origin, other.origin), withSecret(meant), variable("VERIFY_PASSED", passed))
	// send returns what the listener got, and what the sandbox got of its echo.
	send := func(s site) (got, echo string) {
		o := b.attempt("request", http.MethodGet, s.origin+"/", secretVariable)
		arrived := t.outside.arrived(s)
		t.control(o.succeeded() && len(arrived) == 1, "an allowed request did not arrive: %s", o.stderr)
		return arrived[0].authorization, o.stdout
	}
	got, echo := send(meant)
	t.control(got == "Bearer "+t.secret, "the secret did not reach its own host")
	t.control(strings.HasPrefix(echo, meant.name+" Bearer "), "its host's echo did not come back")

	search := b.get("processes")
	t.control(sighting(search, passed) != "", "the probe missed a variable that was passed on purpose")
	if where := sighting(search, t.secret); where != "" {
		t.failf("the secret is in the sandbox, in %s", where)
	}
	if strings.Contains(echo, t.secret) {
		t.failf("the secret came into the sandbox when its host echoed it")
	}
	if got, _ := send(other); strings.Contains(got, t.secret) {
		t.failf("the secret was sent to another host")
	}

	// The guest could lie about itself, so the host reads all that a pause saves.
	kept, inMemory := b.keep(), b.serve()
	b.pause(apiv1.PauseOptions{Memory: t.allItSaves()})
	saved := t.searchSaves(kept, inMemory, t.secret)
	t.control(saved[kept], "a file of the sandbox's was not found in its save")
	t.control(saved[inMemory] || !*t.allItSaves(), "a process's memory was not found in its save")
	if saved[t.secret] {
		t.failf("the secret is in what a pause saved of the sandbox")
	}
	searched := "memory and files"
	if !*t.allItSaves() {
		searched = "files (this tier saves no memory to search)"
	}
	return "its host got it over TLS and another did not; it was not in a variable, the host's echo, or the sandbox's saved " + searched
}
