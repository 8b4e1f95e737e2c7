package ingress

import (
	"bytes"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/hutchbox/hutch/internal/audit"
	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/guestapi/processpb"
	"github.com/hutchbox/hutch/internal/sandbox"
)

func finish(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", r.Header.Get("Content-Type"))
	w.Header().Set("Connection", "close")
	fmt.Fprint(w, frame(flagEnd, "{}"))
}

func TestEveryCommandIsRecordedWithoutItsEnvironment(t *testing.T) {
	g := newRig(t, Settings{})
	b := g.add(sandbox.Config{Env: map[string]string{"A": "sandbox-secret"}})
	b.serve(guestapi.DaemonPort, finish)
	r := b.command(processpb.ProcessStartProcedure,
		`{"process":{"cmd":"/bin/bash","args":["-l","-c","echo sandbox-secret command-secret"],"envs":{"B":"command-secret"},"cwd":"/tmp"}}`)
	r.SetBasicAuth("root", "")
	g.want(r, 200, "{}")
	binary, err := proto.Marshal(&processpb.StartRequest{Process: &processpb.ProcessConfig{Cmd: "ls", Args: []string{"it's here"}}, Pty: &processpb.PTY{}})
	check(t, err)
	r = b.command(processpb.ProcessStartProcedure, string(binary))
	r.Header.Set("Content-Type", "application/connect+proto")
	g.want(r, 200, "{}")

	events := g.recorded(2)
	for _, e := range events {
		equal(t, "event", fmt.Sprintln(e.Key, e.Project, e.Sandbox, e.Kind, e.Action), fmt.Sprintln("creator", "project", b.ID, audit.Command, "start"))
	}
	equal(t, "script", fmt.Sprint(events[0].Fields), "map[client:127.0.0.1 command:echo *** *** credential:access token cwd:/tmp env:B user:root]")
	equal(t, "program", fmt.Sprint(events[1].Fields), `map[client:127.0.0.1 command:ls 'it'\''s here' credential:access token terminal:true]`)
}

func TestCommandThatCannotBeRecordedDoesNotRun(t *testing.T) {
	g := newRig(t, Settings{})
	b := g.add(sandbox.Config{})
	b.serve(guestapi.DaemonPort, finish)
	for body, text := range map[string]string{
		"":                                      "exactly one",
		frame(1, "compressed"):                  "exactly one",
		frame(0, "{}") + frame(0, "{}"):         "exactly one",
		frame(0, "{"):                           "cannot be decoded",
		frame(0, strings.Repeat(" ", maxStart)): "exceed 8 MiB",
	} {
		g.want(b.daemon("POST", processpb.ProcessStartProcedure, strings.NewReader(body), "Content-Type", "application/connect+json"), 200, text)
	}
	g.want(b.daemon("POST", processpb.ProcessStartProcedure, nil, "Content-Type", "application/grpc-web"), 415, "connect+json")
	equal(t, "requests to the guest", len(b.received()), 0)
}

func TestEveryTransferIsRecorded(t *testing.T) {
	g := newRig(t, Settings{})
	b := g.add(sandbox.Config{})
	b.serve(guestapi.DaemonPort, hello)
	g.want(g.request("GET", sign(b.AccessToken, "read", "/a", "root", 0), nil), 200, "hello")
	g.recorded(1)
	g.want(b.daemon("PUT", "/hutch/v1/archive?path=/b", strings.NewReader("tar")), 200, "hello")
	g.recorded(2)
	var body bytes.Buffer
	form := multipart.NewWriter(&body)
	for _, path := range []string{"/c/d", "e"} {
		part, err := form.CreateFormFile("file", path)
		check(t, err)
		_, _ = io.WriteString(part, path)
	}
	check(t, form.Close())
	g.want(b.daemon("POST", "/files", &body, "Content-Type", form.FormDataContentType()), 200, "hello")

	want := []string{
		"download map[bytes:5 client:127.0.0.1 credential:signed URL path:/a status:200 user:root]",
		"upload map[archive:true bytes:3 client:127.0.0.1 credential:access token path:/b status:200]",
		"upload map[bytes:4 client:127.0.0.1 credential:access token path:/c/d status:200]",
		"upload map[bytes:1 client:127.0.0.1 credential:access token path:e status:200]",
	}
	for i, e := range g.recorded(len(want)) {
		equal(t, "event", fmt.Sprint(e.Action, " ", e.Fields), want[i])
	}
}
