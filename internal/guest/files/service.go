// Package files serves the file API: the filesystem service, /files and
// archives. It acts as root; the caller's user decides where relative paths begin
// and who owns what is created.
package files

import (
	"context"
	"errors"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"syscall"

	"connectrpc.com/connect"

	"github.com/hutchbox/hutch/internal/guest/account"
	"github.com/hutchbox/hutch/internal/guest/rpc"
	"github.com/hutchbox/hutch/internal/guestapi/filesystempb"
)

// maxListed bounds one listing, which is built in memory.
const maxListed = 100_000

// Register adds the file API to mux.
func Register(mux *http.ServeMux, defaults *account.Defaults) {
	s := &service{defaults: defaults}
	mux.Handle(filesystempb.NewFilesystemHandler(s, rpc.Options()))
	mux.Handle("GET /files", s.route(download))
	mux.Handle("POST /files", s.route(upload))
	mux.Handle("GET /hutch/v1/archive", s.route(packArchive))
	mux.Handle("PUT /hutch/v1/archive", s.route(unpackArchive))
}

type service struct {
	defaults *account.Defaults
	polled   polledWatchers
}

// resolve returns the call's user and the absolute form of path.
func (s *service) resolve(ctx context.Context, path string) (account.Caller, string, error) {
	caller, err := s.defaults.Caller(rpc.Username(ctx))
	return caller, caller.Path(path), err
}

func (s *service) Stat(ctx context.Context, request *filesystempb.StatRequest) (*filesystempb.StatResponse, error) {
	_, path, err := s.resolve(ctx, request.GetPath())
	if err != nil {
		return nil, err
	}
	entry, err := describe(s.defaults.Database, path)
	return &filesystempb.StatResponse{Entry: entry}, classify(err, connect.CodeNotFound)
}

func (s *service) MakeDir(ctx context.Context, request *filesystempb.MakeDirRequest) (*filesystempb.MakeDirResponse, error) {
	caller, path, err := s.resolve(ctx, request.GetPath())
	if err != nil {
		return nil, err
	}
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		return nil, rpc.Errorf(connect.CodeAlreadyExists, "directory already exists: %s", path)
	} else if err == nil {
		return nil, rpc.Errorf(connect.CodeInvalidArgument, "path already exists but it is not a directory: %s", path)
	}
	if err := caller.MakeDirs(path); err != nil {
		return nil, classify(err, connect.CodeInvalidArgument)
	}
	entry, err := describe(s.defaults.Database, path)
	return &filesystempb.MakeDirResponse{Entry: entry}, classify(err, connect.CodeNotFound)
}

func (s *service) Move(ctx context.Context, request *filesystempb.MoveRequest) (*filesystempb.MoveResponse, error) {
	caller, source, err := s.resolve(ctx, request.GetSource())
	if err != nil {
		return nil, err
	}
	destination := caller.Path(request.GetDestination())
	if _, err := os.Lstat(source); err != nil {
		return nil, classify(err, connect.CodeNotFound)
	}
	if err = caller.MakeDirs(filepath.Dir(destination)); err == nil {
		err = os.Rename(source, destination)
	}
	if errors.Is(err, syscall.EXDEV) {
		return nil, rpc.Errorf(connect.CodeInvalidArgument, "%s and %s are on different mounts; run mv to copy between them", source, destination)
	} else if err != nil {
		return nil, classify(err, connect.CodeInvalidArgument)
	}
	entry, err := describe(s.defaults.Database, destination)
	return &filesystempb.MoveResponse{Entry: entry}, classify(err, connect.CodeNotFound)
}

func (s *service) Remove(ctx context.Context, request *filesystempb.RemoveRequest) (*filesystempb.RemoveResponse, error) {
	_, path, err := s.resolve(ctx, request.GetPath())
	if err != nil {
		return nil, err
	}
	if err := os.RemoveAll(path); err != nil && !errors.Is(err, syscall.ENOTDIR) {
		return nil, classify(err, connect.CodeInvalidArgument)
	}
	return &filesystempb.RemoveResponse{}, nil
}

func (s *service) ListDir(ctx context.Context, request *filesystempb.ListDirRequest) (*filesystempb.ListDirResponse, error) {
	_, root, err := s.resolve(ctx, request.GetPath())
	if err != nil {
		return nil, err
	}
	if err := requireDirectory(root); err != nil {
		return nil, err
	}
	reply := &filesystempb.ListDirResponse{}
	var walk func(dir string, depth uint32) error
	walk = func(dir string, depth uint32) error {
		children, err := os.ReadDir(dir)
		if err != nil && dir == root {
			return classify(err, connect.CodeNotFound)
		}
		for _, child := range children {
			if err := ctx.Err(); err != nil {
				return err
			}
			if len(reply.Entries) == maxListed {
				return rpc.Errorf(connect.CodeInvalidArgument, "%s holds more than %d entries at this depth; list a subdirectory or lower the depth", root, maxListed)
			}
			path := filepath.Join(dir, child.Name())
			// What has vanished meanwhile is left out.
			if entry, err := describe(s.defaults.Database, path); err == nil {
				reply.Entries = append(reply.Entries, entry)
			}
			if child.IsDir() && depth > 1 {
				if err := walk(path, depth-1); err != nil {
					return err
				}
			}
		}
		return nil
	}
	return reply, walk(root, request.GetDepth())
}

func requireDirectory(path string) error {
	info, err := os.Stat(path)
	if err == nil && !info.IsDir() {
		return rpc.Errorf(connect.CodeInvalidArgument, "path is not a directory: %s", path)
	}
	return classify(err, connect.CodeNotFound)
}

// classify gives a file system's error its code. A path that runs through a file
// is missing to a reader and invalid to a writer, so the caller chooses notDir.
func classify(err error, notDir connect.Code) error {
	if _, coded := errors.AsType[*connect.Error](err); err == nil || coded {
		return err
	}
	code := connect.CodeInternal
	errno, _ := errors.AsType[syscall.Errno](err)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		code = connect.CodeNotFound
	case errno == syscall.ENOTDIR:
		code = notDir
	case errors.Is(err, fs.ErrPermission), errno == syscall.EROFS:
		code = connect.CodePermissionDenied
	case errors.Is(err, fs.ErrExist), errno == syscall.EISDIR, errno == syscall.EINVAL, errno == syscall.ENAMETOOLONG,
		errno == syscall.ELOOP, errno == syscall.ENXIO, errno == syscall.EBUSY, errno == syscall.ETXTBSY:
		code = connect.CodeInvalidArgument
	}
	return connect.NewError(code, err)
}
