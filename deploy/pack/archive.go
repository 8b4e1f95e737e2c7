package main

import (
	"archive/tar"
	"bytes"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"time"

	"github.com/klauspost/compress/gzip"
)

// file is an entry of an archive. Root owns it, unless owner is set.
type file struct {
	name  string
	mode  fs.FileMode
	owner int
	data  []byte
}

type files []file

// readFiles names each without its folder.
func readFiles(mode fs.FileMode, paths ...string) (all files, err error) {
	for _, source := range paths {
		data, err := os.ReadFile(source)
		if err != nil {
			return nil, err
		}
		all = append(all, file{name: filepath.Base(source), mode: mode, data: data})
	}
	return all, nil
}

func (all files) in(folder string) files {
	moved := slices.Clone(all)
	for i := range moved {
		moved[i].name = path.Join(folder, moved[i].name)
	}
	return moved
}

// tar adds the folders that lead to each file, and sorts all by name. Nothing of
// the builder's machine gets in: no time, owner or umask.
func (all files) tar(prefix string, date time.Time) ([]byte, error) {
	byName := map[string]file{}
	for _, f := range all {
		for dir := path.Dir(f.name); dir != "."; dir = path.Dir(dir) {
			byName[dir] = file{name: dir, mode: fs.ModeDir | 0o755}
		}
	}
	for _, f := range all {
		byName[f.name] = f
	}
	var out bytes.Buffer
	archive := tar.NewWriter(&out)
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		f := byName[name]
		header := &tar.Header{
			Name: prefix + name, Mode: int64(f.mode.Perm()), Size: int64(len(f.data)),
			Uid: f.owner, Gid: f.owner, ModTime: date, Format: tar.FormatGNU,
		}
		if f.mode.IsDir() {
			header.Typeflag, header.Name = tar.TypeDir, header.Name+"/"
		}
		if f.mode&fs.ModeSticky != 0 {
			header.Mode |= 0o1000
		}
		if err := archive.WriteHeader(header); err != nil {
			return nil, err
		}
		if _, err := archive.Write(f.data); err != nil {
			return nil, err
		}
	}
	err := archive.Close()
	return out.Bytes(), err
}

func (all files) tarGz(prefix string, date time.Time) ([]byte, error) {
	plain, err := all.tar(prefix, date)
	if err != nil {
		return nil, err
	}
	return compress(plain)
}

func compress(plain []byte) ([]byte, error) {
	var out bytes.Buffer
	packer := gzip.NewWriter(&out)
	packer.ModTime = time.Unix(0, 0)
	_, err := packer.Write(plain)
	err = errors.Join(err, packer.Close())
	return out.Bytes(), err
}
