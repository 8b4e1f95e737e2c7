package files

import (
	"errors"
	"io"
	"net/http"
	"strconv"
	"strings"
	"syscall"

	"connectrpc.com/connect"

	"github.com/hutchbox/hutch/internal/guest/account"
	"github.com/hutchbox/hutch/internal/tarcopy"
)

// errorTrailer explains an archive that failed after its first byte.
const errorTrailer = "Hutch-Error"

func packArchive(w http.ResponseWriter, r *http.Request, caller account.Caller) error {
	out := &archiveWriter{w: w}
	err := tarcopy.Pack(out, archivePath(r, caller))
	if err != nil && out.begun {
		w.Header().Set(errorTrailer, strings.Trim(strconv.QuoteToASCII(err.Error()), `"`))
		return nil
	}
	return classify(err, connect.CodeNotFound)
}

type archiveWriter struct {
	w     http.ResponseWriter
	begun bool
}

func (a *archiveWriter) Write(p []byte) (int, error) {
	if !a.begun {
		a.begun = true
		a.w.Header().Set("Content-Type", "application/x-tar")
		a.w.Header().Set("Trailer", errorTrailer)
	}
	return a.w.Write(p)
}

func unpackArchive(w http.ResponseWriter, r *http.Request, caller account.Caller) error {
	owner := &tarcopy.Owner{UID: int(caller.UID), GID: int(caller.GID)}
	if err := tarcopy.Unpack(r.Body, archivePath(r, caller), tarcopy.Options{Owner: owner}); err != nil {
		if _, fromKernel := errors.AsType[syscall.Errno](err); !fromKernel {
			return connect.NewError(connect.CodeInvalidArgument, err)
		}
		return err
	}
	_, _ = io.Copy(io.Discard, r.Body)
	w.WriteHeader(http.StatusNoContent)
	return nil
}

// archivePath keeps the endings that tell tarcopy what a directory stands for.
func archivePath(r *http.Request, caller account.Caller) string {
	given := r.URL.Query().Get("path")
	path := caller.Path(given)
	switch {
	case given == "." || strings.HasSuffix(given, "/."):
		return strings.TrimSuffix(path, "/") + "/."
	case strings.HasSuffix(given, "/"):
		return strings.TrimSuffix(path, "/") + "/"
	}
	return path
}
