package files

import (
	"cmp"
	"compress/gzip"
	"errors"
	"io"
	"io/fs"
	"mime"
	"mime/multipart"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"

	"connectrpc.com/connect"

	"github.com/hutchbox/hutch/internal/guest/account"
	"github.com/hutchbox/hutch/internal/guest/rpc"
)

const (
	// copySize is large because each system call is dear.
	copySize = 256 << 10
	// maxParts bounds the files in one request, whose reply is built in memory.
	maxParts = 100_000
)

var (
	copyBuffers = sync.Pool{New: func() any { return new([copySize]byte) }}
	// formEscapes undoes what browsers and fetch do to a part's filename.
	formEscapes = strings.NewReplacer("%22", `"`, "%0D", "\r", "%0A", "\n")
)

// written is an uploaded file in the reply.
type written struct {
	Name     string            `json:"name"`
	Path     string            `json:"path"`
	Type     string            `json:"type"`
	Metadata map[string]string `json:"metadata,omitempty"`
}

func upload(w http.ResponseWriter, r *http.Request, caller account.Caller) error {
	metadata, err := parseMetadata(r.Header)
	if err != nil {
		return err
	}
	var body io.Reader = r.Body
	switch encoding := strings.ToLower(r.Header.Get("Content-Encoding")); encoding {
	case "", "identity":
	case "gzip":
		if body, err = gzip.NewReader(body); err != nil {
			return badBody(err)
		}
	default:
		return rpc.Errorf(connect.CodeInvalidArgument, "Content-Encoding %q is not supported; use gzip or none", encoding)
	}

	files, seen := []written{}, map[string]bool{}
	save := func(name string, content io.Reader) error {
		path := caller.Path(name)
		switch {
		case name == "":
			return rpc.Errorf(connect.CodeInvalidArgument, "the upload names no path; give the path parameter")
		case seen[path]:
			return rpc.Errorf(connect.CodeInvalidArgument, "the upload names the path '%s' twice", path)
		case len(files) == maxParts:
			return rpc.Errorf(connect.CodeInvalidArgument, "one upload may hold %d files", maxParts)
		}
		seen[path] = true
		files = append(files, written{filepath.Base(path), path, "file", metadata})
		return writeFile(caller.User, path, content, metadata)
	}

	path := r.URL.Query().Get("path")
	switch kind, parameters, _ := mime.ParseMediaType(r.Header.Get("Content-Type")); kind {
	case "application/octet-stream":
		err = save(path, body)
	case "multipart/form-data":
		err = eachFile(multipart.NewReader(body, parameters["boundary"]), func(filename string, content io.Reader) error {
			return save(cmp.Or(path, filename), content)
		})
	default:
		err = rpc.Errorf(connect.CodeInvalidArgument, "Content-Type %q is not supported; use multipart/form-data or application/octet-stream", kind)
	}
	if err == nil {
		reply(w, http.StatusOK, files)
	}
	return err
}

// eachFile visits the parts named "file".
func eachFile(parts *multipart.Reader, visit func(filename string, content io.Reader) error) error {
	for {
		part, err := parts.NextRawPart()
		if err == io.EOF { //nolint:errorlint // A body that is merely cut off wraps io.EOF too.
			return nil
		} else if err != nil {
			return badBody(err)
		}
		// Part.FileName would drop the directories.
		_, parameters, err := mime.ParseMediaType(part.Header.Get("Content-Disposition"))
		if err != nil {
			return badBody(err)
		}
		if parameters["name"] == "file" {
			if err := visit(formEscapes.Replace(parameters["filename"]), part); err != nil {
				return err
			}
		}
	}
}

// writeFile truncates in place, as programs that hold the file open expect. A
// file that it created is removed again if the upload fails.
func writeFile(user account.User, path string, content io.Reader, metadata map[string]string) (err error) {
	file, info, err := openRegular(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL)
	if errors.Is(err, fs.ErrNotExist) {
		if err = user.MakeDirs(filepath.Dir(path)); err == nil {
			file, info, err = openRegular(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL)
		}
	}
	created := err == nil
	if errors.Is(err, fs.ErrExist) {
		file, info, err = openRegular(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC)
	}
	if err != nil {
		return err
	}
	defer func() {
		if closeErr := file.Close(); err == nil {
			err = closeErr
		}
		if err != nil && created {
			_ = os.Remove(path)
		}
	}()

	if stat, ok := info.Sys().(*syscall.Stat_t); created || !ok || stat.Uid != user.UID || stat.Gid != user.GID {
		if err := account.IgnoreFixedOwner(file.Chown(int(user.UID), int(user.GID))); err != nil {
			return err
		}
	}
	if err := fill(file, content); err != nil {
		return err
	}
	return writeMetadata(path, metadata, created)
}

// fill copies content in whole buffers, however finely it arrives.
func fill(file *os.File, content io.Reader) error {
	buffer := copyBuffers.Get().(*[copySize]byte)
	defer copyBuffers.Put(buffer)
	for {
		var readErr error
		size := 0
		for n := 0; readErr == nil && size < copySize; size += n {
			n, readErr = content.Read(buffer[size:])
		}
		if size > 0 {
			if _, err := file.Write(buffer[:size]); err != nil {
				return err
			}
		}
		if readErr == io.EOF {
			return nil
		} else if readErr != nil {
			return badBody(readErr)
		}
	}
}

func badBody(err error) error {
	return rpc.Errorf(connect.CodeInvalidArgument, "the upload is malformed or cut off: %w", err)
}
