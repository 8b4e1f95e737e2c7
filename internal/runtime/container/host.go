package container

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// host is what this machine offers the tier.
type host struct {
	ociRuntime string
	users      users
	// mkfs is the path of mkfs.ext4, unless noDiskCap says why disks cannot be capped.
	mkfs      string
	noDiskCap error
}

// survey fails, with the cause and the fix, where no container could run.
func survey(opts Options) (h host, err error) {
	if h.ociRuntime, err = findOCIRuntime(opts.Settings.OCIRuntime); err != nil {
		return h, err
	}
	if h.users, err = findUsers(opts); err != nil {
		return h, err
	}
	if h.users.lacking != nil && filepath.Base(h.ociRuntime) == "runc" {
		return h, fmt.Errorf("runc cannot start a container that has one user, and %w, or install crun", h.users.lacking)
	}
	if err := checkDevice(tunDevice); err != nil {
		return h, err
	}
	h.mkfs, h.noDiskCap = findMkfs(h.users)
	return h, nil
}

func findOCIRuntime(chosen string) (string, error) {
	names := []string{"crun", "runc"}
	if chosen != "" && !slices.Contains(names, filepath.Base(chosen)) {
		return "", fmt.Errorf("--container-runtime is %q; name crun or runc, or the path of one", chosen)
	} else if chosen != "" {
		names = []string{chosen}
	}
	for _, name := range names {
		if found := findProgram(name); found != "" {
			return found, nil
		}
	}
	return "", fmt.Errorf("the container tier needs %s, which is not installed; install it, as with `sudo apt install %s`", strings.Join(names, " or "), filepath.Base(names[0]))
}

// findProgram looks on the PATH, and where an ordinary user's does not lead.
func findProgram(name string) string {
	for _, candidate := range []string{name, "/usr/bin/" + name, "/usr/sbin/" + name, "/sbin/" + name} {
		if found, err := exec.LookPath(candidate); err == nil {
			found, _ = filepath.Abs(found)
			return found
		}
	}
	return ""
}

// device is a character device that a keeper opens.
type device struct {
	name, module string
	minor        uint32
}

// Both have the major number of miscellaneous devices.
const miscMajor = 10

var (
	tunDevice  = device{name: "net/tun", module: "tun", minor: 200}
	fuseDevice = device{name: "fuse", module: "fuse", minor: 229}
)

// checkDevice opens d as this user. A root server makes its keeper nodes of its own.
func checkDevice(d device) error {
	file, err := os.OpenFile("/dev/"+d.name, os.O_RDWR, 0)
	switch {
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("this user may not open /dev/%s; give it mode 0666, as distributions do", d.name)
	case err != nil:
		return fmt.Errorf("/dev/%s cannot be opened (%w); run `sudo modprobe %s`, or in a container, pass the device in", d.name, errors.Unwrap(err), d.module)
	}
	return file.Close()
}

func findMkfs(u users) (string, error) {
	if !u.Borrowed {
		return "", errors.New("only root can give a container a file system of its own; run hutch as root, or use the gvisor tier")
	}
	if unix.Access(loopControl, unix.W_OK) != nil {
		return "", errors.New("there is no " + loopControl + "; run `modprobe loop`, or use the gvisor tier")
	}
	if mkfs := findProgram("mkfs.ext4"); mkfs != "" {
		return mkfs, nil
	}
	return "", errors.New("mkfs.ext4 is not installed; install e2fsprogs")
}
