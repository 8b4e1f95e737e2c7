package volume

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"mime"
	"net/http"
	"path"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/share/folder"
)

const (
	uploadChunk  = 256 << 10
	maxPatchBody = 4 << 10
)

var (
	newFile = folder.Attrs{UID: folder.DefaultID, GID: folder.DefaultID, Mode: 0o644}
	newDir  = folder.Attrs{UID: folder.DefaultID, GID: folder.DefaultID, Mode: 0o755}
)

// parent returns a handle of the directory that holds the call's path, and the
// path's last name, which is "." for the top. Links on the way are followed
// within the volume.
func (c *call) parent() (dir int, name string, err error) {
	if c.path == "/" {
		dir, err = c.volume.Root()
		return dir, ".", err
	}
	dir, err = c.volume.Resolve(path.Dir(c.path) + "/")
	return dir, path.Base(c.path), err
}

// entry returns a handle of the call's path itself, even if that is a link.
func (c *call) entry() (int, error) {
	dir, name, err := c.parent()
	if err != nil {
		return -1, err
	}
	defer unix.Close(dir)
	return c.volume.Child(dir, name)
}

func (c *call) reply(status, handle int) error {
	stat, err := c.describe(handle, c.path)
	if err == nil {
		writeJSON(c.w, status, stat)
	}
	return err
}

func (c *call) info() error {
	handle, err := c.entry()
	if err != nil {
		return err
	}
	defer unix.Close(handle)
	return c.reply(http.StatusOK, handle)
}

func (c *call) readFile() error {
	file, err := c.openFile()
	for tries := 16; errors.Is(err, unix.ESTALE) && tries > 0; tries-- {
		file, err = c.openFile() // it was replaced just then
	}
	if err != nil {
		return err
	}
	defer file.Close()
	st, err := c.volume.Stat(file.Fd())
	if err != nil {
		return err
	}
	c.w.Header().Set("Content-Type", "application/octet-stream")
	c.w.Header().Set("Content-Disposition", mime.FormatMediaType("attachment", map[string]string{"filename": path.Base(c.path)}))
	download := patientFile{file, http.NewResponseController(c.w)}
	http.ServeContent(c.w, c.r, "", time.Time{}, io.NewSectionReader(download, 0, int64(st.Size)))
	return nil
}

func (c *call) openFile() (*folder.File, error) {
	handle, err := c.volume.Resolve(c.path)
	if err != nil {
		return nil, err
	}
	defer unix.Close(handle)
	if st, err := c.volume.Stat(handle); err != nil {
		return nil, err
	} else if !folder.Is(&st, unix.S_IFREG) {
		return nil, invalid("%.256q is not a regular file", c.path)
	}
	return c.volume.Open(handle, unix.O_RDONLY)
}

// patientFile gives the caller stallWait to take each piece that is read.
type patientFile struct {
	*folder.File
	response *http.ResponseController
}

func (f patientFile) ReadAt(p []byte, offset int64) (int, error) {
	_ = f.response.SetWriteDeadline(time.Now().Add(stallWait))
	return f.File.ReadAt(p, offset)
}

func (c *call) writeFile() error {
	attrs, force, err := c.writeOptions()
	if err != nil {
		return err
	}
	if c.r.ContentLength > c.limit.Bytes {
		return folder.ErrBytes
	}
	dir, name, err := c.parent()
	if err != nil {
		return c.noParent(err, "make it first")
	}
	defer unix.Close(dir)
	defaults, err := c.replaced(dir, name, force)
	if err != nil {
		return err
	}
	upload, err := c.volume.NewUpload(attrs.Over(defaults))
	if err != nil {
		return err
	}
	defer upload.Close()
	if err := c.receive(upload); err != nil {
		return err
	}
	flags := uint(unix.RENAME_NOREPLACE)
	if force {
		flags = 0
	}
	if err := upload.Publish(dir, name, flags); err != nil {
		return err
	}
	return c.reply(http.StatusCreated, upload.Fd())
}

func (c *call) noParent(err error, fix string) error {
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) {
		return fault.New(fault.NotFound, "directory %.256q was not found; %s", path.Dir(c.path), fix)
	}
	return err
}

// replaced refuses, before any byte is taken, an upload that cannot end well.
// It returns the attributes of the file that the upload will replace.
func (c *call) replaced(dir int, name string, force bool) (folder.Attrs, error) {
	handle, err := c.volume.Child(dir, name)
	if errors.Is(err, unix.ENOENT) {
		return newFile, nil
	} else if err != nil {
		return newFile, err
	}
	defer unix.Close(handle)
	switch st, err := c.volume.Stat(handle); {
	case err != nil:
		return newFile, err
	case folder.Is(&st, unix.S_IFDIR):
		return newFile, unix.EISDIR
	case !force:
		return newFile, unix.EEXIST
	case folder.Is(&st, unix.S_IFREG):
		attrs := folder.AttrsOf(&st)
		attrs.Mode &= 0o777 // as a write clears setuid
		return attrs, nil
	}
	return newFile, nil
}

func (c *call) receive(upload *folder.Upload) error {
	response := http.NewResponseController(c.w)
	defer func() { _ = response.SetReadDeadline(time.Time{}) }()
	buf := make([]byte, uploadChunk)
	for offset := int64(0); ; {
		_ = response.SetReadDeadline(time.Now().Add(stallWait))
		n, readErr := c.r.Body.Read(buf)
		if n > 0 {
			if _, err := upload.WriteAt(buf[:n], offset); err != nil {
				return err
			}
			offset += int64(n)
		}
		if errors.Is(readErr, io.EOF) {
			return nil
		} else if readErr != nil {
			return invalid("the upload broke off after %d bytes, so nothing was changed; send it again", offset)
		}
	}
}

func (c *call) makeDir() error {
	attrs, force, err := c.writeOptions()
	if err != nil {
		return err
	}
	var handle int
	if force {
		handle, err = c.makeDirs(attrs.Over(newDir))
	} else {
		dir, name, parentErr := c.parent()
		if parentErr != nil {
			return c.noParent(parentErr, "set force to make it too")
		}
		defer unix.Close(dir)
		handle, err = c.makeOneDir(dir, name, attrs.Over(newDir))
	}
	if err != nil {
		return err
	}
	defer unix.Close(handle)
	return c.reply(http.StatusCreated, handle)
}

func (c *call) makeOneDir(dir int, name string, attrs folder.Attrs) (int, error) {
	handle, err := c.volume.Mkdir(dir, name, attrs)
	if err != nil {
		return -1, err
	}
	if err := errors.Join(c.volume.Sync(handle), c.volume.Sync(dir)); err != nil {
		unix.Close(handle)
		return -1, err
	}
	return handle, nil
}

func (c *call) makeDirs(attrs folder.Attrs) (int, error) {
	dir, err := c.volume.Root()
	reached := ""
	for name := range strings.FieldsFuncSeq(c.path, func(r rune) bool { return r == '/' }) {
		if err != nil {
			break
		}
		reached += "/" + name
		parent := dir
		if dir, err = c.makeOneDir(parent, name, attrs); errors.Is(err, unix.EEXIST) {
			if dir, err = c.volume.Resolve(reached + "/"); errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ENOENT) {
				err = fault.New(fault.Conflict, "%.256q exists and is not a directory", reached)
			}
		}
		unix.Close(parent)
	}
	return dir, err
}

func (c *call) update() error {
	_ = http.NewResponseController(c.w).SetReadDeadline(time.Now().Add(stallWait))
	text, err := io.ReadAll(io.LimitReader(c.r.Body, maxPatchBody+1))
	var body struct{ UID, GID, Mode json.Number }
	decoder := json.NewDecoder(bytes.NewReader(bytes.TrimPrefix(text, []byte("\ufeff"))))
	decoder.DisallowUnknownFields()
	if err != nil || len(text) > maxPatchBody || decoder.Decode(&body) != nil || decoder.More() {
		return invalid(`the body must be a JSON object of at most 4 KiB with any of uid, gid and mode, such as {"mode": 420}`)
	}
	attrs, err := parseAttrs(string(body.UID), string(body.GID), string(body.Mode))
	if err != nil {
		return err
	}
	handle, err := c.entry()
	if err != nil {
		return err
	}
	defer unix.Close(handle)
	if st, err := c.volume.Stat(handle); err != nil {
		return err
	} else if !folder.Is(&st, unix.S_IFREG) && !folder.Is(&st, unix.S_IFDIR) {
		return invalid("%.256q has no owner or mode of its own; only files and directories do", c.path)
	}
	if err := c.volume.SetAttrs(handle, attrs); err != nil {
		return err
	}
	if err := c.volume.Sync(handle); err != nil {
		return err
	}
	return c.reply(http.StatusOK, handle)
}

func (c *call) remove() error {
	if c.path == "/" {
		return invalid("the top of a volume cannot be removed; remove what is in it, or delete the volume")
	}
	dir, name, err := c.parent()
	if err != nil {
		return err
	}
	defer unix.Close(dir)
	if err := c.volume.Discard(dir, name); err != nil {
		return err
	}
	// Until the removal is durable, a loss of power could bring back emptied files.
	if err := c.volume.Sync(dir); err != nil {
		return err
	}
	c.volume.Sweep()
	c.w.WriteHeader(http.StatusNoContent)
	return nil
}

func (c *call) writeOptions() (attrs folder.Attrs, force bool, err error) {
	if c.query.Has("force") {
		if force, err = strconv.ParseBool(c.query.Get("force")); err != nil {
			return attrs, false, invalid("force must be true or false")
		}
	}
	attrs, err = parseAttrs(c.query.Get("uid"), c.query.Get("gid"), c.query.Get("mode"))
	return attrs, force, err
}

// parseAttrs reads decimal numbers. An empty one is folder.Keep.
func parseAttrs(uid, gid, mode string) (folder.Attrs, error) {
	attrs := folder.Unchanged
	for _, field := range []struct {
		text, rule string
		most       uint32
		into       *uint32
	}{
		{uid, "uid must be a number from 0 to 4294967294", folder.Keep - 1, &attrs.UID},
		{gid, "gid must be a number from 0 to 4294967294", folder.Keep - 1, &attrs.GID},
		{mode, "mode must be a decimal number from 0 to 4095, with no leading zero; octal 0644 is 420", 0o7777, &attrs.Mode},
	} {
		if field.text == "" {
			continue
		}
		n, err := strconv.ParseUint(field.text, 10, 32)
		if err != nil || uint32(n) > field.most || len(field.text) > 1 && field.text[0] == '0' {
			return attrs, invalid("%s", field.rule)
		}
		*field.into = uint32(n)
	}
	return attrs, nil
}
