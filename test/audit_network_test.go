package test

import (
	"net/http"
	"testing"

	"github.com/hutchbox/hutch/test/harness"
)

func TestNetworkDecisionNamesTheKeyThatMadeTheSandbox(t *testing.T) {
	s := harness.Shared(t)
	box := s.Create(t, harness.Object{"allow_internet_access": false})
	box.Run(t, "curl -s --max-time 30 http://denied.test/")
	eventOf := func(query string) (event struct{ Key, Action string }) {
		s.Call(t, http.MethodGet, "/hutch/v1/audit?limit=1&sandboxID="+box.ID+query, nil).Want(t, http.StatusOK).Decode(t, &event)
		return event
	}
	if made, denied := eventOf("&action=create"), eventOf("&kind=network&action=deny"); made.Key == "" || denied.Key != made.Key {
		t.Fatalf("created by %+v, denied as %+v", made, denied)
	}
}
