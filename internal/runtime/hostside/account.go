// Package hostside is what the isolation tiers have in common on the server's
// side: whom their keepers run as, their files, and their checks of the host.
package hostside

import (
	"fmt"
	"os"
	"strings"
)

// DefaultUID lies above the range that distributions give to accounts, and
// below systemd's dynamic users.
const DefaultUID = 60900

// Account is who a keeper is on the host.
type Account struct {
	UID, GID int
	// Borrowed is true if that is not this process's own user.
	Borrowed bool
}

// ChooseAccount returns this process's user, or for root, the one that --runtime-uid names.
func ChooseAccount(uid int) (Account, error) {
	own := Account{UID: os.Geteuid(), GID: os.Getegid()}
	if own.UID != 0 {
		return own, nil
	}
	uidMap, err := os.ReadFile("/proc/self/uid_map")
	if err != nil {
		return own, fmt.Errorf("this kernel has no user namespaces: %w", err)
	}
	return rootAccount(uid, own, string(uidMap))
}

// rootAccount chooses the keeper's user for a process that is root in a user
// namespace with this map.
func rootAccount(uid int, own Account, uidMap string) (Account, error) {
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
			return Account{UID: uid, GID: uid, Borrowed: true}, nil
		}
		total += count
	}
	if total == 1 {
		return own, nil // root in name only: there is no one else to be
	}
	return own, fmt.Errorf("user id %d does not exist in this user namespace; set --runtime-uid to an unused id in /proc/self/uid_map", uid)
}
