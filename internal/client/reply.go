package client

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"iter"
	"net/http"

	"github.com/hutchbox/hutch/internal/apiv1"
)

const (
	maxReply = 64 << 20
	maxLine  = 1 << 20
)

// Decode returns the JSON reply to a call.
func Decode[T any](resp *http.Response, err error) (T, error) {
	var value T
	if err != nil {
		return value, err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxReply))
	if err == nil {
		err = json.Unmarshal(body, &value)
	}
	if err != nil {
		return value, fmt.Errorf("cannot read the server's reply (%w); check that it is a hutch server", err)
	}
	return value, nil
}

// Done finishes a call whose reply says nothing more than its status.
func Done(resp *http.Response, err error) error {
	if err != nil {
		return err
	}
	_, _ = io.Copy(io.Discard, io.LimitReader(resp.Body, maxLine))
	return resp.Body.Close()
}

// Pages returns every item of a paged listing. The first token is nil.
func Pages[T any](call func(token *string) (*http.Response, error)) ([]T, error) {
	var all []T
	var token *string
	for {
		resp, err := call(token)
		page, err := Decode[[]T](resp, err)
		if err != nil {
			return nil, err
		}
		all = append(all, page...)
		next := resp.Header.Get(apiv1.NextTokenHeader)
		if next == "" {
			return all, nil
		}
		token = &next
	}
}

// Lines yields each value of a JSON Lines reply. An error is its last item.
func Lines[T any](resp *http.Response, err error) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		var none T
		if err != nil {
			yield(none, err)
			return
		}
		defer resp.Body.Close()
		lines := bufio.NewScanner(resp.Body)
		lines.Buffer(nil, maxLine)
		var failure error
		for failure == nil && lines.Scan() {
			if len(lines.Bytes()) == 0 {
				continue
			}
			var value T
			if failure = json.Unmarshal(lines.Bytes(), &value); failure == nil && !yield(value, nil) {
				return
			}
		}
		if err := lines.Err(); err != nil {
			yield(none, fmt.Errorf("%w: its reply was cut short (%w)", ErrUnreachable, err))
		} else if failure != nil {
			yield(none, fmt.Errorf("cannot read the server's reply (%w); check that it is a hutch server", failure))
		}
	}
}
