package egress_test

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/hutchbox/hutch/internal/egress"
	"github.com/hutchbox/hutch/internal/netpolicy"
)

type text = wrapperspb.StringValue

// chat answers each message with itself and the caller's credential, and ends
// with a status and a trailer.
func chat(_ context.Context, stream *connect.BidiStream[text, text]) error {
	for {
		heard, err := stream.Receive()
		if errors.Is(err, io.EOF) {
			stream.ResponseTrailer().Set("Farewell", "bye")
			return connect.NewError(connect.CodeAborted, errors.New("that is all"))
		}
		if err == nil {
			err = stream.Send(wrapperspb.String(heard.Value + stream.RequestHeader().Get("Authorization") + "."))
		}
		if err != nil {
			return err
		}
	}
}

func TestGRPCSurvivesInspection(t *testing.T) {
	const method = "/test.Chat/Talk"
	for credential, spec := range map[string]netpolicy.Spec{
		"": only("a.test"),
		"Bearer " + strings.Repeat("*", len(marker)): withCredentials(only("a.test"), "KEY@a.test as bearer"),
	} {
		w := newWorld(t, egress.Settings{})
		w.name("a.test", addrA)
		server := w.web(addrA, connect.NewBidiStreamHandler(method, chat).ServeHTTP)
		box := w.box(spec)
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()

		stream := connect.NewClient[text, text](box.http2, "https://a.test"+method, connect.WithGRPC()).CallBidiStream(ctx)
		for _, message := range []string{"one", strings.Repeat("large", 500_000)} {
			if err := stream.Send(wrapperspb.String(message)); err != nil {
				t.Fatal(err)
			}
			if got, err := stream.Receive(); err != nil || got.Value != message+credential+"." {
				t.Fatalf("got %.80q, %v", got.GetValue(), err)
			}
		}
		_ = stream.CloseRequest()
		_, err := stream.Receive()
		if connect.CodeOf(err) != connect.CodeAborted || !strings.Contains(err.Error(), "that is all") || stream.ResponseTrailer().Get("Farewell") != "bye" {
			t.Errorf("it ended with %v and %v", err, stream.ResponseTrailer())
		}
		_ = stream.CloseResponse()
		if r := server.last(); r.Header.Get("Content-Type") != "application/grpc" || server.sawMarker() != (credential != "") {
			t.Errorf("the mock got %v", r.Header)
		}
	}
}
