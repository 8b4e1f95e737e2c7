// Package netpolicy parses egress rules and decides on them, with no I/O.
package netpolicy

// Spec is a sandbox's egress configuration as its owner stated it.
// The zero value states no policy.
type Spec struct {
	AllowOut []string `json:"allowOut,omitempty"`
	DenyOut  []string `json:"denyOut,omitempty"`
	// AllowInternet is nil if it was never set.
	AllowInternet *bool `json:"allowInternet,omitempty"`
}
