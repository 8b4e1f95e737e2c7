package layer

import (
	"bytes"
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

func openDir(t *testing.T, path string) int {
	t.Helper()
	dir, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = dir.Close() })
	return int(dir.Fd())
}

// nest makes a chain of directories.
func nest(t *testing.T, path string, depth int) {
	t.Helper()
	dir, _ := unix.Dup(openDir(t, path))
	for range depth {
		_ = unix.Mkdirat(dir, "d", 0o755)
		next, err := unix.Openat(dir, "d", unix.O_DIRECTORY, 0)
		if unix.Close(dir); err != nil {
			t.Fatal(err)
		}
		dir = next
	}
	unix.Close(dir)
}

func TestAStreamCannotWriteOutsideItsDirectory(t *testing.T) {
	outside := t.TempDir()
	own := func(r Record) Record {
		r.UID, r.GID, r.Mode = uint32(os.Getuid()), uint32(os.Getgid()), 0o755
		return r
	}
	end, link := Record{Kind: End}, own(Record{Kind: Symlink, Name: "a", Bytes: []byte(outside)})
	for name, records := range map[string][]Record{
		"a path":                {link, own(Record{Kind: File, Name: "a/x"}), end},
		"a directory on a link": {link, own(Record{Kind: Dir, Name: "a"}), own(Record{Kind: File, Name: "x"}), end, end},
		"a file on a link":      {own(Record{Kind: Symlink, Name: "a", Bytes: []byte(outside + "/x")}), own(Record{Kind: File, Name: "a"}), end},
		"the parent":            {own(Record{Kind: Dir, Name: ".."}), end},
		"an end too many":       {end},
		"an end too few":        {own(Record{Kind: Dir, Name: "a"})},
	} {
		err := Build(openDir(t, t.TempDir()), func(add func(Record) error) (err error) {
			for _, r := range records {
				err = errors.Join(err, add(r))
			}
			return err
		})
		if left, _ := os.ReadDir(outside); err == nil || len(left) > 0 {
			t.Errorf("%s: got %v, and outside %v", name, err, left)
		}
	}
}

func TestPackFollowsNoLinkAndStopsAtItsDepth(t *testing.T) {
	from, secret := t.TempDir(), t.TempDir()
	if err := errors.Join(os.WriteFile(secret+"/key", []byte("MARKER"), 0o644), os.Symlink(secret, from+"/dir"), os.Symlink(secret+"/key", from+"/file")); err != nil {
		t.Fatal(err)
	}
	nest(t, from, maxDepth+10)
	var stream bytes.Buffer
	if err := Pack(&stream, openDir(t, from)); err != nil || bytes.Contains(stream.Bytes(), []byte("MARKER")) {
		t.Fatalf("it failed, or read through a link: %v", err)
	}
	to, entries := openDir(t, t.TempDir()), 0
	err := errors.Join(Unpack(to, &stream), Walk(to, func(int, string, *unix.Stat_t) error { entries++; return nil }, nil))
	if err != nil || entries != maxDepth+2 {
		t.Errorf("%d entries came back (%v)", entries, err)
	}
}

func TestClearFollowsNoLinkAndNeedsFewDescriptors(t *testing.T) {
	dir, outside := t.TempDir(), t.TempDir()
	nest(t, dir, 1000)
	var limit unix.Rlimit
	err := errors.Join(os.WriteFile(outside+"/kept", nil, 0o644), os.Symlink(outside, dir+"/d/link"),
		unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	if err = errors.Join(err, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 256, Max: limit.Max})); err != nil {
		t.Fatal(err)
	}
	err = errors.Join(Clear(openDir(t, dir)), unix.Setrlimit(unix.RLIMIT_NOFILE, &limit))
	left, _ := os.ReadDir(dir)
	if kept, _ := os.ReadDir(outside); err != nil || len(left) != 0 || len(kept) != 1 {
		t.Errorf("%v: it left %v, and outside %v", err, left, kept)
	}
}
