package gvisor_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/runtime/contract"
	"github.com/hutchbox/hutch/internal/sandbox"
)

var everything = sandbox.Parts{Memory: true, Files: true}

func TestASaveOnAFullDiskFailsAndHarmsNothing(t *testing.T) {
	if os.Getenv(rerunVariable) == "" {
		t.Parallel()
		attr := asLoneRoot()
		attr.Cloneflags |= syscall.CLONE_NEWNS
		rerun(t, t.Name(), attr)
		return
	}
	r := contract.NewRig(t, tier())
	g := r.Boot(r.Spec())
	g.StartCounter()
	sum := g.Sh(`head -c 1M /dev/urandom > /data; md5sum /data`)
	r.Must(g.Freeze(r.Ctx))

	// Close in on the smallest disk that takes the save, where a short write
	// would be easiest to miss.
	const page = 4096
	var smallest string
	for tooFew, enough := 0, 16<<10; enough-tooFew > 1; {
		pages, dir := (tooFew+enough)/2, r.SaveDir()
		r.Must(unix.Mount("small", dir, "tmpfs", 0, fmt.Sprint("size=", pages*page)))
		defer unix.Unmount(dir, unix.MNT_DETACH) //nolint:errcheck // the namespace ends with this process
		err := g.Save(r.Ctx, dir, everything)
		if err == nil {
			enough, smallest = pages, dir
			continue
		}
		if left, _ := os.ReadDir(dir); fault.KindOf(err) != fault.NoSpace || len(left) > 0 {
			t.Fatalf("on a disk of %d pages: %v; left %v", pages, err, left)
		}
		tooFew = pages
	}
	g.Detach()
	for _, g := range []*contract.Guest{r.WantFrozen(g.Machine), r.Boot(r.From(smallest, true))} {
		g.WantCounting()
		g.Want(`md5sum /data`, sum)
	}
}

func TestMemoryThatTheKernelRefusesLeavesTheFiles(t *testing.T) {
	t.Parallel()
	r := contract.NewRig(t, tier())
	g := r.Boot(r.Spec())
	g.Sh(`echo kept > /file`)
	dir := g.Snapshot(everything)
	path := filepath.Join(dir, "memory.state")
	state, err := os.ReadFile(path)
	r.Must(err)
	clear(state[len(state)/2:])
	r.Must(os.WriteFile(path, state, 0o600))
	if _, err := r.Start(r.From(dir, true)); !errors.Is(err, sandbox.ErrMemoryUnusable) {
		t.Errorf("restoring altered memory: %v", err)
	}
	r.Boot(r.From(dir, false)).Want(`cat /file`, "kept")
}

func TestASaveOfANewerFormatIsRefused(t *testing.T) {
	t.Parallel()
	r := contract.NewRig(t, tier())
	dir := r.SaveDir()
	r.Must(os.WriteFile(filepath.Join(dir, "files.json"), []byte(`{"format": 2, "sizes": "anything"}`), 0o600))
	if _, err := r.Start(r.From(dir, false)); fault.KindOf(err) != fault.Damaged || !strings.Contains(err.Error(), "upgrade hutch") {
		t.Errorf("got %v", err)
	}
}

func TestDeletedFilesCannotStretchTheLayerAcrossRestores(t *testing.T) {
	t.Parallel()
	r := contract.NewRig(t, tier())
	spec := r.Spec()
	limit := int64(16 << 20)
	for range 3 {
		spec.Limits.Disk = limit
		g := r.Boot(spec)
		g.Sh(`exec 3> /gone; rm /gone; head -c 8M /dev/urandom >&3 || true; setsid sleep 1000 &> /dev/null &`)
		spec = r.From(g.Snapshot(sandbox.Parts{Files: true}), false)
		usage, err := g.Usage(r.Ctx)
		r.Must(err)
		if usage.Disk > limit*5/4+1<<20 {
			t.Fatalf("a layer of %d bytes takes %d", limit, usage.Disk)
		}
	}
}

// The files that a released build saved must restore for ever. If a new gVisor
// cannot read these, convert them on restore: do not record them again.
func TestFilesSavedInTheFirstFormatStillRestore(t *testing.T) {
	t.Parallel()
	r := contract.NewRig(t, tier())
	const golden = "testdata/save-1"
	dir := r.SaveDir()
	r.Must(os.CopyFS(dir, os.DirFS(golden)))
	r.Boot(r.From(dir, false)).Want(`test ! -e /usr/bin/yes; cat /old/link; stat -c '%u:%g %h' /old/file`, "first\n12:34 2")
}
