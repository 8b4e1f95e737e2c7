// Package size reads and prints byte counts as Docker does: 512MiB, 512m and
// 2g are all powers of 1024.
package size

import (
	"fmt"
	"strings"

	"github.com/docker/go-units"
)

// Byte counts.
const (
	KiB = 1 << (10 * (iota + 1))
	MiB
	GiB
	TiB
	PiB
)

// Bytes is a byte count that can be a flag's value.
type Bytes int64

// Parse reads a size of at most 1 PiB. A bare number is bytes.
func Parse(text string) (Bytes, error) {
	n, err := units.RAMInBytes(strings.TrimSpace(text))
	if err != nil || n < 0 || n > PiB {
		return 0, fmt.Errorf("%q is not a size; write it like 512MiB, 512m or 2g", text)
	}
	return Bytes(n), nil
}

// String rounds b to four digits, for people to read.
func (b Bytes) String() string { return units.BytesSize(float64(b)) }

// Set implements pflag.Value.
func (b *Bytes) Set(text string) error {
	n, err := Parse(text)
	if err == nil {
		*b = n
	}
	return err
}

// Type implements pflag.Value.
func (*Bytes) Type() string { return "size" }
