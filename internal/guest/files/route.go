package files

import (
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"strconv"
	"syscall"

	"connectrpc.com/connect"

	"github.com/hutchbox/hutch/internal/guest/account"
)

var (
	errNotAcceptable = errors.New("no acceptable encoding: accept identity or gzip")
	statuses         = map[connect.Code]int{
		connect.CodeInvalidArgument:  http.StatusBadRequest,
		connect.CodeUnauthenticated:  http.StatusUnauthorized,
		connect.CodePermissionDenied: http.StatusForbidden,
		connect.CodeNotFound:         http.StatusNotFound,
	}
)

// route serves a plain HTTP route. A handler that fails must not have written.
func (s *service) route(handle func(http.ResponseWriter, *http.Request, account.Caller) error) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		caller, err := s.defaults.Caller(r.URL.Query().Get("username"))
		if err == nil {
			err = handle(w, r, caller)
		}
		if err == nil {
			return
		}
		// The request's body may still be arriving. Closing on it would reset the
		// connection and could lose the reply, so the host is left to hang up.
		control := http.NewResponseController(w)
		_ = control.EnableFullDuplex()
		status, message := explain(classify(err, connect.CodeInvalidArgument))
		reply(w, status, struct {
			Code    int    `json:"code"`
			Message string `json:"message"`
		}{status, message})
		_ = control.Flush()
		_, _ = io.Copy(io.Discard, r.Body)
	})
}

func explain(err error) (status int, message string) {
	message = err.Error()
	if coded, ok := errors.AsType[*connect.Error](err); ok {
		status, message = statuses[coded.Code()], coded.Message()
	}
	switch {
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT):
		return http.StatusInsufficientStorage, "not enough disk space: " + message
	case errors.Is(err, errNotAcceptable):
		return http.StatusNotAcceptable, message
	case status == 0:
		return http.StatusInternalServerError, message
	}
	return status, message
}

func reply(w http.ResponseWriter, status int, value any) {
	body, _ := json.Marshal(value)
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Content-Length", strconv.Itoa(len(body)))
	w.WriteHeader(status)
	_, _ = w.Write(body)
}
