package verify

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/ids"
)

// The calls that E2B's SDKs make, listed apart from the server's own table. ID
// stands for a running sandbox and NONE for a name that nothing has. Each goes
// with a body that cannot be parsed, so that it changes nothing.
var (
	controlCalls = []string{
		"POST /sandboxes", "POST /v2/sandboxes", "GET /sandboxes", "GET /v2/sandboxes",
		"GET /sandboxes/ID", "DELETE /sandboxes/NONE", "POST /sandboxes/ID/connect", "POST /v2/sandboxes/ID/connect",
		"POST /sandboxes/ID/resume", "POST /sandboxes/ID/timeout", "POST /sandboxes/ID/refreshes", "POST /sandboxes/ID/pause",
		"POST /sandboxes/ID/fork", "PUT /sandboxes/ID/network", "GET /sandboxes/ID/metrics", "GET /sandboxes/ID/logs",
		"GET /v2/sandboxes/ID/logs", "POST /sandboxes/ID/snapshots", "GET /snapshots",
		"GET /templates", "POST /v3/templates", "DELETE /templates/NONE", "PATCH /v2/templates/NONE",
		"GET /templates/NONE/files/NONE", "POST /v2/templates/NONE/builds/NONE", "GET /templates/NONE/builds/NONE/status",
		"GET /templates/aliases/NONE", "GET /templates/NONE/tags", "POST /templates/tags", "DELETE /templates/tags",
		"POST /secrets", "GET /secrets", "GET /secrets/NONE", "POST /secrets/NONE", "DELETE /secrets/NONE",
		"POST /volumes", "GET /volumes", "GET /volumes/NONE", "DELETE /volumes/NONE",
	}
	daemonCalls = []string{
		"GET /envs", "GET /files?path=" + note, "POST /files",
		"POST /process.Process/List", "POST /process.Process/Start", "POST /process.Process/Connect", "POST /process.Process/Update",
		"POST /process.Process/SendInput", "POST /process.Process/StreamInput", "POST /process.Process/SendSignal", "POST /process.Process/CloseStdin",
		"POST /filesystem.Filesystem/Stat", "POST /filesystem.Filesystem/MakeDir", "POST /filesystem.Filesystem/Move",
		"POST /filesystem.Filesystem/ListDir", "POST /filesystem.Filesystem/Remove", "POST /filesystem.Filesystem/WatchDir",
		"POST /filesystem.Filesystem/CreateWatcher", "POST /filesystem.Filesystem/GetWatcherEvents", "POST /filesystem.Filesystem/RemoveWatcher",
	}
)

// caller makes bare calls, to the control API or else to a sandbox's daemon.
type caller struct {
	b      *box
	daemon bool
	calls  []string
	// none is what NONE stands for.
	none string
}

func (t *trial) callers() []caller {
	b, none := t.create(), ids.New("")
	b.keep()
	return []caller{{b, false, controlCalls, none}, {b, true, daemonCalls, none}}
}

func (c caller) credential() string {
	if c.daemon {
		return c.b.token
	}
	return c.b.t.target.Key
}

// call returns the reply's status, and the message of a refusal.
func (c caller) call(call, credential string) (status int, message string) {
	t := c.b.t
	method, path, _ := strings.Cut(strings.NewReplacer("ID", c.b.ID, "NONE", c.none).Replace(call), " ")
	var body io.Reader
	if method != http.MethodGet {
		body = strings.NewReader("{")
	}
	ctx, cancel := context.WithCancel(t.ctx)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, method, t.target.URL+path, body)
	t.must("call "+call, err)
	req.Header.Set("Content-Type", "application/json")
	api := t.api
	if c.daemon {
		err = client.Done(api.Sandbox(c.b.ID, credential).Do(req))
	} else {
		req.Header.Set(apiv1.KeyHeader, credential)
		err = client.Done(api.Do(req))
	}
	if err == nil {
		return http.StatusOK, ""
	}
	if client.Status(err) == 0 {
		t.must("call "+call, err)
	}
	return client.Status(err), err.Error()
}

// serves tells an answer from a route's own code from the lack of the route.
func (c caller) serves(call string) bool {
	status, message := c.call(call, c.credential())
	if status == http.StatusNotFound {
		// A route names the object that is missing; the lack of one names the path.
		return strings.Contains(message, c.none) && !strings.Contains(message, "/"+c.none)
	}
	return slices.Contains([]int{http.StatusOK, http.StatusBadRequest, http.StatusConflict, http.StatusUnsupportedMediaType}, status)
}

func checkRoutes(t *trial) string {
	var missing []string
	for _, c := range t.callers() {
		madeUp := "GET /sandboxes/ID/NONE"
		if c.daemon {
			madeUp = "POST /process.Process/NONE"
		}
		t.control(!c.serves(madeUp), "a made-up route seems to be served")
		for _, call := range c.calls {
			if !c.serves(call) {
				missing = append(missing, call)
			}
		}
	}
	if len(missing) > 0 {
		t.failf("not served: %s", strings.Join(missing, ", "))
	}
	return fmt.Sprintf("%d control routes and %d in the sandbox answered a read or refused a malformed call; a made-up one did not", len(controlCalls), len(daemonCalls))
}

func checkAuthentication(t *trial) string {
	for _, c := range t.callers() {
		for _, call := range c.calls {
			status, _ := c.call(call, c.credential())
			t.control(status != http.StatusUnauthorized, "%s refuses the right credential", call)
			for _, wrong := range []string{"", "e2b_" + ids.Token(20)} {
				if status, _ := c.call(call, wrong); status != http.StatusUnauthorized {
					t.failf("%s answered %d to a caller without its credential", call, status)
				}
			}
		}
	}
	return fmt.Sprintf("all %d took the right one, and gave a 401 for none and for a wrong one", len(controlCalls)+len(daemonCalls))
}
