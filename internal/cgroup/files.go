package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// locate finds the cgroups of a process, in the hierarchies that hold the
// controllers: v1 if any is mounted there, else v2.
func locate(pid int) (place, error) {
	membership, err := read(procDir(pid), "cgroup")
	if err != nil {
		return place{}, fmt.Errorf("the kernel has no cgroups (%w); use one built with CONFIG_CGROUPS", err)
	}
	mounts, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup", "cgroup2"))
	if err != nil {
		return place{}, fmt.Errorf("/proc cannot be read (%w); mount it", err)
	}
	return resolve(membership, mounts)
}

// resolve joins the text of /proc/PID/cgroup with the mount table.
func resolve(membership string, mounts []*mountinfo.Info) (place, error) {
	v1 := place{Dirs: map[string]string{}}
	var unified string
	for line := range strings.Lines(membership) {
		fields := strings.SplitN(strings.TrimSuffix(line, "\n"), ":", 3)
		// A path with ".." lies outside this cgroup namespace.
		if len(fields) != 3 || strings.HasPrefix(fields[2], "/..") {
			continue
		}
		for _, mount := range mounts {
			below, err := filepath.Rel(mount.Root, fields[2])
			if err != nil || !filepath.IsLocal(below) || strings.HasPrefix(mount.Root, "/..") {
				continue
			}
			dir := filepath.Join(mount.Mountpoint, below)
			if mount.FSType == "cgroup2" && fields[0] == "0" {
				unified = dir
			}
			for name := range strings.SplitSeq(fields[1], ",") {
				if slices.Contains(controllers, name) && slices.Contains(strings.Split(mount.VFSOptions, ","), name) {
					v1.Dirs[name] = dir
				}
			}
		}
	}
	if len(v1.Dirs) > 0 {
		v1.Freezer = unified
		return v1, nil
	}
	if unified == "" {
		return place{}, errors.New("no cgroup file system is mounted; mount cgroup2 on /sys/fs/cgroup")
	}
	return place{Unified: true, Dirs: map[string]string{cpuacct: unified, memory: unified}}, nil
}

func exists(path string) bool { return unix.Access(path, unix.F_OK) == nil }

func mkdir(dir string) error {
	if err := os.Mkdir(dir, 0o755); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

func subgroups(dir string) []string {
	entries, _ := os.ReadDir(dir)
	var names []string
	for _, entry := range entries {
		if entry.IsDir() {
			names = append(names, entry.Name())
		}
	}
	return names
}

// openFile goes round package os, which would add each file to the poller.
func openFile(dir, file string, flags int) (int, error) {
	path := filepath.Join(dir, file)
	fd, err := unix.Open(path, flags|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return fd, nil
}

func read(dir, file string) (string, error) {
	fd, err := openFile(dir, file, unix.O_RDONLY)
	if err != nil {
		return "", err
	}
	defer unix.Close(fd)
	var text strings.Builder
	var buf [4096]byte
	for {
		switch n, err := unix.Read(fd, buf[:]); {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return "", &fs.PathError{Op: "read", Path: filepath.Join(dir, file), Err: err}
		case n == 0:
			return text.String(), nil
		default:
			text.Write(buf[:n])
		}
	}
}

func write(dir, file string, value any) error {
	fd, err := openFile(dir, file, unix.O_WRONLY)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	for {
		switch _, err := unix.Write(fd, fmt.Append(nil, value)); {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return &fs.PathError{Op: "write", Path: filepath.Join(dir, file), Err: err}
		default:
			return nil
		}
	}
}

// writeIfPresent is for settings that a kernel may be built without.
func writeIfPresent(dir, file string, value any) error {
	if err := write(dir, file, value); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func readNumber(dir, file string) (int64, error) {
	text, err := read(dir, file)
	if err != nil {
		return 0, err
	}
	return strconv.ParseInt(strings.TrimSpace(text), 10, 64)
}

// table is a file of "key number" lines.
type table string

func readTable(dir, file string) (table, error) {
	text, err := read(dir, file)
	return table(text), err
}

// sum adds the numbers under keys. A missing key counts as zero.
func (t table) sum(keys ...string) int64 {
	var total int64
	for line := range strings.Lines(string(t)) {
		if key, rest, _ := strings.Cut(line, " "); slices.Contains(keys, key) {
			n, _ := strconv.ParseInt(strings.Trim(rest, " kB\n"), 10, 64)
			total += n
		}
	}
	return total
}

// members lists the processes in a cgroup. One in another PID namespace is 0.
func members(dir string) ([]int, error) {
	text, err := read(dir, "cgroup.procs")
	return numbers(text), err
}

func numbers(text string) []int {
	var list []int
	for field := range strings.FieldsSeq(text) {
		if n, err := strconv.Atoi(field); err == nil {
			list = append(list, n)
		}
	}
	return list
}
