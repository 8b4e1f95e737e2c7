package client

import (
	"context"
	"errors"
	"io"
	"net/http"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/hutchbox/hutch/internal/guestapi/filesystempb"
)

// Two bytes from a guest can decode to hundreds, and the server lists directories
// for MCP. So a listing is bounded in what it becomes, as well as in its length.
const (
	maxListing = 8 << 20
	maxEntries = 100_000
	// maxEntry has room for a path and a link's target, of 4 KiB each.
	maxEntry = 16 << 10
	// maxRefusal bounds the JSON of an error.
	maxRefusal = 64 << 10

	entriesField, metadataField protowire.Number = 1, 11
)

var (
	errTooManyEntries = errors.New("the directory has too many entries to list; run find or ls on it")
	errBadListing     = errors.New("the sandbox's listing is malformed")
)

// Entries lists one directory, without files' metadata. An empty name is the
// working directory.
func (s *Sandbox) Entries(ctx context.Context, dir string) ([]*filesystempb.EntryInfo, error) {
	send := doer(func(req *http.Request) (*http.Response, error) {
		s.route(req)
		resp, err := s.client.http.Do(req)
		if err == nil && resp.StatusCode != http.StatusOK {
			resp.Body = struct {
				io.Reader
				io.Closer
			}{io.LimitReader(resp.Body, maxRefusal), resp.Body}
		}
		return resp, err
	})
	// An Empty keeps the reply's bytes undecoded.
	list := connect.NewClient[filesystempb.ListDirRequest, emptypb.Empty](send, s.client.url+filesystempb.FilesystemListDirProcedure,
		connect.WithReadMaxBytes(maxListing), connect.WithAcceptCompression("gzip", nil, nil))
	listing, err := list.CallUnary(ctx, connect.NewRequest(&filesystempb.ListDirRequest{Path: dir, Depth: 1}))
	if connect.CodeOf(err) == connect.CodeResourceExhausted && !connect.IsWireError(err) {
		return nil, errTooManyEntries
	} else if err != nil {
		return nil, s.explain(ctx, err)
	}
	return decodeEntries(listing.Msg.ProtoReflect().GetUnknown())
}

func decodeEntries(listing []byte) (entries []*filesystempb.EntryInfo, err error) {
	for len(listing) > 0 {
		number, kind, length := protowire.ConsumeField(listing)
		if length < 0 {
			return nil, errBadListing
		}
		if number == entriesField && kind == protowire.BytesType {
			if len(entries) == maxEntries {
				return nil, errTooManyEntries
			}
			_, _, tag := protowire.ConsumeTag(listing)
			encoded, _ := protowire.ConsumeBytes(listing[tag:])
			entry, err := decodeEntry(encoded)
			if err != nil {
				return nil, err
			}
			entries = append(entries, entry)
		}
		listing = listing[length:]
	}
	return entries, nil
}

func decodeEntry(encoded []byte) (*filesystempb.EntryInfo, error) {
	var kept []byte
	for len(encoded) > 0 {
		number, _, length := protowire.ConsumeField(encoded)
		if length < 0 {
			return nil, errBadListing
		}
		if number != metadataField {
			kept = append(kept, encoded[:length]...)
		}
		encoded = encoded[length:]
	}
	entry := &filesystempb.EntryInfo{}
	if len(kept) > maxEntry || proto.Unmarshal(kept, entry) != nil {
		return nil, errBadListing
	}
	return entry, nil
}
