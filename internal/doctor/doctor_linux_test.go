package doctor

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/size"
)

func TestAnUnfitDiskIsNamedWithItsFix(t *testing.T) {
	for name, c := range map[string]struct {
		disk unix.Statfs_t
		want Status
	}{
		"ext4":   {unix.Statfs_t{Type: unix.EXT4_SUPER_MAGIC, Bavail: 3}, OK},
		"full":   {unix.Statfs_t{Type: unix.EXT4_SUPER_MAGIC, Bavail: 1}, Failed},
		"noexec": {unix.Statfs_t{Type: unix.EXT4_SUPER_MAGIC, Bavail: 3, Flags: unix.ST_NOEXEC}, Failed},
		"tmpfs":  {unix.Statfs_t{Type: unix.TMPFS_MAGIC, Bavail: 3}, Warning},
		"NFS":    {unix.Statfs_t{Type: unix.NFS_SUPER_MAGIC, Bavail: 3}, Warning},
	} {
		c.disk.Bsize = size.GiB
		got := judgeDisk(Finding{}, "/data", &c.disk, size.GiB)
		if got.Status != c.want || (got.Fix == "") != (c.want == OK) {
			t.Errorf("%s: %+v", name, got)
		}
	}
}
