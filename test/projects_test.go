package test

import (
	"errors"
	"net/http"
	"testing"
	"time"

	"github.com/hutchbox/hutch/test/harness"
)

func TestDeletingAProjectDuringACreateOrphansNothing(t *testing.T) {
	t.Parallel()
	operator := harness.Start(t, harness.Options{Flags: []string{"--pool", "0"}})
	for _, headStart := range []time.Duration{20 * time.Millisecond, 5 * time.Millisecond, 0} {
		admin, project := tenant(t, operator)
		made := make(chan harness.Reply, 1)
		go func() {
			reply, _ := admin.Try("POST", "/v2/sandboxes", harness.Object{"templateID": "base"})
			made <- reply
		}()
		time.Sleep(headStart)
		deleted := operator.Call(t, "DELETE", "/hutch/v1/projects/"+project, nil)
		if create := <-made; create.Status == http.StatusCreated {
			deleted.Want(t, http.StatusConflict, project)
		} else {
			create.Want(t, http.StatusUnauthorized)
			deleted.Want(t, http.StatusNoContent)
		}
	}
}

func TestAProjectCannotBeDeletedWhileItBuilds(t *testing.T) {
	operator := harness.Start(t, buildOptions(t))
	admin, project := tenant(t, operator)
	build := startBuild(t, admin, "app", `"message":"42"`, "echo $((6*7)); sleep 1000")
	operator.Call(t, "DELETE", "/hutch/v1/projects/"+project, nil).Want(t, http.StatusConflict, "is building")
	admin.Call(t, "DELETE", "/hutch/v1"+build.path(), nil).Want(t, http.StatusNoContent)
	harness.Eventually(t, func() error {
		if reply := operator.Call(t, "DELETE", "/hutch/v1/projects/"+project, nil); reply.Status != http.StatusNoContent {
			return errors.New(reply.String())
		}
		return nil
	})
}
