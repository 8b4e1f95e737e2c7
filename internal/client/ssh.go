package client

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"

	"github.com/coder/websocket"
)

// ProxySSH joins in and out to a sandbox's SSH server until either end leaves.
// Sessions start in workdir, if that is set. If the server ends the connection,
// the error says why.
func (c *Client) ProxySSH(ctx context.Context, sandboxID, workdir string, in io.Reader, out io.Writer) error {
	address := c.url + "/hutch/v1/sandboxes/" + url.PathEscape(sandboxID) + "/ssh"
	if workdir != "" {
		address += "?" + url.Values{"workdir": {workdir}}.Encode()
	}
	// The generated client's way out adds the key, and turns a refusal into an *Error.
	socket, _, err := websocket.Dial(ctx, address, &websocket.DialOptions{HTTPClient: &http.Client{Transport: doer(c.Client.Client.Do)}})
	if failed, ok := errors.AsType[*url.Error](err); ok {
		return failed.Err
	} else if err != nil {
		return err
	}
	defer func() { _ = socket.CloseNow() }()

	conn := websocket.NetConn(ctx, socket, websocket.MessageBinary)
	left, ended := make(chan struct{}), make(chan error, 1)
	go func() {
		// After a failed write, the reader finds out why.
		if _, err := io.CopyBuffer(conn, struct{ io.Reader }{in}, make([]byte, 128<<10)); err == nil {
			close(left)
			_ = socket.Close(websocket.StatusNormalClosure, "")
		}
	}()
	go func() {
		_, err := io.CopyBuffer(struct{ io.Writer }{out}, conn, make([]byte, 128<<10))
		ended <- err
	}()
	err = <-ended
	select {
	case <-left:
		return nil
	default:
	}
	if closed, ok := errors.AsType[websocket.CloseError](err); ok && closed.Reason != "" {
		return errors.New(closed.Reason)
	} else if err != nil {
		return fmt.Errorf("the connection to the server was lost: %w", err)
	}
	return nil
}

// RoundTrip makes a doer the transport of an http.Client.
func (d doer) RoundTrip(req *http.Request) (*http.Response, error) { return d(req) }
