package gvisor

import (
	"fmt"
	"os"
	"strings"

	"github.com/spf13/pflag"
)

// DefaultUID lies above the range that distributions give to accounts, and
// below systemd's dynamic users.
const DefaultUID = 60900

// Settings are the operator's choices. The zero value means the defaults.
type Settings struct {
	// UID is the user and group that machines run as when hutch is root.
	UID int
	// Programs is the folder of hutch-gvisor and hutch-guest.
	Programs string
}

// Flags registers the settings with their defaults.
func (s *Settings) Flags(fs *pflag.FlagSet) {
	fs.IntVar(&s.UID, "runtime-uid", DefaultUID, "user and group id that sandboxes run as on the host when hutch is root; no account should have it")
	fs.StringVar(&s.Programs, "runtime-programs", "", "`DIR` that holds hutch-gvisor and hutch-guest (default: the folder of this program)")
}

// account is who a keeper is on the host.
type account struct {
	uid, gid int
	// borrowed is true if that is not this process's own user.
	borrowed bool
}

func (s Settings) account() (account, error) {
	own := account{uid: os.Geteuid(), gid: os.Getegid()}
	if own.uid != 0 {
		return own, nil
	}
	uidMap, err := os.ReadFile("/proc/self/uid_map")
	if err != nil {
		return own, fmt.Errorf("this kernel has no user namespaces: %w", err)
	}
	return rootAccount(s.UID, own, string(uidMap))
}

// rootAccount chooses the keeper's user for a process that is root in a user
// namespace with this map.
func rootAccount(uid int, own account, uidMap string) (account, error) {
	if uid < 0 {
		return own, fmt.Errorf("--runtime-uid is %d; give an unused id such as %d", uid, DefaultUID)
	}
	if uid == 0 {
		uid = DefaultUID
	}
	var total int64
	for line := range strings.Lines(uidMap) {
		var inside, outside, count int64
		if _, err := fmt.Sscan(line, &inside, &outside, &count); err != nil {
			return own, fmt.Errorf("reading this user namespace's map: %w", err)
		}
		if inside <= int64(uid) && int64(uid) < inside+count {
			return account{uid: uid, gid: uid, borrowed: true}, nil
		}
		total += count
	}
	if total == 1 {
		return own, nil // root in name only: there is no one else to be
	}
	return own, fmt.Errorf("user id %d does not exist in this user namespace; set --runtime-uid to an unused id in /proc/self/uid_map", uid)
}
