package hostside

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// Finding is the result of checking one thing that a tier needs of the host.
type Finding struct {
	Name string
	// Problem and Fix are empty if all is well.
	Problem, Fix string
}

// SplitFix takes apart an error of the form "cause; fix".
func SplitFix(err error) (problem, fix string) {
	problem, fix, _ = strings.Cut(err.Error(), "; ")
	return problem, fix
}

// Sysctl returns a kernel setting, or "" if there is no such setting.
func Sysctl(name string) string {
	value, _ := os.ReadFile("/proc/sys/" + strings.ReplaceAll(name, ".", "/"))
	return strings.TrimSpace(string(value))
}

// CheckKernel checks for the calls that every tier makes.
func CheckKernel() Finding {
	found := Finding{Name: "Linux version"}
	// With no arguments, a call that exists fails as invalid or not permitted.
	if _, _, errno := unix.Syscall6(unix.SYS_MOUNT_SETATTR, 0, 0, 0, 0, 0, 0); errors.Is(errno, unix.ENOSYS) {
		found.Problem = fmt.Sprintf("Linux %s lacks mount_setattr, or a seccomp filter hides it", Sysctl("kernel.osrelease"))
		found.Fix = "use Linux 5.12 or later"
	}
	return found
}

// ExplainProbe names the setting most likely to be behind a failure
// to run program in new namespaces.
func ExplainProbe(err error, program string, sysctl func(string) string) (problem, fix string) {
	for _, kind := range []string{"user", "mnt", "pid", "net", "ipc", "uts"} {
		if name := "user.max_" + kind + "_namespaces"; sysctl(name) == "0" {
			return name + " is 0", "sudo sysctl -w " + name + "=65536, and keep it in /etc/sysctl.d"
		}
	}
	switch {
	case errors.Is(err, unix.ENOEXEC):
		return program + " is not a program for this processor", "install hutch's build for this machine"
	case sysctl("kernel.unprivileged_userns_clone") == "0":
		return "kernel.unprivileged_userns_clone is 0", "sudo sysctl -w kernel.unprivileged_userns_clone=1, and keep it in /etc/sysctl.d"
	case sysctl("kernel.apparmor_restrict_unprivileged_userns") == "1":
		self, _ := os.Executable()
		return "AppArmor restricts user namespaces", fmt.Sprintf(
			`put "abi <abi/4.0>, profile hutch %s flags=(unconfined) { userns, }" in /etc/apparmor.d/hutch, then run: sudo apparmor_parser -r /etc/apparmor.d/hutch`, self)
	}
	return fmt.Sprintf("cannot build a sandbox's namespaces: %v", err),
		"let every user run " + program + "; in a container, allow clone, mount, umount2 and pivot_root in its seccomp and AppArmor profiles"
}
