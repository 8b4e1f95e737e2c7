package gvisor

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// Finding is the result of checking one thing that the tier needs of the host.
type Finding struct {
	Name string
	// Problem and Fix are empty if all is well.
	Problem, Fix string
}

// Check tries what the tier needs of this host. It changes nothing.
func Check(ctx context.Context, settings Settings) []Finding {
	found := []Finding{checkKernel(), checkPtrace(sysctl)}
	user := Finding{Name: "sandbox user"}
	account, err := settings.account()
	if err != nil {
		user.Problem, user.Fix = splitFix(err)
	}
	installed := Finding{Name: "runtime programs"}
	programs, err := openPrograms(settings.Programs)
	if err != nil {
		installed.Problem, installed.Fix = splitFix(err)
	}
	defer programs.close()
	found = append(found, user, installed)
	if user.Problem != "" || installed.Problem != "" {
		return found
	}
	namespaces := Finding{Name: "user namespaces"}
	if err := probe(ctx, account, programs.runtime); err != nil {
		namespaces.Problem, namespaces.Fix = explainProbe(err, sysctl)
	}
	return append(found, namespaces)
}

func splitFix(err error) (problem, fix string) {
	problem, fix, _ = strings.Cut(err.Error(), "; ")
	return problem, fix
}

// sysctl returns a kernel setting, or "" if there is no such setting.
func sysctl(name string) string {
	value, _ := os.ReadFile("/proc/sys/" + strings.ReplaceAll(name, ".", "/"))
	return strings.TrimSpace(string(value))
}

func checkKernel() Finding {
	found := Finding{Name: "Linux version"}
	// With no arguments, a call that exists fails as invalid or not permitted.
	if _, _, errno := unix.Syscall6(unix.SYS_MOUNT_SETATTR, 0, 0, 0, 0, 0, 0); errors.Is(errno, unix.ENOSYS) {
		found.Problem = fmt.Sprintf("Linux %s lacks mount_setattr, or a seccomp filter hides it", sysctl("kernel.osrelease"))
		found.Fix = "use Linux 5.12 or later"
	}
	return found
}

func checkPtrace(sysctl func(string) string) Finding {
	found := Finding{Name: "ptrace"}
	if sysctl("kernel.yama.ptrace_scope") == "3" {
		found.Problem = "kernel.yama.ptrace_scope is 3, and gVisor traces its own processes as it starts them"
		found.Fix = "set it to 2 or less under /etc/sysctl.d, and reboot"
	}
	return found
}

// probe has hutch-gvisor build an empty jail, as a keeper would for a machine.
func probe(ctx context.Context, a account, program *os.File) error {
	var output bytes.Buffer
	cmd := a.command("/proc/self/fd/3", "probe")
	cmd.ExtraFiles, cmd.Stderr = []*os.File{program}, &output
	if err := cmd.Start(); err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = cmd.Process.Kill() })()
	if err := cmd.Wait(); err != nil {
		return fmt.Errorf("%w: %s", err, bytes.TrimSpace(output.Bytes()))
	}
	return nil
}

// explainProbe names the setting most likely to be behind a failed probe.
func explainProbe(err error, sysctl func(string) string) (problem, fix string) {
	for _, kind := range []string{"user", "mnt", "pid", "net", "ipc", "uts"} {
		if name := "user.max_" + kind + "_namespaces"; sysctl(name) == "0" {
			return name + " is 0", "sudo sysctl -w " + name + "=65536, and keep it in /etc/sysctl.d"
		}
	}
	switch {
	case errors.Is(err, unix.ENOEXEC):
		return runtimeProgram + " is not a program for this processor", "install hutch's build for this machine"
	case sysctl("kernel.unprivileged_userns_clone") == "0":
		return "kernel.unprivileged_userns_clone is 0", "sudo sysctl -w kernel.unprivileged_userns_clone=1, and keep it in /etc/sysctl.d"
	case sysctl("kernel.apparmor_restrict_unprivileged_userns") == "1":
		self, _ := os.Executable()
		return "AppArmor restricts user namespaces", fmt.Sprintf(
			`put "abi <abi/4.0>, profile hutch %s flags=(unconfined) { userns, }" in /etc/apparmor.d/hutch, then run: sudo apparmor_parser -r /etc/apparmor.d/hutch`, self)
	}
	return fmt.Sprintf("cannot build a sandbox's namespaces: %v", err),
		"let every user run " + runtimeProgram + "; in a container, allow clone, mount, umount2 and pivot_root in its seccomp and AppArmor profiles"
}
