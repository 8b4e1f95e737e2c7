package client

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"

	"github.com/hutchbox/hutch/internal/guestapi"
)

const (
	// MaxCellEvent bounds what is kept of one event, which the server holds for MCP.
	MaxCellEvent = 8 << 20
	// CellEventTooLong is the Type that stands for a longer one.
	CellEventTooLong = "too long"
)

// CellEvent is one thing that a cell did; docs/interpreter.md lists the types.
type CellEvent struct {
	Type string
	// Text is what was printed, or with the next four a result. Images are in base64.
	Text, Markdown, HTML, PNG, JPEG string
	// These describe an error.
	Name, Value, Traceback string
}

// RunCell runs code in the interpreter's default context for a language. If ctx
// ends first, the cell is interrupted.
func (s *Sandbox) RunCell(ctx context.Context, language, code string, each func(CellEvent)) error {
	body, err := json.Marshal(map[string]string{"language": language, "code": code})
	if err != nil {
		return err
	}
	resp, err := s.callPort(ctx, guestapi.InterpreterPort, http.MethodPost, "/execute", body)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return portRefusal(resp)
	}
	for lines := bufio.NewReader(resp.Body); ; {
		event, err := readCellEvent(lines)
		switch {
		case event.Type == "end_of_execution":
			return nil
		case errors.Is(err, io.EOF):
			return io.ErrUnexpectedEOF
		case err != nil:
			return err
		}
		each(event)
	}
}

func readCellEvent(lines *bufio.Reader) (event CellEvent, err error) {
	var line, part []byte
	for err = bufio.ErrBufferFull; errors.Is(err, bufio.ErrBufferFull); {
		if part, err = lines.ReadSlice('\n'); len(line) <= MaxCellEvent {
			line = append(line, part...)
		}
	}
	if len(line) > MaxCellEvent {
		return CellEvent{Type: CellEventTooLong}, err
	}
	// A field of another type stays empty, and the rest are still filled in.
	_ = json.Unmarshal(line, &event)
	return event, err
}

// PortClosed reports that a request to the port found nothing listening.
func (s *Sandbox) PortClosed(ctx context.Context, port int) bool {
	resp, err := s.callPort(ctx, port, http.MethodOptions, "/", nil)
	if err != nil {
		return false
	}
	defer resp.Body.Close()
	return resp.StatusCode == http.StatusBadGateway && IsPortClosed(portRefusal(resp))
}

// IsPortClosed reports that err is the answer for a port where nothing listens.
func IsPortClosed(err error) bool {
	return Status(err) == http.StatusBadGateway && strings.Contains(err.Error(), "port is not open")
}

func (s *Sandbox) callPort(ctx context.Context, port int, method, path string, body []byte) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, method, s.client.url+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	s.route(req)
	req.Header.Set("E2b-Sandbox-Port", strconv.Itoa(port))
	resp, err := s.client.http.Do(req)
	if err != nil {
		return nil, s.client.unreachable(ctx, err)
	}
	return resp, nil
}

// portRefusal reads the host's JSON or the guest's plain text.
func portRefusal(resp *http.Response) error {
	text, _ := io.ReadAll(io.LimitReader(resp.Body, 16<<10))
	var body struct{ Message string }
	if json.Unmarshal(text, &body) != nil || body.Message == "" {
		body.Message = fmt.Sprintf("%s (status %d)", bytes.TrimSpace(text), resp.StatusCode)
	}
	return &Error{Status: resp.StatusCode, Message: body.Message}
}
