package verify

import (
	"fmt"
	"net/http"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/client"
)

// throughPause pauses and resumes a sandbox, and reports whether a process that
// held a canary in its memory still does. A file must survive.
func (t *trial) throughPause(options apiv1.PauseOptions) (keptMemory bool) {
	b := t.create()
	inFile, inMemory := b.keep(), b.serve()
	t.control(b.served() == inMemory, "the process did not answer before the pause")
	b.pause(options)
	b.resume()
	if b.attempt("read", note).stdout != inFile {
		t.failf("a file was lost")
	}
	return b.served() == inMemory
}

func checkPause(t *trial) string {
	if !t.throughPause(apiv1.PauseOptions{}) {
		t.failf("a file was kept, but a process was lost")
	}
	saw := "a file was there, and a process still served a word that only its memory held"
	if !*t.allItSaves() {
		saw += "; this tier freezes it in RAM, so that does not survive a reboot"
	}
	return saw
}

func checkFilesOnlyPause(t *trial) string {
	if t.throughPause(apiv1.PauseOptions{Memory: new(false)}) {
		t.failf("a process outlived it")
	}
	return "a file was there, and the process was gone"
}

func checkKill(t *trial) string {
	before := t.hostProcesses()
	running := t.create()
	running.keep()
	running.serve()
	own := t.hostProcesses().without(before)
	t.control(len(own) > 0 && t.download(running.ID, running.token) == nil, "the sandbox has no process on the host, or serves no file")
	t.must("kill", t.kill(running.ID))
	if t.download(running.ID, running.token) == nil {
		t.failf("the sandbox still serves files after a kill")
	}
	if err := client.Done(t.api.GetSandbox(t.ctx, running.ID)); client.Status(err) != http.StatusNotFound {
		t.failf("the API still has the sandbox after a kill")
	}
	if !t.soon(func() bool { return !own.anyAlive() }) {
		t.failf("a process of the sandbox was still on the host %s after a kill", t.patience)
	}

	paused := t.create()
	if paused.attempt("read", note).succeeded() {
		t.failf("the next sandbox has the killed one's file")
	}
	canary := paused.keep()
	saved := func() bool { return t.searchSaves(canary)[canary] }
	paused.pause(apiv1.PauseOptions{Memory: t.allItSaves()})
	t.control(saved(), "a paused sandbox's file was not found in its save")
	t.must("kill", t.kill(paused.ID))
	if !t.soon(func() bool { return !saved() }) {
		t.failf("a paused sandbox's file was still in the data directory %s after a kill", t.patience)
	}
	return fmt.Sprintf("its %d host processes and its token went, the next sandbox lacked its file, and a paused one's save went", len(own))
}
