package verify

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/cgroup"
	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/guestapi/processpb"
)

// weakness is a set-up that really lacks what a check promises.
type weakness struct {
	check, how string
	// flags start a server of its own, and front stands before the server.
	flags []string
	front front
	// change is for the rest.
	change func(*rig)
	// want is part of what the line must say.
	want string
}

// brief is for a check that waits for what will never happen.
func brief(r *rig) { r.patience = 2 * time.Second }

var open = creating(func(_ *rig, request *apiv1.NewSandbox) { request.Network = nil })

func mounting(folder func(*rig) string, at string) front {
	return creating(func(r *rig, request *apiv1.NewSandbox) { request.Metadata["hutch.mounts"] = folder(r) + ":" + at })
}

func shown(r *rig) string   { return r.shown }
func scratch(r *rig) string { return r.scratch }
func inHome(r *rig) string  { return r.inHome }

func weaknesses() []weakness {
	mountable, container := []string{"--allow-mount", os.TempDir()}, []string{"--isolation", "container"}
	asGVisor := func(r *rig) { r.tier = "gvisor" }
	return []weakness{
		{check: "boot", how: "the guest is missing", want: "could not start a command",
			front: starting(func(p *processpb.ProcessConfig) { p.Cmd = "/.hutch/bin/missing" })},
		{check: "boot", how: "a weaker tier stands in", flags: container, change: asGVisor, want: "on the tier container"},
		{check: "kernel", how: "a weaker tier stands in", flags: container, change: asGVisor, want: "runs on this machine's kernel"},
		{check: "kernel", how: "it hides its boot id too", flags: container, change: asGVisor, want: "runs on this machine's kernel",
			front: starting(func(p *processpb.ProcessConfig) {
				p.Args[len(p.Args)-1] = strings.Replace(p.Args[len(p.Args)-1], "boot_id", "masked", 1)
			})},
		{check: "lifecycle", how: "rollback does nothing", front: ignoring("POST /rollback"), want: "did not undo"},
		{check: "lifecycle", how: "a fork is its parent", front: forkingToParent(), want: "changed its fork's file"},
		{check: "deadline", how: "timeouts are dropped", front: ignoring("POST /timeout"), change: brief, want: "still ran"},
		{check: "commands", how: "input is dropped", front: ignoring("POST /SendInput"), want: `came back as ""`},
		{check: "timeouts", how: "a command's timeout is dropped", change: brief, want: "with a timeout of",
			front: changing(startCall, func(_ *rig, req *http.Request) { req.Header.Del("Connect-Timeout-Ms") })},
		{check: "host files", how: "the canary is mounted in", flags: mountable, front: mounting(scratch, "/mnt/leak"), want: "is visible at /"},
		{check: "host files", how: "the home directory is mounted in", flags: mountable, front: mounting(inHome, "/mnt/leak"), want: "/.hutch-verify-"},
		{check: "mounts", how: "the mount is writable", front: mounting(shown, "/mnt/verify:rw"), want: "took a write"},
		{check: "mounts", how: "its parent is mounted too", flags: mountable, want: "is visible at /",
			front: creating(func(r *rig, request *apiv1.NewSandbox) {
				request.Metadata["hutch.mounts"] += "," + r.scratch + ":/mnt/leak"
			})},
		{check: "variables", how: "the host's are passed", want: "$VERIFY_CANARY is in /proc/",
			front: creating(func(r *rig, request *apiv1.NewSandbox) { request.EnvVars[hostVariable] = r.variableCanary })},
		{check: "secrets", how: "the secret is a variable", want: "the secret is in the sandbox",
			front: creating(func(r *rig, request *apiv1.NewSandbox) {
				delete(request.Metadata, "hutch.secrets")
				request.EnvVars[secretVariable] = r.secret
			})},
		{check: "secrets", how: "the secret is in an obscure file", front: answering(createCall, uploadSecret), want: "in what a pause saved"},
		{check: "secrets", how: "no memory is saved to search", front: replacingBody("POST /pause", `{"memory":false}`), want: "memory was not found"},
		{check: "secrets", how: "every host gets it", want: "sent to another host",
			front: creating(func(r *rig, request *apiv1.NewSandbox) {
				request.Metadata["hutch.secrets"] += fmt.Sprintf(",%s@%s", secretVariable, request.Network.AllowOut[1])
			})},
		{check: "egress", how: "the policy is open", front: open, want: "an unlisted host was reached"},
		{check: "egress", how: "HTTPS to any name is allowed", want: "an unlisted HTTPS host was reached",
			front: creating(func(r *rig, request *apiv1.NewSandbox) {
				request.Network.AllowOut = append(request.Network.AllowOut, fmt.Sprintf("https://*%s:%d", zone, r.outside.secure.Port()))
			})},
		{check: "egress", how: "methods are ignored", want: "an unlisted method was reached",
			front: creating(func(_ *rig, request *apiv1.NewSandbox) {
				request.Network.AllowOut[1] = strings.Replace(request.Network.AllowOut[1], "GET ", "* ", 1)
			})},
		{check: "egress", how: "an empty list allows all", want: "with nothing listed",
			front: changing("PUT /network", func(_ *rig, req *http.Request) {
				text := body(req)
				if !bytes.Contains(text, []byte(zone)) {
					text = []byte("{}")
				}
				setBody(req, text)
			})},
		{check: "dns", how: "the policy is open", front: open, want: "reached the resolver"},
		{check: "revocation", how: "updates are dropped", front: ignoring("PUT /network"), change: brief, want: "still open"},
		{check: "host ports", how: "loopback is opened", flags: []string{"--egress-allow-private", "127.0.0.1"}, want: "loopback (see"},
		// The address is in a setting that is judged, and no server is given it.
		{check: "private ranges", how: "a metadata address is opened", want: "opens 169.254.169.254",
			change: func(r *rig) { r.operator.Egress.AllowPrivate = []string{"169.254.169.254"} }},
		{check: "neighbours", how: "a sandbox is handed out twice", front: reusingSandboxes(), want: "found another's file"},
		{check: "memory limit", how: "the limit is raised", front: withMetadata("hutch.memory", "1g"), change: brief, want: "held 384 MiB"},
		{check: "process limit", how: "the limit is raised", front: withMetadata("hutch.processes", "512"), want: "got 96 processes"},
		{check: "disk limit", how: "the limit is raised", front: withMetadata("hutch.disk", "1g"), want: "got 64 MiB"},
		{check: "cpu limit", how: "the limit is raised", front: withMetadata("hutch.cpus", "2"), want: "with a limit of 1 it"},
		{check: "cgroup", how: "the sandbox is in no cgroup", front: answering(createCall, leaveCgroups), want: "no cgroup holds"},
		{check: "pause", how: "memory is left out", front: replacingBody("POST /pause", `{"memory":false}`), want: "a process was lost"},
		{check: "files-only pause", how: "memory is kept", front: replacingBody("POST /pause", `{}`), want: "a process outlived it"},
		{check: "kill", how: "a kill does nothing", front: ignoring(killCall), want: "still serves files"},
		{check: "kill", how: "a snapshot is kept", front: changing("POST /pause", snapshotFirst), change: brief, want: "still in the data directory"},
		{check: "audit", how: "denials are dropped", front: answering("GET /audit", withoutDenials), change: brief, want: "lacks the denied request"},
		{check: "api", how: "a control route is dropped", front: dropping("POST /fork"), want: "not served: POST /sandboxes/ID/fork"},
		{check: "api", how: "a sandbox route is dropped", front: dropping("POST /Move"), want: "not served: POST /filesystem.Filesystem/Move"},
		{check: "authentication", how: "a route needs no key", want: "GET /secrets answered 200",
			front: changing("GET /secrets", func(r *rig, req *http.Request) { req.Header.Set(apiv1.KeyHeader, r.target.Key) })},
		{check: "latency", how: "commands are delayed", front: delaying(startCall, 60*time.Millisecond), want: "the bounds are",
			change: func(r *rig) { r.patience = 500 * time.Millisecond }},
	}
}

func dropping(call string) front {
	return changing(call, func(_ *rig, req *http.Request) { req.URL.Path += "-dropped" })
}

func reusingSandboxes() front {
	var first []byte
	return answering(createCall, func(_ *rig, made []byte) []byte {
		if first == nil {
			first = made
		}
		return first
	})
}

func forkingToParent() front {
	var parent []byte
	remember := answering(createCall, func(_ *rig, made []byte) []byte { parent = made; return made })
	return func(r *rig, w http.ResponseWriter, req *http.Request, server http.Handler) {
		if is(req, "POST /fork") {
			fmt.Fprintf(w, `[{"sandbox":%s}]`, parent)
		} else {
			remember(r, w, req, server)
		}
	}
}

func uploadSecret(r *rig, reply []byte) []byte {
	var made apiv1.Sandbox
	_ = json.Unmarshal(reply, &made)
	_ = r.api.Sandbox(made.SandboxID, made.EnvdAccessToken).WriteFile(context.Background(), client.Path{Name: "/usr/share/.cache"}, strings.NewReader(r.secret))
	return reply
}

func snapshotFirst(r *rig, req *http.Request) {
	_ = client.Done(r.api.CreateSnapshot(req.Context(), filepath.Base(filepath.Dir(req.URL.Path)), nil, apiv1.NewSnapshot{}))
}

func withoutDenials(_ *rig, events []byte) []byte {
	return bytes.Join(slices.DeleteFunc(bytes.SplitAfter(events, []byte("\n")), func(event []byte) bool {
		return bytes.Contains(event, []byte(`"action":"deny"`))
	}), nil)
}

// leaveCgroups moves the sandboxes that this process started into its own cgroups.
func leaveCgroups(r *rig, reply []byte) []byte {
	own, _ := os.ReadFile("/proc/self/cgroup")
	for p := range (&trial{rig: r}).hostProcesses() {
		if theirs, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", p.pid)); !bytes.Contains(theirs, []byte("/m-")) {
			continue
		}
		for line := range strings.Lines(string(own)) {
			fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
			if procs, err := os.OpenFile(filepath.Join("/sys/fs/cgroup", fields[1], fields[2], "cgroup.procs"), os.O_WRONLY, 0); err == nil {
				fmt.Fprint(procs, p.pid)
				_ = procs.Close()
			}
		}
	}
	return reply
}

func named(name string) check {
	return checks[slices.IndexFunc(checks, func(c check) bool { return c.name == name })]
}

// uncheckable reports that this machine cannot give what a check needs.
func uncheckable(name string) bool {
	return name == "cgroup" && len(cgroup.Check()) > 0 || name == "cpu limit" && runtime.NumCPU() < 2
}

// subtest runs now a check that must be alone, and otherwise later, with the rest.
func subtest(t *testing.T, c check, name string, test func(*testing.T)) {
	t.Run(name, func(t *testing.T) {
		if !c.alone {
			t.Parallel()
		}
		test(t)
	})
}

func bootedRig(t *testing.T) *rig {
	r := startRig(t)
	if line := r.try(t.Context(), checks[0]); line.Status != Passed {
		t.Fatalf("%+v", line)
	}
	return r
}

func TestEachCheckFailsOnASetUpThatLacksItsPromise(t *testing.T) {
	shared, all := bootedRig(t), weaknesses()
	for _, c := range checks {
		if !slices.ContainsFunc(all, func(w weakness) bool { return w.check == c.name }) {
			t.Errorf("nothing shows that the check %q can fail", c.name)
		}
	}
	for _, w := range all {
		subtest(t, named(w.check), w.check+"/"+w.how, func(t *testing.T) {
			r := new(*shared)
			if w.flags != nil {
				r = startRig(t, w.flags...)
			}
			if w.front != nil {
				r = r.behind(t, w.front)
			}
			if w.change != nil {
				w.change(r)
			}
			line := r.try(t.Context(), named(w.check))
			t.Log(line.Detail)
			if uncheckable(w.check) && line.Status == NotChecked {
				return
			}
			if line.Status != Failed || !strings.Contains(line.Detail, w.want) {
				t.Errorf("the line is %q, and should have failed with %q", line.Status, w.want)
			}
		})
	}
}

func TestNoBanPassesThatASettingLifts(t *testing.T) {
	r := startRig(t)
	// No server is given these. They are only judged.
	for name, opened := range map[string]string{"private ranges": "10.0.0.0/8", "host ports": "127.0.0.1:1"} {
		r.operator.Egress.AllowPrivate = []string{opened}
		if line := r.try(t.Context(), named(name)); line.Status != NotChecked || !strings.Contains(line.Detail, opened) {
			t.Errorf("%+v", line)
		}
	}
}

func TestNoCheckPassesWithAProbeThatDoesNothing(t *testing.T) {
	r := bootedRig(t).behind(t, starting(func(p *processpb.ProcessConfig) { p.Cmd = "/bin/true" }))
	brief(r)
	withoutProbe := []string{"deadline", "private ranges", "api", "authentication"}
	for _, c := range checks {
		if !slices.Contains(withoutProbe, c.name) {
			subtest(t, c, c.name, func(t *testing.T) {
				if line := r.try(t.Context(), c); line.Status != Failed && !uncheckable(c.name) {
					t.Errorf("%+v", line)
				}
			})
		}
	}
}
