package cgroup

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// On cgroup v2 a cgroup that gives controllers to its children may hold no
// process, so hutch's own programs live in leaves:
//
//	<base>/hutch-main              the server, when base is its own cgroup
//	<base>/hutch-keeper-…/keeper   a keeper
//	<base>/hutch-keeper-…/m-<id>   a machine
const (
	serverLeaf = "hutch-main"
	keeperLeaf = "keeper"
)

// placementVariable, set to "scope", keeps machines out of a delegated service's
// cgroup. systemd cannot start a service again while its cgroup gives controllers
// to children, as it does for as long as a machine there outlives the server.
const placementVariable = "HUTCH_CGROUP"

// scopeWait is D-Bus's own patience. Giving up leaves a keeper without limits
// for as long as it lives, so it must outlast a busy host.
const scopeWait = 25 * time.Second

// withoutLeaf returns the cgroup that the server was in before it moved itself.
func withoutLeaf(dir string) string {
	if filepath.Base(dir) == serverLeaf {
		return filepath.Dir(dir)
	}
	return dir
}

func delegateV2(ctx context.Context, own place, name string, keeper, uid, gid int) (place, error) {
	base := withoutLeaf(own.Dirs[cpuacct])
	if err := checkOurs(base); err != nil {
		if !underSystemd() {
			return place{}, err
		}
		if base, err = startScope(ctx, name, keeper, beside(base)); err != nil {
			return place{}, err
		}
	}
	usable, why := offered(base)
	tree := usable.child(name)
	if err := buildTree(base, tree, keeper, uid, gid); err != nil {
		return place{}, setupFailed(err)
	}
	return tree, why
}

func predictV2(own place) (place, error) {
	base := withoutLeaf(own.Dirs[cpuacct])
	switch err := checkOurs(base); {
	case err == nil:
		return offered(base)
	case !underSystemd():
		return place{}, err
	case os.Geteuid() == 0:
		return listed("/sys/fs/cgroup", "cgroup.controllers"), errNotDelegated
	}
	if os.Getenv("DBUS_SESSION_BUS_ADDRESS") == "" && !exists(filepath.Join(os.Getenv("XDG_RUNTIME_DIR"), "bus")) {
		return place{}, fmt.Errorf("this login has no systemd user session; %s", sessionFix)
	}
	return offered(fmt.Sprintf("/sys/fs/cgroup/user.slice/user-%d.slice/user@%[1]d.service", os.Geteuid()))
}

var errNotDelegated = errors.New("that controller is not delegated to hutch's cgroup; set Delegate=cpu memory pids on hutch's service, or for a login with `sudo systemctl edit user@.service`")

const sessionFix = "install dbus-user-session and log in directly (not through su or sudo), or run hutch as a service with Delegate=yes"

// offered returns the controllers that base's children can have, and why the
// rest are missing.
func offered(base string) (place, error) {
	if isRoot(base) {
		// The root's settings are the host's: use them as they are.
		return listed(base, "cgroup.subtree_control"),
			errors.New("that controller is off in the root cgroup; run `echo +cpu +memory +pids > /sys/fs/cgroup/cgroup.subtree_control`")
	}
	return listed(base, "cgroup.controllers"), errNotDelegated
}

func listed(dir, file string) place {
	p := place{Unified: true, Dirs: map[string]string{cpuacct: dir}}
	text, _ := read(dir, file)
	for name := range strings.FieldsSeq(text) {
		if slices.Contains(controllers, name) {
			p.Dirs[name] = dir
		}
	}
	return p
}

// isRoot is true of the host's root cgroup only, not of a namespace's.
func isRoot(dir string) bool { return !exists(filepath.Join(dir, "cgroup.type")) }

func underSystemd() bool { return exists("/run/systemd/system") }

// checkOurs says why hutch may not arrange base as it likes, if it may not.
func checkOurs(base string) error {
	switch err := unix.Access(filepath.Join(base, "cgroup.subtree_control"), unix.W_OK); {
	case errors.Is(err, unix.EROFS):
		return errReadOnly
	case err != nil:
		return fmt.Errorf("this user may not write to its cgroup %s; start hutch in a cgroup that the user owns, or as root", base)
	case underSystemd() && (!markedDelegated(base) || os.Getenv(placementVariable) == "scope"):
		return errNotDelegated
	case isRoot(base):
		return nil
	}
	members, err := members(base)
	if err != nil {
		return setupFailed(err)
	}
	if slices.ContainsFunc(members, isStranger) {
		return fmt.Errorf("hutch shares its cgroup %s with other programs, which it will not move; start it in a cgroup of its own", base)
	}
	return nil
}

func markedDelegated(dir string) bool {
	for _, name := range []string{"user.delegate", "trusted.delegate"} {
		var value [1]byte
		if n, _ := unix.Getxattr(dir, name, value[:]); n == 1 && value[0] == '1' {
			return true
		}
	}
	return false
}

// isStranger is true of a live process that is neither this one nor its descendant.
func isStranger(pid int) bool {
	for pid != os.Getpid() {
		if pid == 0 {
			return true
		}
		stat, err := readProcess(pid)
		if err != nil {
			return !errors.Is(unix.Kill(pid, 0), unix.ESRCH)
		}
		pid = stat.parent
	}
	return false
}

// buildTree makes tree beneath base, with the keeper in its leaf.
func buildTree(base string, tree place, keeper, uid, gid int) error {
	dir := tree.Dirs[cpuacct]
	leaf := filepath.Join(dir, keeperLeaf)
	if err := errors.Join(mkdir(dir), mkdir(leaf), write(leaf, "cgroup.procs", keeper)); err != nil {
		return err
	}
	var enable []string
	for controller := range tree.Dirs {
		if controller != cpuacct {
			enable = append(enable, "+"+controller)
		}
	}
	change := strings.Join(enable, " ") + "\n"
	if !isRoot(base) {
		if err := vacate(base); err != nil {
			return err
		}
		if err := write(base, "cgroup.subtree_control", change); err != nil {
			return err
		}
	}
	// Moving from the keeper's leaf to a machine's group takes the right to
	// write cgroup.procs of their common parent.
	return errors.Join(write(dir, "cgroup.subtree_control", change),
		handOver(dir, uid, gid), handOver(filepath.Join(dir, "cgroup.procs"), uid, gid))
}

// vacate moves this process and its descendants from base to the server's leaf.
func vacate(base string) error {
	leaf := filepath.Join(base, serverLeaf)
	for range 10 { // a child may fork while it is being moved
		members, err := members(base)
		if members = slices.DeleteFunc(members, isStranger); err != nil || len(members) == 0 {
			return err
		}
		if err := mkdir(leaf); err != nil {
			return err
		}
		for _, pid := range members {
			if err := write(leaf, "cgroup.procs", pid); err != nil && !errors.Is(err, unix.ESRCH) {
				return err
			}
		}
	}
	return nil
}

// beside returns, as busctl's arguments, the properties of a scope that goes with
// the service whose cgroup is base. It shares the service's slice, and at
// shutdown is stopped only after the service has paused its sandboxes.
func beside(base string) (properties [][]string) {
	service, slice := filepath.Base(base), filepath.Base(filepath.Dir(base))
	if os.Getenv(placementVariable) != "scope" || filepath.Ext(service) != ".service" || filepath.Ext(slice) != ".slice" {
		return nil
	}
	return [][]string{{"Before", "as", "1", service}, {"Slice", "s", slice}}
}

// startScope has systemd put the keeper in a delegated scope, which lasts until
// the keeper and its machines have all ended, and returns the scope's cgroup.
func startScope(ctx context.Context, name string, keeper int, extra [][]string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, scopeWait)
	defer cancel()
	bus, fix := "--user", sessionFix
	if os.Geteuid() == 0 {
		bus, fix = "--system", "install dbus, or run hutch as a service with Delegate=yes and no "+placementVariable
	}
	unit := name + ".scope"
	properties := append([][]string{
		{"Description", "s", "hutch sandboxes"},
		{"PIDs", "au", "1", strconv.Itoa(keeper)},
		{"Delegate", "b", "true"},
		{"TasksMax", "t", "18446744073709551615"}, // none: each machine has its own
		{"CollectMode", "s", "inactive-or-failed"},
	}, extra...)
	call := []string{bus, "call", "org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager",
		"StartTransientUnit", "ssa(sv)a(sa(sv))", unit, "fail", strconv.Itoa(len(properties))}
	out, err := exec.CommandContext(ctx, "busctl", slices.Concat(call, slices.Concat(properties...), []string{"0"})...).CombinedOutput()
	if err != nil {
		reason, _, _ := strings.Cut(strings.TrimSpace(string(out)+"\n"+err.Error()), "\n")
		return "", fmt.Errorf("systemd gave hutch no scope (%s); %s", reason, fix)
	}
	for {
		if at, err := locate(keeper); err == nil && filepath.Base(at.Dirs[cpuacct]) == unit {
			return at.Dirs[cpuacct], nil
		}
		select {
		case <-ctx.Done():
			return "", fmt.Errorf("systemd did not start %s; see `journalctl %s` for why", unit, bus)
		case <-time.After(2 * time.Millisecond):
		}
	}
}
