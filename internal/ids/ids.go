// Package ids makes unguessable identifiers and tokens.
package ids

import (
	"crypto/rand"
	"encoding/hex"
	"strings"
)

// New returns prefix followed by 20 characters of [a-z2-7], which is 100
// random bits. The result is safe in a host name and in a path.
func New(prefix string) string {
	return prefix + strings.ToLower(rand.Text()[:20])
}

// Token returns n random bytes in lower-case hex.
func Token(n int) string {
	b := make([]byte, n)
	_, _ = rand.Read(b) // never fails
	return hex.EncodeToString(b)
}
