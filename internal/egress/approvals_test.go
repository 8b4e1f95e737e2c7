package egress_test

import (
	"net/http"
	"testing"
	"time"

	"github.com/hutchbox/hutch/internal/audit"
	"github.com/hutchbox/hutch/internal/egress"
	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/netpolicy"
)

func (b *box) background(url string) <-chan reply {
	done := make(chan reply, 1)
	go func() { done <- b.get(url) }()
	return done
}

func (b *box) awaitApprovals(count int) (waiting []egress.Approval) {
	b.t.Helper()
	eventually(b.t, "the requests wait", func() bool {
		waiting = b.gateway.Approvals(project, b.id)
		return len(waiting) == count
	})
	return waiting
}

func (b *box) answer(a egress.Approval, answer egress.Answer) {
	must(b.gateway.Answer(b.t.Context(), project, a.ID, answer))
}

func TestAnUnlistedRequestWaitsForOneApproval(t *testing.T) {
	w, a, _ := twoSites(t, egress.Settings{})
	box := w.box(inMode(netpolicy.Ask))
	first := box.background("https://a.test/first?token=hidden")
	asked := box.awaitApprovals(1)[0]
	if asked.Host != "a.test" || asked.Port != 443 || asked.Method != "GET" || asked.Path != "/first" || asked.Sandbox != box.id {
		t.Errorf("asked: %+v", asked)
	}
	equal(t, "another project's list", w.gateway.Approvals("other", ""))
	if _, err := w.gateway.Answer(t.Context(), "other", asked.ID, egress.Answer{Allow: true}); fault.KindOf(err) != fault.NotFound {
		t.Errorf("another project's answer gave %v", err)
	}
	a.wantUntouched(t)
	equal(t, "lookups", w.lookups.all())
	box.answer(asked, egress.Answer{Allow: true})
	(<-first).wantOK(t)

	second := box.background("https://a.test/second")
	box.answer(box.awaitApprovals(1)[0], egress.Answer{})
	(<-second).want(t, http.StatusForbidden, "a person refused it")
	equal(t, "requests", a.lines(), "GET a.test/first?token=hidden")
	equal(t, "log", append(w.logged(audit.Approval, "approve", "path"), w.logged(audit.Approval, "deny", "path")...), "/first", "/second")
	if _, err := w.gateway.Answer(t.Context(), project, asked.ID, egress.Answer{Allow: true}); fault.KindOf(err) != fault.NotFound {
		t.Errorf("a second answer gave %v", err)
	}
}

func TestALastingAnswerCoversItsHostForTheSandboxsLife(t *testing.T) {
	w, _, b := twoSites(t, egress.Settings{})
	raw := w.tcp(addrA, 22, echo)
	box := w.box(inMode(netpolicy.Ask))
	one, two := box.background("https://a.test/one"), box.background("https://a.test/two")
	box.answer(box.awaitApprovals(2)[0], egress.Answer{Allow: true, Always: true})
	(<-one).wantOK(t)
	(<-two).wantOK(t)
	refused := box.background("http://b.test/")
	box.answer(box.awaitApprovals(1)[0], egress.Answer{Always: true})
	(<-refused).want(t, http.StatusForbidden)

	w.restart()
	box = box.resume()
	box.get("https://a.test/").wantOK(t)
	box.get("http://b.test/").want(t, http.StatusForbidden, "refused")
	b.wantUntouched(t)
	equal(t, "approved", box.report().Approved, "a.test")
	equal(t, "refused", box.report().Refused, "b.test")

	// Another port is another question.
	reached := make(chan bool)
	go func() { reached <- box.reaches("a.test:22") }()
	asked := box.awaitApprovals(1)[0]
	raw.wantUntouched(t)
	if box.answer(asked, egress.Answer{Allow: true}); !<-reached || asked.Entry != "a.test:22" {
		t.Errorf("an approved connection failed: %+v", asked)
	}
	// Approvals count only while the policy asks for them.
	box.update(only())
	box.get("http://a.test/").want(t, http.StatusForbidden)
}

func TestAForkInheritsRefusalsAndSpendingButNoApproval(t *testing.T) {
	w, a, b := twoSites(t, egress.Settings{})
	spec := withCredentials(inMode(netpolicy.Ask, "listed.test"), "KEY@listed.test as bearer")
	spec.Budget.SecretUses = 2
	w.name("listed.test", addrA)
	parent := w.box(spec)
	for host, allow := range map[string]bool{"a.test": true, "b.test": false} {
		asked := parent.background("http://" + host + "/")
		parent.answer(parent.awaitApprovals(1)[0], egress.Answer{Allow: allow, Always: true})
		<-asked
	}
	parent.get("https://listed.test/parent").wantOK(t)

	if err := w.gateway.Inherit(t.Context(), parent.id, "fork"); err != nil {
		t.Fatal(err)
	}
	fork := w.boxWithID("fork", spec)
	fork.get("https://listed.test/fork").wantOK(t)
	fork.get("https://listed.test/over").want(t, http.StatusForbidden, "secret-budget")
	fork.get("http://b.test/").want(t, http.StatusForbidden, "refused")
	equal(t, "approved", fork.report().Approved)
	parent.get("https://listed.test/again").wantOK(t)
	equal(t, "requests", a.lines(), "GET a.test/", "GET listed.test/parent", "GET listed.test/fork", "GET listed.test/again")
	b.wantUntouched(t)
}

func TestAnUnansweredRequestIsDenied(t *testing.T) {
	w, a, _ := twoSites(t, egress.Settings{ApprovalTimeout: 10 * time.Millisecond})
	box := w.box(inMode(netpolicy.Ask, "b.test"))
	box.get("https://a.test/").want(t, http.StatusForbidden, "nobody approved it in time")
	box.get("https://b.test/").wantOK(t)
	a.wantUntouched(t)
	equal(t, "log", w.logged(audit.Approval, "expire", "host"), "a.test")
}

func TestAnUpdateSettlesWhatWaits(t *testing.T) {
	w, _, b := twoSites(t, egress.Settings{})
	box := w.box(inMode(netpolicy.Ask))
	allowed, denied := box.background("https://a.test/"), box.background("https://b.test/")
	box.awaitApprovals(2)
	box.update(only("a.test"))
	(<-allowed).wantOK(t)
	(<-denied).want(t, http.StatusForbidden)
	b.wantUntouched(t)
}

func TestLearningGivesTheLeastPolicyThatAllowsTheRun(t *testing.T) {
	w, _, b := twoSites(t, egress.Settings{})
	w.tcp(addrA, 22, echo)
	run := func(box *box) {
		box.get("https://a.test/").wantOK(t)
		box.get("http://a.test:8080/").wantOK(t)
		must(box.resolve("b.test"))
		if !box.reaches("a.test:22") || !box.reaches(addrA+":22") {
			t.Error("raw TCP failed")
		}
	}
	box := w.box(inMode(netpolicy.Learn, "unused.test"))
	run(box)
	box.stop()
	learned := box.report().Learned
	equal(t, "learned", learned, addrA+":22", "a.test", "a.test:22", "a.test:8080")
	strict := w.box(only(learned...))
	run(strict)
	strict.get("https://b.test/").wantBlocked(t)
	b.wantUntouched(t)
}
