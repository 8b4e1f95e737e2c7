// Package layer is the guest's part in building a template: it reports what a
// step changed, replays such a report, and copies files in and out.
package layer

import (
	"archive/tar"
	"bufio"
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"

	"github.com/hutchbox/hutch/internal/guest/account"
	"github.com/hutchbox/hutch/internal/guestapi"
)

const bufferSize = 256 << 10

type service struct {
	defaults *account.Defaults

	// mu lets one call run at a time.
	mu sync.Mutex
	// seen holds the files of the writable layer as they were last reported.
	seen map[string]version
}

// Register adds the build routes to mux.
func Register(mux *http.ServeMux, defaults *account.Defaults) {
	s := &service{defaults: defaults}
	for path, handle := range map[string]handler{
		guestapi.BuildChanges: s.changes, guestapi.BuildApply: s.apply,
		guestapi.BuildCopy: s.copy, guestapi.BuildExport: export,
		guestapi.BuildAccount: s.account, guestapi.BuildWelcome: s.welcome, guestapi.BuildWorkdir: s.workdir,
	} {
		mux.HandleFunc("POST "+path, s.route(handle))
	}
}

type handler func(call guestapi.BuildCall, in *tar.Reader, out io.Writer) error

func (s *service) route(handle handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		s.mu.Lock()
		defer s.mu.Unlock()
		w.Header().Set("Trailer", guestapi.BuildErrorTrailer)
		out := bufio.NewWriterSize(w, bufferSize)
		var call guestapi.BuildCall
		err := json.Unmarshal([]byte(r.URL.Query().Get("call")), &call)
		if err == nil {
			err = handle(call, tar.NewReader(bufio.NewReaderSize(r.Body, bufferSize)), out)
		}
		// Closing on a body that is still arriving could lose the reply.
		_, _ = io.Copy(io.Discard, r.Body)
		err = cmp.Or(err, out.Flush())
		_ = http.NewResponseController(w).Flush()
		if err != nil {
			w.Header().Set(guestapi.BuildErrorTrailer, strconv.QuoteToASCII(err.Error()[:min(len(err.Error()), 500)]))
		}
	}
}

// resolve returns the call's user, and its path made absolute.
func (s *service) resolve(call guestapi.BuildCall) (account.Caller, string, error) {
	caller, err := s.defaults.Caller(call.User)
	if err != nil {
		return caller, "", cmp.Or(errors.Unwrap(err), err)
	}
	path := call.Path
	if !filepath.IsAbs(path) && path != "~" && !strings.HasPrefix(path, "~/") {
		path = filepath.Join(call.Workdir, path)
	}
	return caller, caller.Path(path), nil
}

func (s *service) workdir(call guestapi.BuildCall, _ *tar.Reader, out io.Writer) error {
	caller, dir, err := s.resolve(call)
	if err != nil {
		return err
	}
	if err := caller.MakeDirs(dir); err != nil {
		return err
	}
	_, err = io.WriteString(out, dir)
	return err
}

func (s *service) account(call guestapi.BuildCall, _ *tar.Reader, _ io.Writer) error {
	if _, err := s.defaults.Lookup(call.User); !errors.Is(err, account.ErrUnknown) {
		return err
	}
	name, _, _ := strings.Cut(call.User, ":")
	if err := s.defaults.Add(name); err != nil {
		return err
	}
	_, err := s.defaults.Lookup(call.User)
	return err
}

func (s *service) welcome(call guestapi.BuildCall, _ *tar.Reader, _ io.Writer) error {
	err := errors.Join(
		s.account(call, nil, nil),
		os.MkdirAll("/etc/sudoers.d", 0o755),
		os.WriteFile("/etc/sudoers.d/hutch", []byte("Defaults !fqdn\n"+call.User+" ALL=(ALL:ALL) NOPASSWD: ALL\n"), 0o440),
		os.MkdirAll("/code", 0o755),
		os.Chmod("/code", 0o777),
	)
	return errors.Join(err, filepath.WalkDir("/usr/local", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() {
			return nil //nolint:nilerr // an image need not have /usr/local
		}
		return os.Chmod(path, 0o777)
	}))
}
