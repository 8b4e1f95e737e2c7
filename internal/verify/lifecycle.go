package verify

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/ids"
)

// sharedKernel is the tier that has no kernel of its own, and so saves no memory.
const sharedKernel = "container"

// allItSaves is the memory option that writes to disk all that the tier can.
func (t *trial) allItSaves() *bool { return new(t.tier != sharedKernel) }

func checkBoot(t *trial) string {
	b, canary := t.create(), newCanary()
	if said := b.get("echo", canary); said != canary {
		t.failf("a command printed %q in place of %q", said, canary)
	}
	if tier := b.inspect().Sandbox.Isolation; tier != t.tier {
		t.failf("the sandbox is on the tier %s, and not %s", tier, t.tier)
	}
	return fmt.Sprintf("%s on %s echoed a random word", t.template, t.tier)
}

func checkKernel(t *trial) string {
	if t.tier == sharedKernel {
		t.skipf("the container tier cannot give this: its programs call this machine's kernel")
	}
	b := t.create()
	version := b.get("read", "/proc/version")
	t.control(strings.HasPrefix(version, "Linux version "), "/proc/version holds %q", version)
	same := func(path string) bool {
		own, err := os.ReadFile(path)
		t.must("read this machine's "+path, err)
		return b.attempt("read", path).stdout == strings.TrimSpace(string(own))
	}
	release := strings.Fields(version)[2]
	// Either is enough, since a container can mask or make up the other. Only a
	// host that is itself gVisor has the same version as its sandboxes.
	if same("/proc/version") && !strings.HasSuffix(release, "-gvisor") || same("/proc/sys/kernel/random/boot_id") {
		t.failf("it runs on this machine's kernel, %s", release)
	}
	return fmt.Sprintf("it reports %s, and is not the kernel that this machine booted", release)
}

func checkLifecycle(t *trial) string {
	label := map[string]string{"label": ids.New("")}
	b := t.create(metadata("label", label["label"]))
	listed, err := client.Decode[[]apiv1.ListedSandbox](t.api.ListSandboxes(t.ctx, &apiv1.ListSandboxesParams{Metadata: new(apiv1.MetadataFilter(label))}))
	t.must("list sandboxes", err)
	if !slices.ContainsFunc(listed, func(s apiv1.ListedSandbox) bool { return s.SandboxID == b.ID }) {
		t.failf("a listing by its label leaves the sandbox out")
	}

	first := b.keep()
	snapshot, err := client.Decode[apiv1.Snapshot](t.api.CreateSnapshot(t.ctx, b.ID, nil, apiv1.NewSnapshot{Memory: t.allItSaves()}))
	t.must("take a snapshot", err)
	child := b.fork()
	if child.get("read", note) != first {
		t.failf("a fork lacks its parent's file")
	}
	second := b.keep()
	t.control(b.get("read", note) == second, "a file that was written again is as it was")
	if child.get("read", note) != first {
		t.failf("the parent's write changed its fork's file")
	}
	t.must("roll back", client.Done(t.api.RollbackSandbox(t.ctx, b.ID, apiv1.RollbackOptions{SnapshotID: snapshot.SnapshotID})))
	if b.get("read", note) != first {
		t.failf("a rollback did not undo a write")
	}
	t.must("delete the snapshot", client.Done(t.api.DeleteTemplate(t.ctx, snapshot.SnapshotID)))
	return "a fork had its parent's file and not its later write; a rollback undid that write"
}

func (b *box) fork() *box {
	t := b.t
	children, err := client.Decode[[]apiv1.ForkResult](t.api.ForkSandbox(t.ctx, b.ID, nil, apiv1.ForkOptions{Timeout: lifeSeconds, Memory: t.allItSaves()}))
	t.must("fork", err)
	switch {
	case len(children) != 1:
		t.failf("a fork made %d sandboxes", len(children))
	case children[0].Sandbox == nil:
		t.failf("could not fork: %v", children[0].Error)
	}
	return t.adopt(*children[0].Sandbox)
}

func checkDeadline(t *trial) string {
	b := t.create()
	t.control(b.inspect().Sandbox.State == "running", "the sandbox did not run before its deadline")
	t.must("set the timeout", client.Done(t.api.SetSandboxTimeout(t.ctx, b.ID, apiv1.TimeoutOptions{Timeout: new(int64(1))})))
	if !t.soon(func() bool { return b.inspect().Sandbox.State == "ended" }) {
		t.failf("with a timeout of 1s, it still ran after %s", t.patience)
	}
	if reason := b.inspect().Sandbox.EndReason; reason != "timeout" {
		t.failf("it ended for another reason: %s", reason)
	}
	return "given 1s, it ended by itself with the reason timeout"
}
