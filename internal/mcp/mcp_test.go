package mcp

import (
	"context"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
)

func TestAToolThatPanicsFailsOnlyItsCall(t *testing.T) {
	s := newSession(t.Context(), Options{})
	server := s.server(nil)
	add(s, server, &sdk.Tool{Name: "faulty"}, func(context.Context, struct{}) (*reply, error) { panic("on purpose") })
	near, far := sdk.NewInMemoryTransports()
	if _, err := server.Connect(t.Context(), far, nil); err != nil {
		t.Fatal(err)
	}
	session, err := sdk.NewClient(&sdk.Implementation{Name: "test"}, nil).Connect(t.Context(), near, nil)
	if err != nil {
		t.Fatal(err)
	}
	defer session.Close()
	if result, err := session.CallTool(t.Context(), &sdk.CallToolParams{Name: "faulty"}); err != nil || !result.IsError {
		t.Errorf("got %v, %v", result, err)
	}
}
