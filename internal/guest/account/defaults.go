package account

import (
	"cmp"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"

	"connectrpc.com/connect"
)

const (
	// usualUser is the account that programs written for E2B expect everywhere.
	usualUser   = "user"
	defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	// PathCopy names a copy of PATH, from which a login shell can restore it.
	PathCopy = "HUTCH_PATH"
)

// Template is what a sandbox's template gives every call.
type Template struct {
	// User is root if empty, and Workdir is then the user's home.
	User, Workdir string
	// System holds hutch's own variables, which lie under Env.
	System, Env map[string]string
	// CopyPath sets PathCopy for every command.
	CopyPath bool
}

// Defaults fills in what a call leaves out. It is safe for concurrent use.
type Defaults struct {
	*Database

	mu       sync.Mutex
	template Template
	sandbox  map[string]string
}

// NewDefaults returns the defaults of an empty template.
func NewDefaults(accounts *Database) *Defaults { return &Defaults{Database: accounts} }

// SetTemplate replaces the template's part.
func (d *Defaults) SetTemplate(template Template) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.template = template
}

// SetSandboxEnv replaces the sandbox's variables, and keeps the map.
func (d *Defaults) SetSandboxEnv(env map[string]string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.sandbox = env
}

// Env returns the template's variables with the sandbox's over them.
func (d *Defaults) Env() map[string]string {
	d.mu.Lock()
	defer d.mu.Unlock()
	env := map[string]string{}
	maps.Copy(env, d.template.Env)
	maps.Copy(env, d.sandbox)
	return env
}

// Caller resolves the user that a call names, or the default for "". The
// template's user and "user" are made on first use if the image lacks them.
func (d *Defaults) Caller(name string) (Caller, error) {
	d.mu.Lock()
	caller := Caller{template: d.template, sandbox: d.sandbox}
	d.mu.Unlock()

	name = cmp.Or(name, caller.template.User, "root")
	var err error
	caller.User, err = d.Lookup(name)
	if errors.Is(err, ErrUnknown) && (name == usualUser || name == caller.template.User) {
		bare, _, _ := strings.Cut(name, ":")
		if err = d.Add(bare); err == nil {
			caller.User, err = d.Lookup(name)
		}
	}
	if err != nil {
		return Caller{}, connect.NewError(connect.CodeUnauthenticated, err)
	}
	return caller, nil
}

// Caller is the user that one call acts as.
type Caller struct {
	User
	template Template
	sandbox  map[string]string
}

// Path makes path absolute. An empty one is the working directory; a relative
// one begins at the user's home.
func (c Caller) Path(path string) string {
	path = cmp.Or(path, c.template.Workdir)
	if path == "~" || strings.HasPrefix(path, "~/") {
		path = "." + path[1:]
	}
	if filepath.IsAbs(path) {
		return filepath.Clean(path)
	}
	return filepath.Join(c.Home, path)
}

// Env returns a command's variables, with its own on top.
func (c Caller) Env(own map[string]string) map[string]string {
	env := map[string]string{"PATH": defaultPath, "HOME": c.Home, "USER": c.Name, "LOGNAME": c.Name}
	for _, layer := range []map[string]string{c.template.System, c.template.Env, c.sandbox, own} {
		maps.Copy(env, layer)
	}
	if c.template.CopyPath {
		env[PathCopy] = env["PATH"]
	}
	return env
}

// MakeDirs makes dir and its missing parents, and gives the user those it made.
func (u User) MakeDirs(dir string) error {
	err := os.Mkdir(dir, 0o755)
	if errors.Is(err, syscall.ENOENT) && dir != filepath.Dir(dir) {
		if err = u.MakeDirs(filepath.Dir(dir)); err == nil {
			err = os.Mkdir(dir, 0o755)
		}
	}
	if err == nil {
		return IgnoreFixedOwner(os.Lchown(dir, int(u.UID), int(u.GID)))
	}
	// A read-only file system may report that first, even for what exists.
	if info, statErr := os.Stat(dir); statErr == nil && info.IsDir() {
		return nil
	} else if statErr == nil {
		return &os.PathError{Op: "mkdir", Path: dir, Err: syscall.ENOTDIR}
	}
	return err
}

// IgnoreFixedOwner drops the error of a change of owner on a file system, such
// as a volume, where the host decides who owns files.
func IgnoreFixedOwner(err error) error {
	if errors.Is(err, syscall.EPERM) || errors.Is(err, syscall.EINVAL) || errors.Is(err, errors.ErrUnsupported) {
		return nil
	}
	return err
}
