// Package secret keeps credentials: encrypted at rest under a master key, and
// in memory in a type that does not print.
package secret

import (
	"fmt"
	"io"
	"log/slog"
)

const redacted = "[redacted]"

// Value is a credential. However it is printed, logged or encoded, it shows as
// "[redacted]". The zero value is empty.
type Value struct {
	// A function, because fmt reaches into unexported fields without asking them.
	reveal func() string
}

// NewValue wraps text.
func NewValue(text string) Value { return Value{func() string { return text }} }

// Reveal returns the credential itself.
func (v Value) Reveal() string {
	if v.reveal == nil {
		return ""
	}
	return v.reveal()
}

func (Value) String() string { return redacted }

// Format implements fmt.Formatter.
func (Value) Format(f fmt.State, _ rune) { _, _ = io.WriteString(f, redacted) }

// LogValue implements slog.LogValuer.
func (Value) LogValue() slog.Value { return slog.StringValue(redacted) }

// MarshalText implements encoding.TextMarshaler.
func (Value) MarshalText() ([]byte, error) { return []byte(redacted), nil }
