package files

import (
	"context"
	"crypto/rand"
	"sync"
	"time"

	"connectrpc.com/connect"

	"github.com/hutchbox/hutch/internal/guest/rpc"
	"github.com/hutchbox/hutch/internal/guestapi/filesystempb"
)

// maxPolled bounds the watchers that clients have made and not removed.
const maxPolled = 256

// polledWatchers belong to no connection, so they last across a pause.
type polledWatchers struct {
	mu   sync.Mutex
	byID map[string]*watcher
}

func (s *service) WatchDir(ctx context.Context, request *filesystempb.WatchDirRequest, stream *connect.ServerStream[filesystempb.WatchDirResponse]) error {
	_, path, err := s.resolve(ctx, request.GetPath())
	if err != nil {
		return err
	}
	w, err := newWatcher(s.defaults.Database, path, request)
	if err != nil {
		return err
	}
	defer w.close()

	err = stream.Send(&filesystempb.WatchDirResponse{Event: &filesystempb.WatchDirResponse_Start{Start: &filesystempb.WatchDirResponse_StartEvent{}}})
	interval := rpc.KeepaliveInterval(ctx)
	keepalive := time.NewTicker(interval)
	defer keepalive.Stop()
	for err == nil {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-keepalive.C:
			err = stream.Send(&filesystempb.WatchDirResponse{Event: &filesystempb.WatchDirResponse_Keepalive{Keepalive: &filesystempb.WatchDirResponse_KeepAlive{}}})
		case <-w.ready:
			var events []*filesystempb.FilesystemEvent
			events, err = w.take()
			for _, event := range events {
				if err := stream.Send(&filesystempb.WatchDirResponse{Event: &filesystempb.WatchDirResponse_Filesystem{Filesystem: event}}); err != nil {
					return err
				}
				keepalive.Reset(interval)
			}
		}
	}
	return err
}

func (s *service) CreateWatcher(ctx context.Context, request *filesystempb.CreateWatcherRequest) (*filesystempb.CreateWatcherResponse, error) {
	_, path, err := s.resolve(ctx, request.GetPath())
	if err != nil {
		return nil, err
	}
	w, err := newWatcher(s.defaults.Database, path, request)
	if err != nil {
		return nil, err
	}
	s.polled.mu.Lock()
	defer s.polled.mu.Unlock()
	if len(s.polled.byID) >= maxPolled {
		w.close()
		return nil, rpc.Errorf(connect.CodeResourceExhausted, "the sandbox has %d watchers; stop one first", maxPolled)
	}
	if s.polled.byID == nil {
		s.polled.byID = map[string]*watcher{}
	}
	id := rand.Text()
	s.polled.byID[id] = w
	return &filesystempb.CreateWatcherResponse{WatcherId: id}, nil
}

func (s *service) GetWatcherEvents(_ context.Context, request *filesystempb.GetWatcherEventsRequest) (*filesystempb.GetWatcherEventsResponse, error) {
	s.polled.mu.Lock()
	w := s.polled.byID[request.GetWatcherId()]
	s.polled.mu.Unlock()
	if w == nil {
		return nil, unknownWatcher(request.GetWatcherId())
	}
	events, err := w.take()
	return &filesystempb.GetWatcherEventsResponse{Events: events}, err
}

func (s *service) RemoveWatcher(_ context.Context, request *filesystempb.RemoveWatcherRequest) (*filesystempb.RemoveWatcherResponse, error) {
	s.polled.mu.Lock()
	w := s.polled.byID[request.GetWatcherId()]
	delete(s.polled.byID, request.GetWatcherId())
	s.polled.mu.Unlock()
	if w == nil {
		return nil, unknownWatcher(request.GetWatcherId())
	}
	w.close()
	return &filesystempb.RemoveWatcherResponse{}, nil
}

func unknownWatcher(id string) error {
	return rpc.Errorf(connect.CodeNotFound, "watcher with id %q not found", id)
}
