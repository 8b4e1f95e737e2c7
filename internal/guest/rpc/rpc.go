// Package rpc holds what the guest's process and file services have in common.
package rpc

import (
	"context"
	"fmt"
	"net/http"
	"strconv"
	"time"

	"connectrpc.com/connect"
)

// maxMessage bounds a request, of which input for a command is the largest.
const maxMessage = 32 << 20

// Options configures a service. Replies are not compressed: the link is local,
// and a compressor would cost every sandbox a megabyte.
func Options() connect.HandlerOption {
	return connect.WithHandlerOptions(connect.WithReadMaxBytes(maxMessage), connect.WithCompressMinBytes(1<<31-1))
}

// Errorf returns an error that the caller sees with code.
func Errorf(code connect.Code, format string, args ...any) *connect.Error {
	return connect.NewError(code, fmt.Errorf(format, args...))
}

// Username returns the user that a call names, or "" for the default.
func Username(ctx context.Context) string {
	name, _, _ := (&http.Request{Header: header(ctx)}).BasicAuth()
	return name
}

// KeepaliveInterval returns how long a call's stream may stay silent.
func KeepaliveInterval(ctx context.Context) time.Duration {
	seconds, err := strconv.ParseUint(header(ctx).Get("Keepalive-Ping-Interval"), 10, 31)
	if err != nil || seconds == 0 {
		seconds = 90
	}
	return time.Duration(seconds) * time.Second
}

func header(ctx context.Context) http.Header {
	if call, ok := connect.CallInfoForHandlerContext(ctx); ok {
		return call.RequestHeader()
	}
	return nil
}
