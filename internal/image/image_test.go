package image

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	goerofs "github.com/erofs/go-erofs"
	"gvisor.dev/gvisor/pkg/erofs"

	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/skeleton"
)

type member struct {
	tar.Header
	text string
}

func file(name, text string) member {
	return member{tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o644, Size: int64(len(text))}, text}
}

func link(kind byte, name, target string) member {
	return member{Header: tar.Header{Typeflag: kind, Name: name, Linkname: target}}
}

func archive(t testing.TB, members ...member) []byte {
	t.Helper()
	var out bytes.Buffer
	w := tar.NewWriter(&out)
	for _, m := range members {
		m.Format = tar.FormatPAX
		check(t, w.WriteHeader(&m.Header))
		_, err := w.Write([]byte(m.text))
		check(t, err)
	}
	check(t, w.Close())
	return out.Bytes()
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func convert(ctx context.Context, store Store, limits Limits, layers ...[]byte) (*Pin, error) {
	tree, err := store.NewTree(limits)
	if err != nil {
		return nil, err
	}
	defer tree.Close()
	for _, layer := range layers {
		if err := tree.AddTar(ctx, bytes.NewReader(layer)); err != nil {
			return nil, err
		}
	}
	return store.Publish(ctx, tree)
}

// mounted reads an image with the code that sandboxes use.
type mounted struct {
	*erofs.Image
	t    *testing.T
	path string
}

func mount(t *testing.T, layers ...[]byte) mounted {
	t.Helper()
	store := NewStore(t.TempDir())
	pin, err := convert(t.Context(), store, DefaultLimits, layers...)
	check(t, err)
	pin.Release()
	return open(t, store.path(pin.Name))
}

func open(t *testing.T, path string) mounted {
	t.Helper()
	f, err := os.Open(path)
	check(t, err)
	image, err := erofs.OpenImage(f)
	check(t, err)
	t.Cleanup(image.Close)
	return mounted{image, t, path}
}

func (m mounted) find(name string) (erofs.Inode, error) {
	inode, err := m.Inode(m.RootNid())
	for part := range strings.SplitSeq(name, "/") {
		var nid uint64
		if err == nil {
			nid, err = inode.Lookup(part)
		}
		if err == nil {
			inode, err = m.Inode(nid)
		}
	}
	return inode, err
}

func (m mounted) stat(name string) *erofs.Inode {
	m.t.Helper()
	inode, err := m.find(name)
	if err != nil {
		m.t.Fatalf("%s: %v", name, err)
	}
	return &inode
}

func (m mounted) read(name string) string {
	m.t.Helper()
	inode := m.stat(name)
	if inode.DataLayout() != erofs.InodeDataLayoutFlatPlain {
		m.t.Errorf("gVisor cannot map %s", name)
	}
	if inode.Size() == 0 {
		return ""
	}
	extent, err := inode.MapBlocks(0)
	check(m.t, err)
	text, err := m.BytesAt(extent.ImageOff, inode.Size())
	check(m.t, err)
	return string(text)
}

func TestImageKeepsOwnersModesTimesAndLinks(t *testing.T) {
	when := time.Unix(1700000000, 123)
	sudo := file("./usr/bin/sudo", "program")
	sudo.Mode, sudo.Uid, sudo.Gid, sudo.ModTime = 0o6755, 70000, 42, when
	sudo.PAXRecords = map[string]string{"SCHILY.xattr.security.capability": "x"}
	m := mount(t, archive(t,
		member{Header: tar.Header{Typeflag: tar.TypeDir, Name: "tmp/", Mode: 0o1777}},
		sudo,
		link(tar.TypeLink, "usr/sbin/again", "./usr/bin/sudo"),
		link(tar.TypeSymlink, "bin", "/usr/bin"),
		member{Header: tar.Header{Typeflag: tar.TypeFifo, Name: "pipe", Mode: 0o600}},
		member{Header: tar.Header{Typeflag: tar.TypeBlock, Name: "disk", Devmajor: 8}},
	))

	got := m.stat("usr/bin/sudo")
	if got.Mode() != 0o106755 || got.UID() != 70000 || got.GID() != 42 || got.Mtime() != 1700000000 || got.MtimeNsec() != 123 {
		t.Errorf("sudo is %+v", got)
	}
	if again := m.stat("usr/sbin/again"); again.Nid() != got.Nid() || got.Nlink() != 2 || m.read("usr/sbin/again") != "program" {
		t.Errorf("the hard link is %+v", again)
	}
	if target, err := m.stat("bin").Readlink(); target != "/usr/bin" {
		t.Errorf("the symbolic link leads to %q (%v)", target, err)
	}
	if mode := m.stat("tmp").Mode(); mode != 0o41777 {
		t.Errorf("tmp has mode %o", mode)
	}
	if usr := m.stat("usr"); usr.Nlink() != 4 || m.stat("usr/bin/..").Nid() != usr.Nid() {
		t.Errorf("usr is %+v", usr)
	}
	if !m.stat("pipe").IsFIFO() {
		t.Error("the pipe is not one")
	}
	if _, err := m.find("disk"); err == nil {
		t.Error("a device file was kept")
	}
}

func TestEveryFileOfALargeDirectoryReadsBackInTwoReaders(t *testing.T) {
	want := map[string]string{}
	var members []member
	for i := range 700 {
		// Some names sort before ".", and sizes fall on and around a block's end.
		name := fmt.Sprintf("d/%c%s%d", "!-a~é"[i%4], strings.Repeat("n", i%250), i)
		want[name] = strings.Repeat(string(rune('a'+i%26)), []int{0, 1, 4095, 4096, 4097}[i%5])
		members = append(members, file(name, want[name]))
	}
	m := mount(t, archive(t, members...))
	f, err := os.Open(m.path)
	check(t, err)
	defer f.Close()
	second, err := goerofs.Open(f)
	check(t, err)
	for name, text := range want {
		other, err := fs.ReadFile(second, name)
		if m.read(name) != text || string(other) != text {
			t.Fatalf("%s differs (%v)", name, err)
		}
	}
	if entries, err := fs.ReadDir(second, "d"); len(entries) != len(want) {
		t.Errorf("the directory lists %d entries (%v)", len(entries), err)
	}
}

func TestLaterLayersReplaceFilesAndFollowLinksInsideTheRoot(t *testing.T) {
	m := mount(t,
		archive(t, file("usr/bin/old", "1"), link(tar.TypeLink, "usr/bin/twin", "usr/bin/old"), link(tar.TypeSymlink, "bin", "/usr/bin"), file("was/dir", "")),
		archive(t, member{Header: tar.Header{Typeflag: tar.TypeDir, Name: "usr", Mode: 0o750}}, file("bin/old", "2"), file("was", "file")),
	)
	if got := []string{m.read("usr/bin/old"), m.read("usr/bin/twin"), m.read("was")}; !slices.Equal(got, []string{"2", "1", "file"}) {
		t.Errorf("got %q", got)
	}
	if m.stat("usr/bin/twin").Nlink() != 1 || m.stat("usr").Mode() != 0o40750 {
		t.Error("the replaced link still counts, or the directory kept its old mode")
	}
}

func TestArchiveCannotReachTheHost(t *testing.T) {
	outside := t.TempDir()
	marker := filepath.Join(outside, "marker")
	check(t, os.WriteFile(marker, []byte("intact"), 0o600))
	m := mount(t, archive(t,
		file("../../up", "a"),
		link(tar.TypeSymlink, "absolute", outside), file("absolute/marker", "b"),
		link(tar.TypeSymlink, "relative", "../../.."), file("relative/side", "c"),
	))
	if got := m.read("up") + m.read(marker[1:]) + m.read("side"); got != "abc" {
		t.Errorf("inside the image: %q", got)
	}
	if text, _ := os.ReadFile(marker); string(text) != "intact" {
		t.Errorf("the marker holds %q", text)
	}
}

func TestBadArchiveIsRefusedByNameAndLeavesNothing(t *testing.T) {
	whole := archive(t, file("cut", strings.Repeat("x", 600)))
	for want, c := range map[string]struct {
		archive []byte
		kind    fault.Kind
	}{
		"at most 1000 bytes":  {archive(t, file("a", strings.Repeat("x", 600)), file("a", strings.Repeat("x", 600))), fault.TooLarge},
		"at most 10 files":    {archive(t, file(strings.Repeat("d/", 11)+"f", "")), fault.TooLarge},
		"cut short":           {whole[:800], fault.Invalid},
		"damaged":             {bytes.Repeat([]byte("not a tar "), 200), fault.Invalid},
		"not an earlier file": {archive(t, link(tar.TypeLink, "a", "/etc/passwd")), fault.Invalid},
		"hard link to \"d\"":  {archive(t, file("d/f", ""), link(tar.TypeLink, "d/loop", "d")), fault.Invalid},
		"form a loop":         {archive(t, link(tar.TypeSymlink, "a", "a"), file("a/f", "")), fault.Invalid},
		"not a directory":     {archive(t, file("a", ""), file("a/f", "")), fault.Invalid},
		"at most 255 bytes":   {archive(t, file(strings.Repeat("n", 256), "")), fault.Invalid},
		"root must be":        {archive(t, file("..", "")), fault.Invalid},
	} {
		dir := t.TempDir()
		_, err := convert(t.Context(), NewStore(dir), Limits{Bytes: 1000, Entries: 10}, c.archive)
		if fault.KindOf(err) != c.kind || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
		if left, _ := os.ReadDir(dir); len(left) > 0 {
			t.Errorf("%s: left %v", want, left)
		}
	}
}

func TestTreeCanBeEdited(t *testing.T) {
	store := NewStore(t.TempDir())
	tree, err := store.NewTree(DefaultLimits)
	check(t, err)
	defer tree.Close()
	check(t, tree.AddTar(t.Context(), bytes.NewReader(archive(t, file("local/lib/f", ""), file("gone/f", "")))))
	tree.Remove("/gone")
	check(t, tree.OpenUp("/local"))
	check(t, tree.Put(skeleton.Entry{Path: "/home/f", Mode: 0o600, Text: "mine", Owner: 7}))
	pin, err := store.Publish(t.Context(), tree)
	check(t, err)
	defer pin.Release()

	m := open(t, store.path(pin.Name))
	if _, err := m.find("gone"); err == nil {
		t.Error("the removed directory is there")
	}
	if m.stat("local/lib").Mode() != 0o40777 || m.stat("local/lib/f").Mode() != 0o100644 {
		t.Error("only directories should have been opened up")
	}
	if m.read("home/f") != "mine" || m.stat("home/f").UID() != 7 {
		t.Error("the added file is wrong")
	}
}

func TestEqualTreesShareOneReadableFile(t *testing.T) {
	store := NewStore(t.TempDir())
	for _, members := range [][]member{{file("a", "1"), file("b", "2")}, {file("b", "2"), file("a", "1")}} {
		pin, err := convert(t.Context(), store, DefaultLimits, archive(t, members...))
		check(t, err)
		pin.Release()
	}
	entries, _ := os.ReadDir(store.dir)
	if len(entries) != 1 {
		t.Fatalf("the store holds %v", entries)
	}
	if info, _ := entries[0].Info(); info.Mode() != 0o644 {
		t.Errorf("the image has mode %v", info.Mode())
	}
}

func TestCollectSparesPinnedAndWantedImages(t *testing.T) {
	store := NewStore(t.TempDir())
	var pins []*Pin
	for _, text := range []string{"pinned", "wanted", "garbage"} {
		pin, err := convert(t.Context(), store, DefaultLimits, archive(t, file("f", text)))
		check(t, err)
		defer pin.Release()
		pins = append(pins, pin)
	}
	pins[1].Release()
	pins[2].Release()
	check(t, store.Collect(func(name string) (bool, error) { return name == pins[1].Name, nil }))
	for i, pin := range pins {
		again, err := store.Pin(pin.Name)
		if gone := errors.Is(err, fs.ErrNotExist); gone != (i == 2) {
			t.Errorf("image %d: %v", i, err)
		}
		if err == nil {
			again.Release()
		}
	}
}

func FuzzAnyAcceptedArchiveGivesAReadableImage(f *testing.F) {
	f.Add(archive(f, file("a/b", "x"), link(tar.TypeSymlink, "c", "../a"), link(tar.TypeLink, "c/d", "a/b")))
	f.Fuzz(func(t *testing.T, input []byte) {
		store := NewStore(t.TempDir())
		pin, err := convert(t.Context(), store, Limits{Bytes: 1 << 20, Entries: 100}, input)
		if err != nil {
			return
		}
		defer pin.Release()
		m := open(t, store.path(pin.Name))
		for queue := []uint64{m.RootNid()}; len(queue) > 0; queue = queue[1:] {
			inode, err := m.Inode(queue[0])
			check(t, err)
			if inode.IsDir() {
				check(t, inode.IterDirents(func(name string, _ uint8, nid uint64) error {
					if name != "." && name != ".." {
						queue = append(queue, nid)
					}
					_, err := inode.Lookup(name)
					return err
				}))
			}
		}
	})
}
