package mcp

import (
	"context"
	"fmt"

	"github.com/hutchbox/hutch/internal/guestapi"
)

type previewInput struct {
	Port int `json:"port" jsonschema:"The port that the server listens on in the sandbox."`
}

func (s *session) previewURL(ctx context.Context, in previewInput) (*reply, error) {
	switch {
	case in.Port < 1 || in.Port > 65535:
		return nil, fmt.Errorf("port must be from 1 to 65535, not %d", in.Port)
	case in.Port == guestapi.ControlPort || in.Port == guestapi.DaemonPort || in.Port == guestapi.InterpreterPort:
		return nil, fmt.Errorf("port %d is hutch's own; serve on another", in.Port)
	}
	box, err := s.sandbox(ctx, 0)
	if err != nil {
		return nil, err
	}
	url, err := s.PreviewURL(in.Port, box.ID, box.domain)
	if err != nil {
		return nil, err
	}
	answer := says("%s", url)
	ctx, cancel := context.WithTimeout(ctx, grace)
	defer cancel()
	if box.PortClosed(ctx, in.Port) {
		answer.note("nothing listens on port %d yet; the URL works once something does", in.Port)
	}
	return answer, nil
}
