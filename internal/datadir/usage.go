package datadir

import (
	"io/fs"
	"path/filepath"
	"syscall"
)

// Usage is what the directory takes on disk, in bytes.
type Usage struct {
	Parts []PartUsage
	Free  int64
}

// PartUsage is what one part of the directory takes.
type PartUsage struct {
	Name  string
	Bytes int64
}

// Usage measures the directory. Files that come and go meanwhile are passed over.
func (d Dir) Usage() (Usage, error) {
	var disk syscall.Statfs_t
	if err := syscall.Statfs(string(d), &disk); err != nil {
		return Usage{}, err
	}
	u := Usage{Free: int64(disk.Bavail) * int64(disk.Bsize)} //nolint:unconvert // the types differ between systems
	database := PartUsage{Name: "database", Bytes: occupied(d.Database()) + occupied(d.Database()+"-wal")}
	u.Parts = append(u.Parts, database)
	for _, dir := range []string{d.Images(), d.Saves(), d.Volumes(), d.Work(), d.Cache(), d.Runtimes(), d.Live(), d.Runs()} {
		u.Parts = append(u.Parts, PartUsage{Name: filepath.Base(dir), Bytes: occupied(dir)})
	}
	return u, nil
}

// occupied counts the blocks under root, those of a hard-linked file once.
func occupied(root string) (total int64) {
	linked := map[uint64]bool{}
	_ = filepath.WalkDir(root, func(_ string, entry fs.DirEntry, err error) error {
		if err != nil {
			return nil //nolint:nilerr // it has gone
		}
		info, err := entry.Info()
		if err != nil {
			return nil //nolint:nilerr // it has gone
		}
		stat := info.Sys().(*syscall.Stat_t)
		if !linked[stat.Ino] {
			total += stat.Blocks * 512
		}
		if stat.Nlink > 1 && !info.IsDir() {
			linked[stat.Ino] = true
		}
		return nil
	})
	return total
}
