package debian

import (
	"bytes"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/user"
	"strconv"
	"strings"
	"syscall"
)

//go:embed contain.sh
var containScript string

// awaitIDs holds the script back until its user namespace has been mapped: only
// a program that starts after that gets root's capabilities there.
const awaitIDs = `read -r _ <&3 && exec sh -c "$@"`

// scratchMount is where a contained command sees its scratch directory, at a
// path that apt's own account can reach. It covers nothing that a build needs.
const scratchMount = "/var/cache"

// subordinateIDs is how many ids, beyond root, a Debian system uses.
const subordinateIDs = 65535

// contained is a command that runs as root, really or in a user namespace, and
// that leaves no process, mount or file behind even if hutch is killed.
type contained struct {
	args    []string
	scratch string
	// lock stays held until the scratch directory is gone.
	lock   *os.File
	stderr io.Writer
}

// run hands the command's output to consume, and ends the command if that
// fails or ctx ends. It returns both outcomes.
func (c contained) run(ctx context.Context, consume func(io.Reader) error) (consumed, exited error) {
	lifeline, hold, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer lifeline.Close()
	defer hold.Close()

	cmd := exec.CommandContext(ctx, "sh", append([]string{"-c", awaitIDs, "sh", containScript, "hutch-build", c.scratch}, c.args...)...)
	cmd.Cancel = hold.Close
	cmd.Dir = "/"
	cmd.Env = environment()
	cmd.Stderr = c.stderr
	cmd.ExtraFiles = []*os.File{lifeline, c.lock}
	// In its own session, Ctrl-C reaches it only through the lifeline.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if rootless() {
		cmd.SysProcAttr.Cloneflags = syscall.CLONE_NEWUSER
	}
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, fmt.Errorf("cannot make a namespace to build in (hutch doctor says why): %w", err)
	}
	if rootless() {
		if err := mapIDs(ctx, cmd.Process.Pid); err != nil {
			_ = hold.Close()
			_ = cmd.Wait()
			return nil, err
		}
	}
	_, _ = hold.WriteString("\n")
	if consumed = consume(stdout); consumed != nil {
		_ = hold.Close()
	}
	_, _ = io.Copy(io.Discard, stdout)
	return consumed, cmd.Wait()
}

// environment passes on only what apt needs to reach its mirror.
func environment() []string {
	env := []string{"PATH=" + os.Getenv("PATH") + ":/usr/sbin:/usr/bin:/sbin:/bin", "LC_ALL=C.UTF-8", "TMPDIR=" + scratchMount + "/work"}
	for _, name := range []string{"http_proxy", "https_proxy", "no_proxy"} {
		for _, spelling := range []string{strings.ToUpper(name), name} {
			if value := os.Getenv(spelling); value != "" {
				env = append(env, name+"="+value)
			}
		}
	}
	return env
}

func rootless() bool { return os.Geteuid() != 0 }

// idKinds are the two maps of a user namespace.
var idKinds = []struct {
	program, file string
	own           func() int
}{
	{"newuidmap", "/etc/subuid", os.Geteuid},
	{"newgidmap", "/etc/subgid", os.Getegid},
}

// mapIDs makes this user the namespace's root, and its subordinate ids the rest.
func mapIDs(ctx context.Context, pid int) error {
	for _, kind := range idKinds {
		first, err := subordinateRange(kind.file)
		if err != nil {
			return err
		}
		args := strings.Fields(fmt.Sprintf("%d 0 %d 1 1 %s %d", pid, kind.own(), first, subordinateIDs))
		if out, err := exec.CommandContext(ctx, kind.program, args...).CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w: %s", kind.program, err, bytes.TrimSpace(out))
		}
	}
	return nil
}

// subordinateRange returns the first id of a range that file grants this user.
func subordinateRange(file string) (string, error) {
	uid := strconv.Itoa(os.Geteuid())
	name := uid
	if account, err := user.LookupId(uid); err == nil {
		name = account.Username
	}
	text, err := os.ReadFile(file)
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return "", err
	}
	for line := range strings.Lines(string(text)) {
		fields := strings.Split(strings.TrimSpace(line), ":")
		if len(fields) != 3 || fields[0] != name && fields[0] != uid {
			continue
		}
		if count, _ := strconv.Atoi(fields[2]); count >= subordinateIDs {
			return fields[1], nil
		}
	}
	return "", fmt.Errorf("%s grants %s no range of ids; add a free one, such as: sudo usermod --add-subuids 200000-265535 --add-subgids 200000-265535 %[2]s", file, name)
}
