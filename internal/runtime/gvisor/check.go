package gvisor

import (
	"bytes"
	"context"
	"fmt"
	"os"

	"github.com/hutchbox/hutch/internal/runtime/hostside"
)

// Check tries what the tier needs of this host. It changes nothing.
func Check(ctx context.Context, settings Settings) []hostside.Finding {
	found := []hostside.Finding{hostside.CheckKernel(), checkPtrace(hostside.Sysctl)}
	user := hostside.Finding{Name: "sandbox user"}
	account, err := hostside.ChooseAccount(settings.UID)
	if err != nil {
		user.Problem, user.Fix = hostside.SplitFix(err)
	}
	installed := hostside.Finding{Name: "runtime programs"}
	programs, err := openPrograms(settings.Programs)
	if err != nil {
		installed.Problem, installed.Fix = hostside.SplitFix(err)
	}
	defer programs.close()
	found = append(found, user, installed)
	if user.Problem != "" || installed.Problem != "" {
		return found
	}
	namespaces := hostside.Finding{Name: "user namespaces"}
	if err := probe(ctx, account, programs.runtime); err != nil {
		namespaces.Problem, namespaces.Fix = hostside.ExplainProbe(err, runtimeProgram, hostside.Sysctl)
	}
	return append(found, namespaces)
}

func checkPtrace(sysctl func(string) string) hostside.Finding {
	found := hostside.Finding{Name: "ptrace"}
	if sysctl("kernel.yama.ptrace_scope") == "3" {
		found.Problem = "kernel.yama.ptrace_scope is 3, and gVisor traces its own processes as it starts them"
		found.Fix = "set it to 2 or less under /etc/sysctl.d, and reboot"
	}
	return found
}

// probe has hutch-gvisor build an empty jail, as a keeper would for a machine.
func probe(ctx context.Context, a hostside.Account, program *os.File) error {
	var output bytes.Buffer
	cmd := command(a, "/proc/self/fd/3", "probe")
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
