package tarcopy

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// tree describes everything beneath dir.
func tree(t testing.TB, dir string) map[string]string {
	t.Helper()
	found := map[string]string{}
	must(t, filepath.Walk(dir, func(name string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		content, _ := os.Readlink(name)
		if info.Mode().IsRegular() {
			data, _ := os.ReadFile(name)
			content = string(data)
		}
		found[strings.TrimPrefix(name, dir)] = fmt.Sprint(info.Mode()&^0o077, " ", content)
		return nil
	}))
	return found
}

func copyTo(source, dest string) error {
	var stream bytes.Buffer
	if err := Pack(&stream, source); err != nil {
		return err
	}
	return Unpack(&stream, dest, Options{})
}

func TestTreesArriveWhole(t *testing.T) {
	source := filepath.Join(t.TempDir(), "src")
	must(t, os.MkdirAll(source+"/sub/empty", 0o755))
	must(t, os.WriteFile(source+"/sub/run.sh", []byte("#!/bin/sh\r\n"), 0o755))
	must(t, os.WriteFile(source+"/with space\nand 日本語", []byte{0, 255}, 0o400))
	must(t, os.WriteFile(source+"/z", nil, 0o644))
	must(t, os.Symlink("sub/run.sh", source+"/link"))
	want := tree(t, source)
	must(t, syscall.Mkfifo(source+"/pipe", 0o600))

	for _, c := range []struct{ suffix, dest, lands string }{
		{"", "", "/src"},
		{"/", "", "/src"},
		{"", "/new/name", "/new/name"},
		{"", "/new/", "/new/src"},
		{"/.", "/new", "/new"},
		{"/.", "", ""},
	} {
		dir := t.TempDir()
		must(t, copyTo(source+c.suffix, dir+c.dest))
		if got := tree(t, dir+c.lands); !maps.Equal(got, want) {
			t.Errorf("%+v: got %q, want %q", c, got, want)
		}
	}
}

func TestAFileTakesTheDestinationsName(t *testing.T) {
	dir := t.TempDir()
	must(t, os.WriteFile(dir+"/a", []byte("new"), 0o644))
	must(t, os.WriteFile(dir+"/b", []byte("old and longer"), 0o644))
	must(t, copyTo(dir+"/a", dir+"/b"))
	if got, _ := os.ReadFile(dir + "/b"); string(got) != "new" {
		t.Errorf("b holds %q", got)
	}
	if err := copyTo(dir+"/missing", dir); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("copying a missing file: %v", err)
	}
}

func stream(headers ...tar.Header) []byte {
	var out bytes.Buffer
	archive := tar.NewWriter(&out)
	for _, header := range headers {
		_ = archive.WriteHeader(&header)
		_, _ = archive.Write(bytes.Repeat([]byte("x"), int(header.Size)))
	}
	_ = archive.Close()
	return out.Bytes()
}

func file(name string) tar.Header {
	return tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o644, Size: 4}
}
func folder(name string) tar.Header {
	return tar.Header{Typeflag: tar.TypeDir, Name: name, Mode: 0o755}
}
func link(name, target string) tar.Header {
	return tar.Header{Typeflag: tar.TypeSymlink, Name: name, Linkname: target}
}

// unpackBesideMarkers unpacks "out" and fails the test if anything else changed.
func unpackBesideMarkers(t testing.TB, data []byte, options Options) error {
	dir := t.TempDir()
	must(t, os.MkdirAll(dir+"/dest/sibling", 0o755))
	must(t, os.WriteFile(dir+"/marker", []byte("mine"), 0o644))
	must(t, os.WriteFile(dir+"/dest/marker", []byte("mine"), 0o644))
	before := tree(t, dir)
	options.Name = "out"
	err := Unpack(bytes.NewReader(data), dir+"/dest", options)
	after := tree(t, dir)
	maps.DeleteFunc(after, func(name, _ string) bool { return strings.HasPrefix(name+"/", "/dest/out/") })
	if !maps.Equal(before, after) {
		t.Errorf("before %q, after %q", before, after)
	}
	return err
}

var hostileStreams = map[string][]byte{
	"another name":        stream(file("marker")),
	"the contents form":   stream(folder("."), file("marker")),
	"a second entry":      stream(file("out"), file("marker")),
	"a sibling":           stream(folder("out"), file("marker")),
	"dots":                stream(folder("out"), file("out/../../marker")),
	"the parent":          stream(folder("out"), folder("out/..")),
	"a top-level link":    stream(link("out", "sibling")),
	"through a link":      stream(folder("out"), link("out/l", "../sibling"), file("out/l/new")),
	"a directory on link": stream(folder("out"), link("out/l", "../sibling"), folder("out/l"), file("out/l/new")),
	"a hard link":         stream(folder("out"), tar.Header{Typeflag: tar.TypeLink, Name: "out/h", Linkname: "marker"}),
	"a pipe":              stream(folder("out"), tar.Header{Typeflag: tar.TypeFifo, Name: "out/p"}),
	"nothing":             nil,
}

func TestAHostileStreamWritesNothingOutsideItsTarget(t *testing.T) {
	for name, data := range hostileStreams {
		t.Run(name, func(t *testing.T) {
			if unpackBesideMarkers(t, data, Options{}) == nil {
				t.Error("accepted")
			}
		})
	}
	// A file replaces a link; it is not written through it.
	must(t, unpackBesideMarkers(t, stream(folder("out"), link("out/l", "../marker"), file("out/l")), Options{}))
}

func FuzzUnpack(f *testing.F) {
	for _, data := range hostileStreams {
		f.Add(data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		_ = unpackBesideMarkers(t, data, Options{MaxBytes: 1 << 20, MaxEntries: 100})
	})
}

func TestARelayPassesOnOnlyTheNameItExpects(t *testing.T) {
	data := stream(folder("out"), file("out/a"))
	checked, err := Expect(bytes.NewReader(data), "out")
	must(t, err)
	if got, _ := io.ReadAll(checked); !bytes.Equal(got, data) {
		t.Error("the stream changed")
	}
	if _, err := Expect(bytes.NewReader(data), "other"); !errors.Is(err, fs.ErrInvalid) {
		t.Errorf("got %v", err)
	}
}

func TestCapsStopAStream(t *testing.T) {
	data := stream(folder("out"), file("out/a"), file("out/b"))
	must(t, unpackBesideMarkers(t, data, Options{MaxBytes: 8, MaxEntries: 3}))
	for _, options := range []Options{{MaxBytes: 7}, {MaxEntries: 2}} {
		if err := unpackBesideMarkers(t, data, options); !errors.Is(err, ErrTooLarge) {
			t.Errorf("%+v: %v", options, err)
		}
	}
}

func TestACutStreamKeepsTheOldFile(t *testing.T) {
	dir := t.TempDir()
	must(t, os.WriteFile(dir+"/out", []byte("old"), 0o644))
	before := tree(t, dir)
	if Unpack(bytes.NewReader(stream(file("out"))[:514]), dir, Options{}) == nil {
		t.Error("accepted")
	}
	if after := tree(t, dir); !maps.Equal(before, after) {
		t.Errorf("before %q, after %q", before, after)
	}
}

func TestSetuidIsDropped(t *testing.T) {
	dir, header := t.TempDir(), file("out")
	header.Mode = 0o6755
	must(t, Unpack(bytes.NewReader(stream(header)), dir, Options{}))
	info, err := os.Stat(dir + "/out")
	must(t, err)
	if info.Mode()&(fs.ModeSetuid|fs.ModeSetgid) != 0 || info.Mode()&0o100 == 0 {
		t.Errorf("mode %v", info.Mode())
	}
}
