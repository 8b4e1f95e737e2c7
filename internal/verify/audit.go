package verify

import (
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/client"
)

func checkAudit(t *trial) string {
	listed, unlisted, word := t.site(t.outside.secure), t.site(t.outside.plain), newCanary()
	b := t.create(allowing(listed.origin), withSecret(listed))
	has := func(kind, action, text string) bool {
		return slices.ContainsFunc(b.events(), func(e apiv1.AuditEvent) bool {
			return e.Kind == kind && e.Action == action && strings.Contains(fmt.Sprint(e.Fields), text)
		})
	}
	t.control(!has("command", "start", word), "a command is in the log before it has run")
	b.get("echo", word)
	b.keep()
	b.get("request", http.MethodGet, listed.origin+"/", secretVariable)
	b.request(http.MethodGet, unlisted.origin+"/")
	t.must("kill", t.kill(b.ID))
	for _, want := range []struct{ what, kind, action, text string }{
		{"create", "lifecycle", "create", ""},
		{"command", "command", "start", word},
		{"upload", "file", "upload", note},
		{"allowed request", "network", "allow", listed.name},
		{"use of a secret", "secret", "use", secretName},
		{"denied request", "network", "deny", unlisted.name},
		{"kill", "lifecycle", "end", "killed"},
	} {
		if !t.soon(func() bool { return has(want.kind, want.action, want.text) }) {
			t.failf("the log lacks the %s", want.what)
		}
	}
	if strings.Contains(fmt.Sprint(b.events()), t.secret) {
		t.failf("the log holds the secret")
	}
	return "it has the create, a command, an upload, an allowed and a denied request, a secret's use without its value, and the kill"
}

func (b *box) events() (events []apiv1.AuditEvent) {
	for event, err := range client.Lines[apiv1.AuditEvent](b.t.api.GetAudit(b.t.ctx, &apiv1.GetAuditParams{SandboxID: &b.ID})) {
		b.t.must("read the audit log", err)
		events = append(events, event)
	}
	return events
}
