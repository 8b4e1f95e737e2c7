// Package skeleton is what the roots of all built-in templates have in common:
// the default account, mount points and login files. It imports only the
// standard library and guestapi.
package skeleton

import (
	"io/fs"
	"path"

	"github.com/hutchbox/hutch/internal/guestapi"
)

// The default account.
const (
	User = "user"
	UID  = 1000
	Home = "/home/user"
)

// Path is the PATH of commands.
const Path = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// Entry is a directory, a symbolic link or a regular file, as Mode says.
type Entry struct {
	Path string
	Mode fs.FileMode
	// Text is a file's contents or a link's target.
	Text string `json:",omitempty"`
	// Owner is both the user and the group.
	Owner int `json:",omitempty"`
}

// Required lists what any root needs in order to boot. Parents come first.
func Required() []Entry {
	return []Entry{
		{Path: "/dev", Mode: fs.ModeDir | 0o755},
		{Path: "/proc", Mode: fs.ModeDir | 0o555},
		{Path: "/sys", Mode: fs.ModeDir | 0o555},
		{Path: path.Dir(guestapi.SharesDir), Mode: fs.ModeDir | 0o755},
		{Path: path.Dir(guestapi.Program), Mode: fs.ModeDir | 0o755},
		{Path: guestapi.SharesDir, Mode: fs.ModeDir | 0o755},
		{Path: "/tmp", Mode: fs.ModeDir | fs.ModeSticky | 0o777},
		// gVisor covers an empty /tmp with RAM, outside the writable layer.
		{Path: "/tmp/.hutch", Mode: 0o444},
		{Path: "/etc", Mode: fs.ModeDir | 0o755},
		{Path: "/etc/hostname", Mode: 0o644, Text: "sandbox\n"},
		{Path: "/etc/hosts", Mode: 0o644, Text: "127.0.0.1 localhost sandbox\n::1 localhost\n"},
		{Path: "/etc/resolv.conf", Mode: 0o644, Text: "nameserver " + guestapi.GatewayAddr.String() + "\n"},
	}
}

// Login lists the home directories, login files and sudo rules of a built-in.
// Parents come first.
func Login() []Entry {
	return []Entry{
		{Path: "/code", Mode: fs.ModeDir | 0o777},
		{Path: "/etc/profile", Mode: 0o644, Text: systemProfile},
		{Path: "/etc/sudoers.d", Mode: fs.ModeDir | 0o755},
		{Path: "/etc/sudoers.d/hutch", Mode: 0o440, Text: sudoers},
		{Path: "/root", Mode: fs.ModeDir | 0o700},
		{Path: "/root/.profile", Mode: 0o644, Text: profile},
		{Path: "/root/.bashrc", Mode: 0o644, Text: bashrc},
		{Path: "/home", Mode: fs.ModeDir | 0o755},
		{Path: Home, Mode: fs.ModeDir | 0o755, Owner: UID},
		{Path: Home + "/.profile", Mode: 0o644, Text: profile, Owner: UID},
		{Path: Home + "/.bashrc", Mode: 0o644, Text: bashrc, Owner: UID},
	}
}

const systemProfile = `# Every command runs in a login shell, and starting a process is the slowest
# thing that a sandbox does. So use only shell built-ins here.
export PATH="${PATH:-` + Path + `}"
umask 022
for script in /etc/profile.d/*.sh; do
    if [ -r "$script" ]; then . "$script"; fi
done
unset script
`

const profile = `if [ -n "${BASH_VERSION-}" ] && [ -f ~/.bashrc ]; then . ~/.bashrc; fi
`

const bashrc = `# Read for every command, interactive or not.
case $- in *i*)
    PS1='\u@\h:\w\$ '
    HISTCONTROL=ignoreboth
    shopt -s histappend checkwinsize
esac
`

// sudoers keeps the variables that make programs trust the gateway.
const sudoers = `Defaults !fqdn, !use_pty, !syslog
Defaults env_keep += "SSL_CERT_FILE SSL_CERT_DIR NODE_EXTRA_CA_CERTS REQUESTS_CA_BUNDLE CURL_CA_BUNDLE PIP_CERT GIT_SSL_CAINFO DEBIAN_FRONTEND"
` + User + ` ALL=(ALL:ALL) NOPASSWD: ALL
`
