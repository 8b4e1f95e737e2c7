// Package account decides who a call acts as, and with what directory and
// environment.
package account

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
)

// firstUID is where the ids of ordinary accounts begin.
const firstUID = 1000

// ErrUnknown is wrapped by the error for a user or group that does not exist.
var ErrUnknown = errors.New("does not exist in this sandbox")

// User is an account.
type User struct {
	Name, Home string
	UID, GID   uint32
	Groups     []uint32
}

// Database reads the account files. Commands may edit them at any time, so each
// lookup checks whether they changed. It is safe for concurrent use.
type Database struct {
	root string

	mu            sync.Mutex
	passwd, group table
}

// NewDatabase returns the accounts in root's /etc.
func NewDatabase(root string) *Database {
	return &Database{
		root:   root,
		passwd: table{path: filepath.Join(root, "etc/passwd"), fields: 7},
		group:  table{path: filepath.Join(root, "etc/group"), fields: 4},
	}
}

// Lookup finds a user by name or number. As in a Dockerfile, a group may follow
// after a colon, and a number needs no account.
func (d *Database) Lookup(spec string) (User, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.passwd.refresh()
	d.group.refresh()

	name, groupName, hasGroup := strings.Cut(spec, ":")
	var user User
	if entry, ok := d.passwd.find(name); ok {
		user = User{Name: entry.name(), Home: entry.fields[5], UID: entry.id}
		if user.GID, ok = number(entry.fields[3]); !ok {
			return User{}, fmt.Errorf("/etc/passwd gives user %q no valid group", name)
		}
	} else if name == "root" || name == "0" {
		user = User{Name: "root", Home: "/root"}
	} else if uid, ok := number(name); ok {
		user = User{Name: name, UID: uid}
	} else {
		return User{}, fmt.Errorf("user %q %w", name, ErrUnknown)
	}
	if !filepath.IsAbs(user.Home) {
		user.Home = "/"
	}
	if hasGroup {
		entry, ok := d.group.find(groupName)
		if user.GID = entry.id; !ok {
			if user.GID, ok = number(groupName); !ok {
				return User{}, fmt.Errorf("group %q %w", groupName, ErrUnknown)
			}
		}
	}
	user.Groups = []uint32{user.GID}
	for _, entry := range d.group.entries {
		if members := entry.fields[3]; members != "" && entry.id != user.GID && slices.Contains(strings.Split(members, ","), user.Name) {
			user.Groups = append(user.Groups, entry.id)
		}
	}
	return user, nil
}

// Names returns what a file's owner and group are called, or their numbers. It
// uses the files as the last Lookup saw them.
func (d *Database) Names(uid, gid uint32) (owner, group string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.passwd.nameOf(uid), d.group.nameOf(gid)
}

// Add makes an ordinary account, with its group and home, unless it exists.
func (d *Database) Add(name string) error {
	if name == "" || strings.ContainsAny(name, ":/\n\x00 ") || name[0] == '.' {
		return fmt.Errorf("%q is not a valid user name", name)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.passwd.refresh()
	d.group.refresh()
	if _, ok := d.passwd.find(name); ok {
		return nil
	}
	uid := uint32(firstUID)
	for d.passwd.has(uid) || d.group.has(uid) {
		uid++
	}
	gid := uid
	if entry, ok := d.group.find(name); ok {
		gid = entry.id
	} else if err := appendLine(d.group.path, os.O_CREATE, fmt.Sprintf("%s:x:%d:", name, gid)); err != nil {
		return err
	}
	home := "/home/" + name
	if err := os.MkdirAll(filepath.Join(d.root, home), 0o755); err != nil {
		return err
	}
	// Only root may give a directory away.
	if err := os.Chown(filepath.Join(d.root, home), int(uid), int(gid)); err != nil && os.Geteuid() == 0 {
		return err
	}
	// PAM refuses an account that a shadow file leaves out.
	err := appendLine(filepath.Join(d.root, "etc/shadow"), 0, name+":*:::::::")
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	shell := "/bin/bash"
	if _, err := os.Stat(filepath.Join(d.root, shell)); err != nil {
		shell = "/bin/sh"
	}
	return appendLine(d.passwd.path, os.O_CREATE, fmt.Sprintf("%s:x:%d:%d::%s:%s", name, uid, gid, home, shell))
}

func appendLine(path string, flag int, line string) error {
	if old, _ := os.ReadFile(path); len(old) > 0 && old[len(old)-1] != '\n' {
		line = "\n" + line
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|flag, 0o644)
	if err != nil {
		return err
	}
	_, err = file.WriteString(line + "\n")
	return errors.Join(err, file.Close())
}

// table is /etc/passwd or /etc/group. Both have the name first and the id third.
type table struct {
	path    string
	fields  int
	version version
	entries []entry
}

type version struct {
	inode   uint64
	size    int64
	changed syscall.Timespec
}

type entry struct {
	fields []string
	id     uint32
}

func (e entry) name() string { return e.fields[0] }

// refresh costs one system call while the file is unchanged. A file that is
// missing or unreadable has no entries.
func (t *table) refresh() {
	var stat syscall.Stat_t
	if syscall.Stat(t.path, &stat) != nil || stat.Mode&syscall.S_IFMT != syscall.S_IFREG {
		t.version, t.entries = version{}, nil
		return
	}
	now := version{stat.Ino, stat.Size, stat.Ctim}
	if now == t.version {
		return
	}
	text, err := os.ReadFile(t.path)
	if err != nil {
		now = version{}
	}
	t.version, t.entries = now, nil
	for line := range strings.Lines(string(text)) {
		if fields := strings.Split(strings.TrimSpace(line), ":"); len(fields) >= t.fields {
			if id, ok := number(fields[2]); ok {
				t.entries = append(t.entries, entry{fields, id})
			}
		}
	}
}

// find prefers a name to a number.
func (t *table) find(name string) (entry, bool) {
	i := slices.IndexFunc(t.entries, func(e entry) bool { return e.name() == name })
	if id, ok := number(name); ok && i < 0 {
		i = t.index(id)
	}
	if i < 0 {
		return entry{}, false
	}
	return t.entries[i], true
}

func (t *table) index(id uint32) int {
	return slices.IndexFunc(t.entries, func(e entry) bool { return e.id == id })
}

func (t *table) has(id uint32) bool { return t.index(id) >= 0 }

func (t *table) nameOf(id uint32) string {
	if i := t.index(id); i >= 0 {
		return t.entries[i].name()
	}
	return strconv.FormatUint(uint64(id), 10)
}

func number(text string) (uint32, bool) {
	id, err := strconv.ParseUint(text, 10, 32)
	// The largest id means "leave unchanged" to the kernel.
	return uint32(id), err == nil && id < 1<<32-1
}
