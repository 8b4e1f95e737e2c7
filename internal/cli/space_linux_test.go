package cli

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/size"
	"github.com/hutchbox/hutch/internal/template"
	"github.com/hutchbox/hutch/internal/workspace"
)

func TestNothingIsSaidToBeHiddenInASystemDirectory(t *testing.T) {
	for _, c := range []struct {
		folder         workspace.Path
		template       string
		hides, refused bool
	}{
		{"/usr/src/app", template.Host, true, true},
		{"/usr/src/app", template.Host, false, false},
		{"/usr/src/app", "base", true, false},
		{"/opt/app", template.Host, true, false},
	} {
		s := space{work: &workspace.Work{}, hides: c.hides}
		s.work.Folder = c.folder
		if err := s.checkTemplate(c.template); err != nil != c.refused {
			t.Errorf("%+v: %v", c, err)
		}
	}
}

func TestARunMayNotUseTheDisksReserve(t *testing.T) {
	disk := func(mebibytes, inodes uint64) *unix.Statfs_t {
		return &unix.Statfs_t{Bsize: size.MiB, Bavail: mebibytes, Files: 1e6, Ffree: inodes}
	}
	for i, c := range []struct {
		start, now *unix.Statfs_t
		want       bool
	}{
		{disk(9000, 1e5), disk(1024, 1e4), false},
		{disk(9000, 1e5), disk(1023, 1e5), true},
		{disk(9000, 1e5), disk(9000, 4000), true},
		{disk(1000, 4000), disk(990, 3990), false},
		{disk(1000, 1e5), disk(900, 1e5), true},
	} {
		if overdrawn(c.start, c.now, size.GiB) != c.want {
			t.Errorf("case %d: want %v", i, c.want)
		}
	}
}

func TestAPatternMayNameTheWorkspaceThroughALink(t *testing.T) {
	root, _ := filepath.EvalSymlinks(t.TempDir())
	alias := filepath.Join(t.TempDir(), "alias")
	for link, target := range map[string]string{alias: root, root + "/out": t.TempDir()} {
		if err := os.Symlink(target, link); err != nil {
			t.Fatal(err)
		}
	}
	got := fromRoot(root, root, []string{alias + "/private/*.csv", alias + "/out", "/top"})
	if want := []string{"/private/*.csv", "/out", "/top"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
