package hostroot

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/hutchbox/hutch/internal/skeleton"
)

// borrowedNames are the parts of /etc that programs in /usr cannot work
// without, and that packages rather than people write. Nothing else is copied.
var borrowedNames = []string{
	"alternatives", "ld.so.cache", "ld.so.conf", "ld.so.conf.d", "ld-musl-*.path",
	"os-release", "debian_version", "lsb-release",
	"services", "protocols", "rpc", "mime.types", "magic", "shells",
	"localtime", "locale.alias", "terminfo", "inputrc", "fonts",
	"ssl/certs", "ssl/cert.pem", "ssl/ca-bundle.pem", "ssl/openssl.cnf", "ca-certificates/extracted",
	"pki/ca-trust/extracted", "pki/tls/cert.pem", "pki/tls/certs/ca-bundle*", "pki/tls/openssl.cnf",
	"crypto-policies/back-ends",
	"python3*/sitecustomize.py", "python3/debian_config",
	"java-*-openjdk/security", "java-*-openjdk/jvm*.cfg", "java-*-openjdk/logging.properties",
	"R/Renviron", "R/ldpaths", "R/Makeconf",
}

// maxBorrowed is the size past which a file is not what its name suggests.
const maxBorrowed = 8 << 20

func madeUp() []skeleton.Entry {
	passwd := fmt.Sprintf("root:x:0:0:root:/root:/bin/bash\n%s:x:%d:%[2]d::%s:/bin/bash\nnobody:x:65534:65534::/nonexistent:/bin/false\n",
		skeleton.User, skeleton.UID, skeleton.Home)
	group := fmt.Sprintf("root:x:0:\ntty:x:5:\n%s:x:%d:\nnogroup:x:65534:\n", skeleton.User, skeleton.UID)
	return []skeleton.Entry{
		{Path: "/etc/passwd", Mode: 0o644, Text: passwd},
		{Path: "/etc/group", Mode: 0o644, Text: group},
		{Path: "/etc/nsswitch.conf", Mode: 0o644, Text: "passwd: files\ngroup: files\nhosts: files dns\n"},
		{Path: "/etc/mtab", Mode: fs.ModeSymlink, Text: "../proc/self/mounts"},
		{Path: "/etc/sudoers", Mode: 0o440, Text: "root ALL=(ALL:ALL) ALL\n#includedir /etc/sudoers.d\n"},
		{Path: "/etc/pam.d", Mode: fs.ModeDir | 0o755},
		{Path: "/etc/pam.d/other", Mode: 0o644, Text: "auth sufficient pam_rootok.so\nauth required pam_deny.so\naccount required pam_permit.so\nsession required pam_permit.so\n"},
		{Path: "/mnt", Mode: fs.ModeDir | 0o755},
		{Path: "/opt", Mode: fs.ModeDir | 0o755},
		// Root's own toolchains and projects are shown beneath it.
		{Path: "/root", Mode: fs.ModeDir | 0o711},
		{Path: "/run", Mode: fs.ModeDir | 0o755},
		{Path: "/var", Mode: fs.ModeDir | 0o755},
		{Path: "/var/cache", Mode: fs.ModeDir | 0o755},
		{Path: "/var/lib", Mode: fs.ModeDir | 0o755},
		{Path: "/var/log", Mode: fs.ModeDir | 0o755},
		{Path: "/var/run", Mode: fs.ModeSymlink, Text: "../run"},
		{Path: "/var/tmp", Mode: fs.ModeDir | fs.ModeSticky | 0o777},
	}
}

// borrow reads borrowedNames, parents first. It copies links as links, and
// leaves out whatever is not readable by every user or holds a private key.
func borrow(host string) ([]skeleton.Entry, error) {
	etc := filepath.Join(host, "etc")
	var entries []skeleton.Entry
	var visit func(dir string, whole bool) error
	visit = func(dir string, whole bool) error {
		children, err := os.ReadDir(filepath.Join(etc, dir))
		if err != nil {
			return ignoreAbsent(err)
		}
		for _, child := range children {
			name := path.Join(dir, child.Name())
			borrowed, leadsOn := whole, false
			if !whole {
				borrowed, leadsOn = match(name)
			}
			if !borrowed && (!leadsOn || !child.IsDir()) {
				continue
			}
			entry, ok, err := read(etc+"/"+name, child.Type())
			if ok {
				entry.Path = "/etc/" + name
				entries = append(entries, entry)
			}
			if ok && entry.Mode.IsDir() {
				err = visit(name, borrowed)
			}
			if err != nil {
				return err
			}
		}
		return nil
	}
	err := visit("", false)
	return entries, err
}

// match reports whether name is one of borrowedNames, or may be a folder above one.
func match(name string) (borrowed, leadsOn bool) {
	depth := strings.Count(name, "/") + 1
	for _, pattern := range borrowedNames {
		parts := strings.SplitAfterN(pattern, "/", depth+1)
		if len(parts) > depth {
			pattern = pattern[:len(pattern)-len(parts[depth])-1]
		}
		if ok, _ := path.Match(pattern, name); ok {
			borrowed, leadsOn = borrowed || len(parts) == depth, true
		}
	}
	return borrowed, leadsOn
}

func read(source string, kind fs.FileMode) (entry skeleton.Entry, ok bool, err error) {
	if kind == fs.ModeSymlink {
		target, err := os.Readlink(source)
		return skeleton.Entry{Mode: fs.ModeSymlink, Text: target}, err == nil, ignoreAbsent(err)
	}
	info, err := os.Lstat(source)
	if err != nil {
		return entry, false, ignoreAbsent(err)
	}
	switch mode := info.Mode(); {
	case mode.IsDir() && mode&0o005 == 0o005:
		return skeleton.Entry{Mode: fs.ModeDir | 0o755}, true, nil
	case mode.IsRegular() && mode&0o004 != 0 && info.Size() <= maxBorrowed:
		text, err := os.ReadFile(source)
		ok = err == nil && !bytes.Contains(text, []byte("PRIVATE KEY-----"))
		return skeleton.Entry{Mode: 0o644, Text: string(text)}, ok, ignoreAbsent(err)
	}
	return entry, false, nil
}

func ignoreAbsent(err error) error {
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) {
		return nil
	}
	return err
}
