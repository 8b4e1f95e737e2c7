package folder

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
)

var (
	testProc = sync.OnceValues(OpenProc)
	plain    = Attrs{UID: DefaultID, GID: DefaultID, Mode: 0o644}
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newVolume(t *testing.T) string {
	path := filepath.Join(t.TempDir(), "volume")
	check(t, MakeVolume(path))
	return path
}

// open stands for one process that uses the volume.
func open(t *testing.T, path string, limit Amount) *Folder {
	f := must(ManageVolume(must(testProc()), path, limit, 0))
	t.Cleanup(f.Close)
	return f
}

func create(t *testing.T, f *Folder, name string, size int) (handle int, file *File) {
	t.Helper()
	handle, file, err := f.Create(f.root, name, plain, unix.O_RDWR)
	check(t, err)
	t.Cleanup(func() { unix.Close(handle) })
	must(file.WriteAt(make([]byte, size), 0))
	return handle, file
}

func counted(f *Folder) Amount {
	var t tally
	f.recount(&t)
	return t.Used
}

func TestLedgerMatchesTheDiskWhateverTwoUsersDo(t *testing.T) {
	path, limit := newVolume(t), Amount{Bytes: 40 * BlockSize, Files: 12}
	users := []*Folder{open(t, path, limit), open(t, path, limit)}
	random := rand.New(rand.NewPCG(1, 2))
	var files []*File
	full := 0
	for step := range 4000 {
		f := users[random.IntN(2)]
		dir := must(f.Root())
		if sub, err := f.Resolve(fmt.Sprint(random.IntN(4), "/")); err == nil {
			unix.Close(dir)
			dir = sub
		}
		name, other := fmt.Sprint(random.IntN(8)), fmt.Sprint(random.IntN(8))
		handle, err := f.Child(dir, name)
		var made int
		var file *File
		switch op := random.IntN(12); {
		case err != nil && op < 8:
			made, file, err = f.Create(dir, name, plain, unix.O_RDWR)
		case err != nil && op < 11:
			made, err = f.Mkdir(dir, name, plain)
		case err != nil:
			made, err = f.Symlink(dir, name, other)
		case op == 0:
			made, err = f.Link(f.root, other, handle)
		case op == 1:
			err = f.Rename(dir, name, f.root, other, 0)
		case op == 2:
			err = f.Unlink(dir, name, 0)
		case op == 3:
			err = f.Discard(dir, name)
		case op == 4:
			err = f.Truncate(handle, random.Int64N(20*BlockSize))
		case op < 7:
			file, err = f.Open(handle, unix.O_RDWR|unix.O_TRUNC*(op-5))
		case len(files) > 0:
			_, err = files[random.IntN(len(files))].WriteAt(make([]byte, random.IntN(3*BlockSize)), random.Int64N(12*BlockSize))
		}
		if errors.Is(err, unix.ENOSPC) {
			full++
		} else if err == nil && made > 0 {
			unix.Close(made)
		}
		if file != nil {
			files = append(files, file)
		}
		if len(files) > 3 {
			files[0].Close()
			files = files[1:]
		}
		unix.Close(handle)
		unix.Close(dir)
		used := must(f.ledger.read()).Used
		if onDisk := counted(f); used != onDisk || used.Bytes > limit.Bytes || used.Files > limit.Files {
			t.Fatalf("step %d: the ledger has %+v and the disk %+v", step, used, onDisk)
		}
	}
	if full < 20 {
		t.Errorf("the volume was full only %d times", full)
	}
}

func TestDeletedFileCountsUntilItIsClosed(t *testing.T) {
	path, limit := newVolume(t), Amount{Bytes: 4 * BlockSize}
	holder, deleter := open(t, path, limit), open(t, path, limit)
	handle, file := create(t, holder, "a", 3*BlockSize)
	check(t, deleter.Unlink(deleter.root, "a", 0))
	_, second := create(t, deleter, "b", 0)
	defer second.Close()
	if _, err := second.WriteAt(make([]byte, 2*BlockSize), 0); !errors.Is(err, ErrBytes) {
		t.Errorf("with the deleted file still open, a write got %v", err)
	}
	must(file.ReadAt(make([]byte, 3*BlockSize), 0))
	file.Close()
	must(second.WriteAt(make([]byte, 2*BlockSize), 0))
	if st := must(holder.Stat(handle)); st.Blocks != 0 {
		t.Errorf("a handle keeps %d blocks of the deleted file", st.Blocks)
	}
	if _, err := holder.Open(handle, unix.O_RDONLY); !errors.Is(err, unix.ESTALE) {
		t.Errorf("opening the emptied file got %v", err)
	}
}

func TestInterruptedChangeIsRecountedAndNewerLedgerRefused(t *testing.T) {
	path := newVolume(t)
	f := open(t, path, Amount{})
	_, file := create(t, f, "a", 1)
	file.Close()
	f.ledger.write(entry{Version: ledgerVersion, Unsettled: true, Used: Amount{Bytes: 1 << 40}})
	if used := must(f.Used()); used != (Amount{Bytes: BlockSize, Files: 1}) {
		t.Errorf("after a crash it counts %+v", used)
	}
	f.ledger.write(entry{Version: ledgerVersion + 1})
	if _, err := ManageVolume(f.proc, path, Amount{}, 0); !errors.Is(err, ErrNewerFormat) {
		t.Errorf("a newer volume got %v", err)
	}
}

func TestWritesLeaveTheDisksReserve(t *testing.T) {
	path := newVolume(t)
	f := open(t, path, Amount{})
	_, file := create(t, f, "a", 1)
	must(ManageVolume(f.proc, path, Amount{}, 1<<60)).Close()
	if _, err := file.WriteAt([]byte("x"), BlockSize); !errors.Is(err, ErrReserve) {
		t.Errorf("a write into the reserve got %v", err)
	}
	file.Close()
	check(t, f.Unlink(f.root, "a", 0))
}

func TestDirectFileIsCutBackToWhatItCountsFor(t *testing.T) {
	f := open(t, newVolume(t), Amount{})
	handle, file := create(t, f, "db-shm", 1)
	check(t, file.MakeDirect())
	check(t, f.SetAttrs(handle, Attrs{UID: Keep, GID: Keep, Mode: 0o600}))
	must(unix.Pwrite(file.Fd(), []byte("x"), 2*directBytes))
	file.Close()
	if st, used := must(f.Stat(handle)), must(f.Used()); st.Size != directBytes || used.Bytes != directBytes || st.Mode&0o7777 != 0o600 {
		t.Errorf("it has size %d and mode %o, and counts for %d", st.Size, st.Mode, used.Bytes)
	}
}

func TestGuestsModesNeverReachTheHost(t *testing.T) {
	volume, host := newVolume(t), t.TempDir()
	dir := must(os.Open(host))
	defer dir.Close()
	mount := must(OpenHost(must(testProc()), int(dir.Fd())))
	defer mount.Close()
	asked := Attrs{UID: 0, GID: 7, Mode: 0o6055}
	for _, c := range []struct {
		folder *Folder
		path   string
		seen   Attrs
	}{
		{open(t, volume, Amount{}), volume + "/data/a", asked},
		{mount, host + "/a", Attrs{UID: DefaultID, GID: DefaultID, Mode: 0o055}},
	} {
		handle, file, err := c.folder.Create(c.folder.root, "a", asked, unix.O_WRONLY)
		check(t, err)
		file.Close()
		for range 2 {
			if st := must(c.folder.Stat(handle)); AttrsOf(&st) != c.seen {
				t.Errorf("guests see %+v, want %+v", AttrsOf(&st), c.seen)
			}
			if mode := must(os.Stat(c.path)).Mode(); mode&(os.ModeSetuid|os.ModeSetgid) != 0 {
				t.Errorf("%s has mode %v on the host", c.path, mode)
			}
			check(t, c.folder.SetAttrs(handle, asked))
		}
		unix.Close(handle)
	}
}

func TestVolumeOfAnyDepthIsDestroyed(t *testing.T) {
	path := newVolume(t)
	f := open(t, path, Amount{})
	dir := must(f.Root())
	for range countDepth + 200 {
		child := must(f.Mkdir(dir, "deeper", plain))
		unix.Close(dir)
		dir = child
	}
	unix.Close(dir)
	check(t, f.Discard(f.root, "deeper"))
	if used := must(f.Used()); used != (Amount{}) {
		t.Errorf("the emptied volume counts %+v", used)
	}
	check(t, DestroyVolume(f.proc, path))
	if _, err := os.Stat(path); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("the volume is still there: %v", err)
	}
}
