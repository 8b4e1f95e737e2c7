package api

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"io"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/size"
)

const (
	maxBody  = 2 * size.MiB
	maxDepth = 32
	bodyWait = time.Minute
)

// readBody returns the request's JSON; no body at all reads as {}.
func (c *call) readBody() ([]byte, error) {
	if c.body != nil {
		return c.body, nil
	}
	if coding := c.r.Header.Get("Content-Encoding"); coding != "" && coding != "identity" {
		return nil, invalid("Content-Encoding %.32q is not supported; send plain JSON", coding)
	}
	control := http.NewResponseController(c.w)
	_ = control.SetReadDeadline(time.Now().Add(bodyWait)) // Only a test's writer has no deadlines.
	body, err := io.ReadAll(http.MaxBytesReader(c.w, c.r.Body, maxBody))
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return nil, fault.New(fault.TooLarge, "the request's body is over the limit of %s; send large values as files", size.Bytes(maxBody))
	}
	if err != nil {
		return nil, invalid("the request's body was cut short, or took over %s to arrive", bodyWait)
	}
	_ = control.SetReadDeadline(time.Time{})
	// A body sent slowly must not let a request outlast its key.
	select {
	case <-c.revoked:
		return nil, errBadKey
	default:
	}
	if c.body = bytes.TrimPrefix(body, []byte("\ufeff")); len(bytes.TrimSpace(c.body)) == 0 {
		c.body = []byte("{}")
	}
	return c.body, nil
}

// decode reads the request's body as a T.
func decode[T any](c *call) (T, error) {
	var v T
	body, err := c.readBody()
	if err == nil {
		err = unmarshal(body, &v)
	}
	return v, err
}

// unmarshal refuses a field that v lacks, since its sender may be relying on
// it, unless it is null. Its errors name fields and never repeat a value.
func unmarshal(body []byte, v any) error {
	body, err := withoutNulls(body)
	if err != nil {
		return err
	}
	err = json.Unmarshal(body, v, json.RejectUnknownMembers(true))
	wrong, ok := errors.AsType[*json.SemanticError](err)
	switch {
	case !ok:
		return err
	case errors.Is(err, json.ErrUnknownName):
		return invalid("the field %.200q is not supported; check its spelling, or leave it out", fieldName(wrong.JSONPointer))
	case wrong.JSONPointer == "":
		return invalid("the request's body must be a JSON object")
	default:
		return invalid("the field %.200q must be %s", fieldName(wrong.JSONPointer), describeType(wrong.GoType))
	}
}

// withoutNulls checks the syntax of body and drops the members that are null.
func withoutNulls(body []byte) ([]byte, error) {
	if !utf8.Valid(body) {
		return nil, invalid("the request's body is not UTF-8; send JSON in that encoding")
	}
	var out bytes.Buffer
	from, to := jsontext.NewDecoder(bytes.NewBuffer(body)), jsontext.NewEncoder(&out)
	for {
		token, err := from.ReadToken()
		if err != nil {
			return nil, syntaxFault(err)
		}
		if from.StackDepth() > maxDepth {
			return nil, invalid("the request's JSON is nested more than %d deep", maxDepth)
		}
		if within, count := from.StackIndex(from.StackDepth()); within == '{' && count%2 == 1 && token.Kind() == '"' {
			if token = token.Clone(); from.PeekKind() == 'n' {
				if err := from.SkipValue(); err != nil {
					return nil, syntaxFault(err)
				}
				continue
			}
		}
		if err := to.WriteToken(token); err != nil {
			return nil, syntaxFault(err)
		}
		if from.StackDepth() == 0 {
			break
		}
	}
	if len(bytes.TrimSpace(body[from.InputOffset():])) > 0 {
		return nil, invalid("the request's body is not valid JSON: text follows its end, at byte %d", from.InputOffset())
	}
	return out.Bytes(), nil
}

func syntaxFault(err error) error {
	bad, ok := errors.AsType[*jsontext.SyntacticError](err)
	switch {
	case !ok || errors.Is(err, io.ErrUnexpectedEOF):
		return invalid("the request's body is not valid JSON: it ends too soon")
	case errors.Is(err, jsontext.ErrDuplicateName):
		return invalid("the field %.200q is given twice", fieldName(bad.JSONPointer))
	default:
		return invalid("the request's body is not valid JSON, at byte %d", bad.ByteOffset)
	}
}

func fieldName(p jsontext.Pointer) string { return strings.Join(slices.Collect(p.Tokens()), ".") }

func describeType(t reflect.Type) string {
	switch t.Kind() {
	case reflect.String:
		return "a string"
	case reflect.Bool:
		return "true or false"
	case reflect.Int, reflect.Int64:
		return "a whole number of at most 18 digits"
	case reflect.Slice:
		return "a list"
	default:
		return "an object"
	}
}

// seconds returns n seconds, or otherwise if n is nil. A count too large for a
// Duration stays too large for the domain.
func seconds(n *int64, otherwise time.Duration) time.Duration {
	if n == nil {
		return otherwise
	}
	return time.Duration(min(max(*n, -1), 1<<33)) * time.Second
}

// isFalse is for the options that are on unless they are turned off.
func isFalse(b *bool) bool { return b != nil && !*b }
