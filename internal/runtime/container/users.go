package container

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"os/exec"
	"os/user"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sync/errgroup"

	"github.com/hutchbox/hutch/internal/runtime/container/protocol"
	"github.com/hutchbox/hutch/internal/runtime/hostside"
	"github.com/hutchbox/hutch/internal/skeleton"
)

// users says who a keeper and its guests are on the host.
type users struct {
	hostside.Account
	// uids and gids map the keeper's user namespace. Its root is the account.
	uids, gids []syscall.SysProcIDMap
	// lacking, if set, says why the namespace has no other user, and the fix.
	lacking error
}

func findUsers(opts Options) (u users, err error) {
	if u.Account, err = hostside.ChooseAccount(opts.UID); err != nil {
		return u, err
	}
	u.uids, u.gids = []syscall.SysProcIDMap{{HostID: u.UID, Size: 1}}, []syscall.SysProcIDMap{{HostID: u.GID, Size: 1}}
	if u.Borrowed {
		first := cmp.Or(opts.Settings.FirstID, DefaultFirstID)
		if first < protocol.IDCount || first > math.MaxInt32-protocol.IDCount || u.UID >= first && u.UID < first+protocol.IDCount {
			return u, fmt.Errorf("--container-ids is %d; give the first of %d unused ids that leave out --runtime-uid, such as %d", first, protocol.IDCount, DefaultFirstID)
		}
		if err := checkRange(os.DirFS("/"), first); err != nil {
			return u, err
		}
		rest := syscall.SysProcIDMap{ContainerID: 1, HostID: first + 1, Size: protocol.IDCount - 1}
		u.uids, u.gids = append(u.uids, rest), append(u.gids, rest)
		return u, nil
	}

	owners := []string{strconv.Itoa(u.UID)}
	if account, err := user.LookupId(owners[0]); err == nil {
		owners = append(owners, account.Username)
	}
	subuid, _ := os.ReadFile("/etc/subuid")
	subgid, _ := os.ReadFile("/etc/subgid")
	uids, gids := subordinate(string(subuid), owners), subordinate(string(subgid), owners)
	switch name := owners[len(owners)-1]; {
	case uids == nil || gids == nil:
		u.lacking = fmt.Errorf("/etc/subuid and /etc/subgid do not give %s %d ids; add an unused range, as with `sudo usermod --add-subuids 1000000-1065535 --add-subgids 1000000-1065535 %[1]s`", name, protocol.IDCount-1)
	case findProgram("newuidmap") == "" || findProgram("newgidmap") == "":
		u.lacking = errors.New("newuidmap is not installed; install it, as with `sudo apt install uidmap`")
	default:
		u.uids, u.gids = append(u.uids, uids...), append(u.gids, gids...)
	}
	return u, nil
}

// checkRange refuses ids from first up that someone else on the host can act as,
// or that hutch's own user namespace lacks. Root may reserve them in /etc/subuid.
func checkRange(host fs.FS, first int) error {
	end := first + protocol.IDCount
	for _, file := range []string{"etc/passwd", "etc/group", "etc/subuid", "etc/subgid"} {
		text, _ := fs.ReadFile(host, file)
		for line := range strings.Lines(string(text)) {
			fields := strings.Split(strings.TrimSpace(line), ":")
			if len(fields) < 3 || fields[0] == "root" || fields[0] == "0" {
				continue
			}
			from, count := fields[2], "1"
			if strings.HasPrefix(file, "etc/sub") {
				from, count = fields[1], fields[2]
			}
			var start, size int
			if _, err := fmt.Sscanf(from+" "+count, "%d %d", &start, &size); err == nil && start < end && first < start+size {
				return fmt.Errorf("/%s gives %s one of the ids %d to %d, which containers would use; give --container-ids the first of %d unused ones", file, fields[0], first, end-1, protocol.IDCount)
			}
		}
	}
	for _, file := range []string{"proc/self/uid_map", "proc/self/gid_map"} {
		text, _ := fs.ReadFile(host, file)
		if !slices.ContainsFunc(slices.Collect(strings.Lines(string(text))), func(line string) bool {
			var start, outside, size int
			_, err := fmt.Sscan(line, &start, &outside, &size)
			return err == nil && start <= first+1 && end <= start+size
		}) {
			return fmt.Errorf("the ids %d to %d do not exist in this user namespace; give --container-ids the first of %d unused ones in /%s, or run hutch as an ordinary user", first, end-1, protocol.IDCount, file)
		}
	}
	return nil
}

// subordinate maps ids from 1 up to the ranges that the text of /etc/subuid
// gives to any of owners. It returns nil if they are too few.
func subordinate(text string, owners []string) (ranges []syscall.SysProcIDMap) {
	next := 1
	for line := range strings.Lines(text) {
		owner, numbers, _ := strings.Cut(strings.TrimSpace(line), ":")
		var first, count int
		if _, err := fmt.Sscanf(numbers, "%d:%d", &first, &count); err != nil || count < 1 || !slices.Contains(owners, owner) {
			continue
		}
		if slices.ContainsFunc(ranges, func(r syscall.SysProcIDMap) bool { return first < r.HostID+r.Size && r.HostID < first+count }) {
			continue // as when a user is listed by both name and number
		}
		count = min(count, protocol.IDCount-next)
		ranges = append(ranges, syscall.SysProcIDMap{ContainerID: next, HostID: first, Size: count})
		if next += count; next == protocol.IDCount {
			return ranges
		}
	}
	return nil
}

func (u users) tag() string {
	return fmt.Sprintf("%.4x", sha256.Sum256(fmt.Append(nil, u.uids, u.gids)))
}

// needsHelpers is true if only newuidmap and newgidmap may write the maps.
func (u users) needsHelpers() bool { return !u.Borrowed && u.lacking == nil }

// mapWithHelpers maps the user namespace of the process pid.
func (u users) mapWithHelpers(pid int) error {
	var both errgroup.Group
	for helper, ranges := range map[string][]syscall.SysProcIDMap{"newuidmap": u.uids, "newgidmap": u.gids} {
		args := []string{strconv.Itoa(pid)}
		for _, r := range ranges {
			args = append(args, strconv.Itoa(r.ContainerID), strconv.Itoa(r.HostID), strconv.Itoa(r.Size))
		}
		both.Go(func() error {
			if said, err := exec.Command(findProgram(helper), args...).CombinedOutput(); err != nil {
				return fmt.Errorf("%s failed (%w: %s); check this user's lines in /etc/subuid and /etc/subgid", helper, err, bytes.TrimSpace(said))
			}
			return nil
		})
	}
	return both.Wait()
}

// guestMap maps a guest's ids to the host's, given a root server's map for its keeper.
func guestMap(keeper []syscall.SysProcIDMap) []syscall.SysProcIDMap {
	const user = skeleton.UID
	first := keeper[1].HostID - 1
	return []syscall.SysProcIDMap{
		{ContainerID: 0, HostID: first + user, Size: 1},
		{ContainerID: 1, HostID: first + 1, Size: user - 1},
		{ContainerID: user, HostID: keeper[0].HostID, Size: 1},
		{ContainerID: user + 1, HostID: first + user + 1, Size: protocol.IDCount - user - 1},
	}
}
