package client

import (
	"context"
	"errors"
	"net/http"

	"connectrpc.com/connect"

	"github.com/hutchbox/hutch/internal/guestapi/filesystempb"
)

// Entries lists one directory. An empty name is the working directory.
func (s *Sandbox) Entries(ctx context.Context, dir string) ([]*filesystempb.EntryInfo, error) {
	send := doer(func(req *http.Request) (*http.Response, error) {
		s.route(req)
		return s.client.http.Do(req)
	})
	files := filesystempb.NewFilesystemClient(send, s.client.url, connect.WithReadMaxBytes(maxMessage), connect.WithAcceptCompression("gzip", nil, nil))
	listing, err := files.ListDir(ctx, &filesystempb.ListDirRequest{Path: dir, Depth: 1})
	if connect.CodeOf(err) == connect.CodeResourceExhausted && !connect.IsWireError(err) {
		return nil, errors.New("the directory has too many entries to list; run find or ls on it")
	} else if err != nil {
		return nil, s.explain(ctx, err)
	}
	return listing.GetEntries(), nil
}
