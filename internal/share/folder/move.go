package folder

import (
	"errors"

	"golang.org/x/sys/unix"
)

// maxMoveDepth bounds the descriptors and the stack that one move takes.
const maxMoveDepth = 200

// moveEntries stands in for renaming a directory of an overlay's lower layer,
// which the kernel refuses with EXDEV. It makes the new directory and renames
// each entry into it, so a crash leaves every file under one of the two names.
// If an entry cannot be moved it moves the others back.
func (f *Folder) moveEntries(fromDir int, from string, toDir int, to string, depth int) error {
	source, err := f.Child(fromDir, from)
	if err != nil {
		return err
	}
	defer unix.Close(source)
	st, err := hostStat(source, "")
	if err != nil || !Is(&st, unix.S_IFDIR) || depth == maxMoveDepth {
		return unix.EXDEV
	}
	var names []string
	if err := f.Entries(source, func(name string) error { names = append(names, name); return nil }); err != nil {
		return err
	}
	// A rename may replace an empty directory, and no other.
	if err := unix.Unlinkat(toDir, to, unix.AT_REMOVEDIR); err != nil && !errors.Is(err, unix.ENOENT) {
		return err
	}
	if err := unix.Mkdirat(toDir, to, 0o700); err != nil {
		return err
	}
	target, err := f.Child(toDir, to)
	if err != nil {
		return err
	}
	defer unix.Close(target)
	move := func(from, to int, name string) error {
		err := unix.Renameat2(from, name, to, name, unix.RENAME_NOREPLACE)
		if errors.Is(err, unix.EXDEV) {
			return f.moveEntries(from, name, to, name, depth+1)
		}
		return err
	}
	moved := 0
	for err == nil && moved < len(names) {
		if err = move(source, target, names[moved]); err == nil {
			moved++
		}
	}
	if err == nil {
		err = unix.Unlinkat(fromDir, from, unix.AT_REMOVEDIR)
	}
	if err == nil {
		return f.chmod(target, f.hostMode(uint32(st.Mode)&0o7777, true))
	}
	for _, name := range names[:moved] {
		_ = move(target, source, name) // if it stays, so does its directory
	}
	_ = unix.Unlinkat(toDir, to, unix.AT_REMOVEDIR)
	return err
}
