package protocol

import "github.com/hutchbox/hutch/internal/runtime/fdconn"

// The protocol's messages travel as package fdconn frames them.
type (
	// Conn carries messages with descriptors.
	Conn = fdconn.Conn
	// Files are the descriptors of one message.
	Files = fdconn.Files
)
