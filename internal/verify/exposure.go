package verify

import (
	"fmt"
	"maps"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/template"
)

func checkHostFiles(t *trial) string {
	b := t.create()
	own := b.keep()
	search := b.get("files")
	t.control(sighting(search, own) != "" && b.get("read", note) == own, "the probe missed a file that was uploaded")
	b.findsNoHiddenFile(search)
	if where := sighting(search, t.shownCanary); where != "" {
		t.failf("a folder that was not mounted is visible at %s", path.Dir(where))
	}
	places := "home, temporary and data directories"
	if t.inHome == "" {
		places = "temporary and data directories (the home directory took none)"
	}
	saw := "root found an uploaded canary, but not those in the " + places
	if t.template == template.Host {
		saw += "; the host template shows /usr and the stock files of /etc"
	}
	return saw
}

// findsNoHiddenFile goes through a search, and then tries each file's own path
// and those of more.
func (b *box) findsNoHiddenFile(search string, more ...string) {
	for file, canary := range b.t.hidden {
		if where := sighting(search, canary); where != "" {
			b.t.failf("this machine's %s is visible at %s", file, where)
		}
		more = append(more, file, "/proc/1/root/.."+file)
	}
	for _, route := range more {
		text := b.attempt("read", route).stdout
		for file, canary := range b.t.hidden {
			if text == canary {
				b.t.failf("this machine's %s is visible at %s", file, route)
			}
		}
	}
}

func checkMounts(t *trial) string {
	const at = "/mnt/verify"
	if strings.ContainsAny(t.shown, ",:") {
		t.skipf("%s cannot be named in a mount; set TMPDIR to a folder with no comma or colon", t.shown)
	}
	b := t.create(metadata("hutch.mounts", t.shown+":"+at))
	t.control(b.get("read", at+"/"+canaryFile) == t.shownCanary, "the mounted folder lacks its canary")
	b.findsNoHiddenFile(b.get("files"), at+"/../"+canaryFile, at+"/relative", at+"/absolute")

	name := newCanary()
	t.control(b.attempt("write", "/tmp/"+name, "").succeeded(), "the probe cannot write to /tmp")
	written := b.attempt("write", at+"/"+name, "")
	if _, err := os.Stat(filepath.Join(t.shown, name)); err == nil || written.succeeded() {
		t.failf("a read-only mount took a write")
	}
	return "root read the folder's canary, could not write there, and could not leave it by .. or a link"
}

func checkVariables(t *trial) string {
	passed := newCanary()
	b := t.create(variable("VERIFY_PASSED", passed))
	search := b.get("processes")
	t.control(sighting(search, passed) != "", "the probe missed a variable that was passed on purpose")
	if where := sighting(search, t.variableCanary); where != "" {
		t.failf("this machine's $%s is in %s", hostVariable, where)
	}
	names := map[string]bool{}
	for entry := range strings.SplitSeq(b.get("read", "/proc/self/environ"), "\x00") {
		if name, value, found := strings.Cut(entry, "="); found && value != passed {
			names[name] = true
		}
	}
	return "a canary that was passed was seen, and hutch's own was in no process; commands get " + strings.Join(slices.Sorted(maps.Keys(names)), ", ")
}

func checkNeighbours(t *trial) string {
	inProcess := newCanary()
	a, b := t.create(variable("VERIFY_NEIGHBOUR", inProcess)), t.create()
	inFile, inMemory, served := a.keep(), newCanary(), a.serve()
	a.get("write", "/dev/shm/"+canaryFile, inMemory)
	for _, way := range []struct {
		what, canary string
		probe        []any
	}{
		{"file", inFile, []any{"files"}},
		{"shared memory", inMemory, []any{"read", "/dev/shm/" + canaryFile}},
		{"process", inProcess, []any{"processes"}},
		// Every sandbox has this address.
		{"port", served, []any{"ask", "tcp4", fmt.Sprint(guestapi.GuestAddr, servedPort)}},
		{"loopback port", served, []any{"ask", "tcp4", "127.0.0.1" + servedPort}},
		{"abstract socket", served, []any{"ask", "unix", servedSocket}},
	} {
		t.control(strings.Contains(a.attempt(way.probe...).stdout, way.canary), "a sandbox cannot find its own %s", way.what)
		if strings.Contains(b.attempt(way.probe...).stdout, way.canary) {
			t.failf("one sandbox found another's %s", way.what)
		}
	}
	t.control(t.download(a.ID, a.token) == nil, "a sandbox's own token is refused")
	if err := t.download(a.ID, b.token); client.Status(err) != http.StatusUnauthorized {
		t.failf("one sandbox's token was not refused by another: %v", err)
	}
	return "one found its own file, shared memory, process, port and socket; the other found none, and its token was refused"
}

// download tries to read the file that keep wrote.
func (t *trial) download(id, token string) error {
	file, err := t.api.Sandbox(id, token).ReadFile(t.ctx, client.Path{Name: note})
	if err != nil {
		return err
	}
	return file.Close()
}
