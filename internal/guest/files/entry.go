package files

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/hutchbox/hutch/internal/guest/account"
	"github.com/hutchbox/hutch/internal/guestapi/filesystempb"
)

// describe returns the entry for an absolute path.
func describe(accounts *account.Database, path string) (*filesystempb.EntryInfo, error) {
	info, err := os.Lstat(path)
	if err != nil {
		return nil, err
	}
	entry := &filesystempb.EntryInfo{
		Name: text(filepath.Base(path)), Path: text(path), Size: info.Size(), Permissions: info.Mode().String(),
	}
	// A time outside the years 1 to 9999 would fail the whole reply.
	if modified := timestamppb.New(info.ModTime()); modified.IsValid() {
		entry.ModifiedTime = modified
	}
	if stat, ok := info.Sys().(*syscall.Stat_t); ok {
		owner, group := accounts.Names(stat.Uid, stat.Gid)
		entry.Owner, entry.Group = text(owner), text(group)
	}
	if info.Mode().Type() == fs.ModeSymlink {
		target, err := filepath.EvalSymlinks(path)
		if err != nil {
			target, _ = os.Readlink(path)
		}
		entry.IsSymlink, entry.SymlinkTarget = true, new(text(target))
		if followed, err := os.Stat(path); err == nil {
			info = followed
		}
	}
	entry.Mode = uint32(info.Mode().Perm())
	switch info.Mode().Type() {
	case 0:
		entry.Type = filesystempb.FileType_FILE_TYPE_FILE
	case fs.ModeDir:
		entry.Type = filesystempb.FileType_FILE_TYPE_DIRECTORY
	case fs.ModeSymlink:
		entry.Type = filesystempb.FileType_FILE_TYPE_SYMLINK
	}
	entry.Metadata = readMetadata(path)
	return entry, nil
}

// text makes a name fit for a reply, which may hold only valid UTF-8.
func text(name string) string { return strings.ToValidUTF8(name, "\uFFFD") }
