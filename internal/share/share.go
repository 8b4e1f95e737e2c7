// Package share carries volumes and host mounts from the server to a machine's
// file server, as descriptors. Each is the top of a mount of its own that is
// attached nowhere, so nothing above the directory can be reached through it,
// and the host's kernel enforces read-only, nosuid and nodev.
//
// The server calls Open, the keeper Complete, and the file server serves the
// result with package sharefs.
package share

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/share/folder"
)

// Share is sandbox.Share, which the keeper and the file server do not import.
type Share struct {
	Name, Source       string
	ReadOnly           bool
	MaxBytes, MaxFiles int64
	Layer              string
	Masks              []string
}

// Entry is one share in a manifest, which is a JSON list of them. Keepers of
// earlier builds read it, so its fields only grow.
type Entry struct {
	Name     string `json:"name"`
	Source   string `json:"source"`
	ReadOnly bool   `json:"readOnly,omitempty"`
	// Volume says that Source is laid out as package folder describes.
	Volume   bool  `json:"volume,omitempty"`
	MaxBytes int64 `json:"maxBytes,omitempty"`
	MaxFiles int64 `json:"maxFiles,omitempty"`
	// Layer and Masks make it an overlay, as sandbox.Share describes.
	Layer string   `json:"layer,omitempty"`
	Masks []string `json:"masks,omitempty"`
	// Opened says that Open returned a file for each of its parts.
	Opened bool `json:"opened,omitempty"`
}

// Parse reads a manifest. An empty one lists nothing.
func Parse(manifest json.RawMessage) (entries []Entry, err error) {
	if len(manifest) > 0 {
		err = json.Unmarshal(manifest, &entries)
	}
	return entries, err
}

// Open prepares shares for a keeper that runs as the host's uid and gid. A
// share with a cap is a volume. The caller closes the files, of which there are
// none unless it is root: any other user leaves the opening to Complete.
func Open(shares []Share, uid, gid int) (manifest json.RawMessage, files []*os.File, err error) {
	entries := make([]Entry, len(shares))
	for i, s := range shares {
		e := Entry{
			Name: s.Name, Source: s.Source, ReadOnly: s.ReadOnly,
			Volume: s.MaxBytes > 0 || s.MaxFiles > 0, MaxBytes: s.MaxBytes, MaxFiles: s.MaxFiles,
			Layer: s.Layer, Masks: s.Masks,
		}
		if uid != os.Geteuid() && e.isOverlay() {
			layers, err := openLayersAsRoot(e, uid, gid)
			if err != nil {
				closeAll(files)
				return nil, nil, err
			}
			files, e.Opened = append(files, layers...), true
		} else if uid != os.Geteuid() {
			file, err := openAsRoot(e, uid, gid)
			if err != nil {
				closeAll(files)
				return nil, nil, err
			}
			if e.Opened = file != nil; e.Opened {
				files = append(files, file)
			}
		}
		entries[i] = e
	}
	manifest, err = json.Marshal(entries)
	return manifest, files, err
}

// Complete returns one new file for each share in the manifest, given the
// files that Open returned. The caller must have a mount namespace of its own
// in which it may mount, and closes both lists.
func Complete(manifest json.RawMessage, opened []*os.File) (files []*os.File, err error) {
	entries, err := Parse(manifest)
	if err != nil {
		return nil, fmt.Errorf("reading the list of shares: %w", err)
	}
	for _, e := range entries {
		file, err := complete(e, &opened)
		if err != nil {
			closeAll(files)
			return nil, fmt.Errorf("opening %s: %w", e.Source, err)
		}
		files = append(files, file)
	}
	return files, nil
}

// complete opens one share, taking from opened what Open returned for it.
func complete(e Entry, opened *[]*os.File) (_ *os.File, err error) {
	var parts []*os.File
	for _, part := range e.parts() {
		var fd int
		switch {
		case !e.Opened:
			fd, err = detach(part, unix.MountAttr{})
		case len(*opened) == 0:
			err = errors.New("its descriptor is missing")
		default:
			fd, err = unix.FcntlInt((*opened)[0].Fd(), unix.F_DUPFD_CLOEXEC, 0)
			*opened = (*opened)[1:]
		}
		if err != nil {
			closeAll(parts)
			return nil, err
		}
		parts = append(parts, os.NewFile(uintptr(fd), part.Source))
	}
	if !e.isOverlay() {
		return parts[0], nil
	}
	defer closeAll(parts)
	fd, err := stack(parts, e.Layer != "")
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), e.Source), nil
}

func closeAll(files []*os.File) {
	for _, file := range files {
		_ = file.Close()
	}
}

// openDir refuses a path that has gained a link since it was approved.
func openDir(path string) (int, error) {
	return unix.Openat2(unix.AT_FDCWD, path, &unix.OpenHow{
		Flags:   unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC,
		Resolve: unix.RESOLVE_NO_SYMLINKS,
	})
}

// detach returns a new mount of e's directory, with attr on top of the usual.
func detach(e Entry, attr unix.MountAttr) (int, error) {
	dir, err := openDir(e.Source)
	if err != nil {
		return -1, err
	}
	defer unix.Close(dir)
	return detachDir(dir, e.ReadOnly, attr)
}

func detachDir(dir int, readOnly bool, attr unix.MountAttr) (int, error) {
	// Mounts beneath it come along, so that what they cover stays covered.
	mount, err := unix.OpenTree(dir, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE|unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return -1, err
	}
	usual := unix.MountAttr{Attr_set: unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV, Propagation: unix.MS_PRIVATE}
	if readOnly {
		usual.Attr_set |= unix.MOUNT_ATTR_RDONLY
	}
	err = unix.MountSetattr(mount, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &usual)
	if err == nil && attr.Attr_set != 0 {
		err = unix.MountSetattr(mount, "", unix.AT_EMPTY_PATH, &attr)
	}
	if err != nil {
		unix.Close(mount)
		return -1, err
	}
	return mount, nil
}

// openAsRoot returns nil if the keeper must try, because this root may not mount.
func openAsRoot(e Entry, uid, gid int) (*os.File, error) {
	dir, err := openDir(e.Source)
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ELOOP) || errors.Is(err, unix.ENOTDIR) {
		return nil, fault.New(fault.Conflict, "a mounted directory was moved or deleted while the sandbox was starting; try again")
	} else if err != nil {
		return nil, fmt.Errorf("opening %s: %w", e.Source, err)
	}
	source := os.NewFile(uintptr(dir), e.Source)
	var mount int
	if e.Volume {
		if err = folder.GiveVolume(e.Source, uid, gid); err == nil {
			mount, err = detachDir(dir, e.ReadOnly, unix.MountAttr{})
		}
		if errors.Is(err, unix.EPERM) {
			return source, nil // the keeper cannot reach it by its path
		}
	} else {
		mount, err = detachAsOwner(dir, e, uid, gid)
	}
	_ = source.Close()
	switch {
	case errors.Is(err, unix.EPERM) && e.ReadOnly:
		return nil, nil
	case err != nil:
		return nil, fmt.Errorf("opening %s: %w", e.Source, err)
	}
	return os.NewFile(uintptr(mount), e.Source), nil
}
