package container_test

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/cgroup"
	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/runtime/container"
	"github.com/hutchbox/hutch/internal/runtime/contract"
	"github.com/hutchbox/hutch/internal/sandbox"
	"github.com/hutchbox/hutch/test/harness"
)

func TestContract(t *testing.T) {
	t.Parallel()
	contract.Run(t, findFixtures(t).tier(container.Settings{}))
}

func TestAGuestIsConfined(t *testing.T) {
	t.Parallel()
	for _, runtime := range []string{"crun", "runc"} {
		t.Run(runtime, func(t *testing.T) {
			t.Parallel()
			r := contract.NewRig(t, findFixtures(t).tier(container.Settings{OCIRuntime: runtime}))
			spec := r.Spec()
			spec.Shares = []sandbox.Share{{Name: "ro", Source: r.ShareDir(), ReadOnly: true}}
			g := r.Boot(spec)
			for _, script := range []string{
				"unshare --user true", "unshare --net true", "unshare --mount true",
				"mount -t tmpfs none /mnt", "mount -t proc none /mnt", "mount --bind /proc /mnt", "umount /proc/keys",
				"mount -o remount,rw,bind " + guestapi.SharesDir + "/ro", "touch " + guestapi.SharesDir + "/ro/new",
				"mknod /tmp/disk b 8 0", "ip link set eth0 down", "echo 1 > /proc/sys/net/ipv4/ip_forward", "dmesg",
				"echo > /dev/tty", "ls /dev/net/tun", "ls /dev/fuse", "ls /sys/class",
				call(unix.SYS_KEYCTL), call(unix.SYS_BPF), call(unix.SYS_IO_URING_SETUP), call(unix.SYS_FSOPEN), call(unix.SYS_CLONE3),
				`python3 -SIc 'import socket; socket.socket(socket.AF_PACKET, socket.SOCK_RAW)'`,
				`python3 -SIc 'import socket; socket.socket(socket.AF_VSOCK)'`,
			} {
				g.Want("("+script+") >/dev/null 2>&1 || echo refused", "refused")
			}
			// The filter must answer, since a kernel that lacks SCTP or DCCP would refuse these too.
			g.Want(`python3 -SIc '
import errno, socket
for kind in 1, 2, 5, 6, 10:
    try: socket.socket(socket.AF_INET, kind); print("ok")
    except OSError as e: print(errno.errorcode[e.errno])' | xargs`, "ok ok ENOSYS ENOSYS ENOSYS")
			g.Want(`ulimit -Hr; ulimit -He`, "0\n0")
			g.Want(`cat /proc/keys /proc/cmdline /proc/kallsyms; mount --rbind /proc /mnt; cat /mnt/keys /mnt/cmdline`, "")
			g.Want(`awk '/^Seccomp:/ {print $2}' /proc/1/status`, "2")
			g.Want(`ls /proc/1/fd | sort -n | head -3 | xargs -I{} readlink /proc/1/fd/{} | cut -c1-10`, "/dev/null\n/memfd:log\n/memfd:log")

			// On the host, no user of the guest is root, and it is in hutch's cgroup.
			pid := contract.Processes(g.ID())[0]
			for _, file := range []string{"uid_map", "gid_map"} {
				text, err := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, file))
				must(t, err)
				for line := range strings.Lines(string(text)) {
					if strings.Fields(line)[1] == "0" {
						t.Errorf("%s has %q", file, line)
					}
				}
			}
			if groups, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", pid)); cgroup.Check() == nil && !strings.Contains(string(groups), "/m-"+g.ID()+"\n") {
				t.Errorf("the guest is in:\n%s", groups)
			}
		})
	}
}

// call is a script that succeeds if the kernel sees a system call with no arguments.
func call(number int) string {
	return fmt.Sprintf(`python3 -SIc 'import ctypes as c; c.CDLL(None, use_errno=True).syscall(%d, 0, 0, 0); exit(c.get_errno() in (%d, %d))'`, number, unix.EPERM, unix.ENOSYS)
}

func TestMachinesThatHoldUpRuncLeaveNothing(t *testing.T) {
	t.Parallel()
	r := contract.NewRig(t, findFixtures(t).tier(container.Settings{OCIRuntime: "runc"}))
	g := r.Boot(r.Spec())
	g.Sh("rm /etc/passwd; mkfifo /etc/passwd")
	spec := r.From(g.Snapshot(sandbox.Parts{Files: true}), false)
	ctx, cancel := context.WithTimeout(r.Ctx, 2*time.Second)
	defer cancel()
	m, err := r.Runtime.Start(ctx, spec)
	if t.Log(err); err == nil {
		r.Must(m.Destroy(r.Ctx))
	}
	if left := r.Traces(spec.ID); left != nil {
		t.Errorf("left: %v", left)
	}
}

func TestMachinesEndWithTheirKeeperAndTheNextOneTidiesUp(t *testing.T) {
	t.Parallel()
	r := contract.NewRig(t, findFixtures(t).tier(container.Settings{}))
	g := r.Boot(r.Spec())
	r.Must(g.Freeze(r.Ctx))
	text, err := os.ReadFile(filepath.Join(r.Data.Live(), container.Tier, g.Build(), "keeper.pid"))
	r.Must(err)
	pid, err := strconv.Atoi(string(text))
	r.Must(err)
	r.Must(unix.Kill(pid, unix.SIGKILL))
	r.AwaitEnd(g, sandbox.EndCrash)
	r.Must(g.Destroy(r.Ctx))

	r.Boot(r.Spec()).Want("echo anew", "anew")
	r.Eventually(func() error {
		if left := r.Traces(g.ID()); left != nil {
			return fmt.Errorf("left: %v", left)
		}
		return nil
	})
}

func TestAsAnOrdinaryUser(t *testing.T) {
	t.Parallel()
	f, data := findFixtures(t), harness.Dir(t)
	harness.ShareUnpackedRoots(t, data)
	f.Store, _ = os.Readlink(data + "/cache/container")
	text, _ := json.Marshal(f)
	program := filepath.Join(harness.Dir(t), "test")
	must(t, contract.CopyFile(program, "/proc/self/exe", 0o755))
	got := harness.Cmd{
		Args: []string{program, "-test.v", "-test.run=TestContract|TestAGuest|TestMachines"}, Dir: "/",
		Env: []string{fixturesVariable + "=" + string(text)}, User: true, Timeout: 5 * harness.Patience,
	}.Run(t)
	if got.Code != 0 || !strings.Contains(got.Stdout, "--- PASS") {
		t.Fatal(got)
	}
}
