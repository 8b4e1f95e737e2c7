package store

import (
	"fmt"
	"testing"
	"time"

	"github.com/hutchbox/hutch/internal/sandbox"
	"github.com/hutchbox/hutch/internal/secret"
)

func TestSearchFindsSandboxesAmongThousands(t *testing.T) {
	records := openTemp(t).Lifecycle(secret.NewSealer())
	for i := range 2000 {
		s := sandbox.Sandbox{ID: fmt.Sprintf("id%04d", i), Project: []string{"mine", "theirs"}[i%2], State: sandbox.Paused, StartedAt: time.Unix(int64(i+1), 0)}
		s.Template.Name, s.Metadata = fmt.Sprintf("image%d", i/1000), map[string]string{"task": fmt.Sprintf("Fix-%d.", i)}
		if err := records.PutSandbox(t.Context(), s, false); err != nil {
			t.Fatal(err)
		}
	}
	for text, want := range map[string]int{"id0002": 1, "id0003": 0, "d000": 5, "IMAGE1": 500, "fix-42.": 1, "%": 0, "_": 0, "' OR 1 --": 0} {
		q, found := sandbox.Query{Project: "mine", States: []sandbox.State{sandbox.Paused}, Search: text, Page: sandbox.Page{Limit: 50}}, 0
		for more := true; more; more = q.Cursor != "" {
			page, next, err := records.Sandboxes(t.Context(), q)
			if err != nil {
				t.Fatal(err)
			}
			found, q.Cursor = found+len(page), next
		}
		if found != want {
			t.Errorf("%q found %d, want %d", text, found, want)
		}
	}
}
