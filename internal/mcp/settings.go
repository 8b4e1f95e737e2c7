package mcp

import (
	"errors"
	"time"

	"github.com/spf13/pflag"
)

// Settings are the operator's bounds on sessions over HTTP.
type Settings struct {
	IdleTimeout time.Duration
	MaxSessions int
}

// Flags sets the defaults and registers a flag for each setting.
func (s *Settings) Flags(fs *pflag.FlagSet) {
	fs.DurationVar(&s.IdleTimeout, "mcp-idle-timeout", time.Hour, "end an MCP session and its sandbox after this long with no request")
	fs.IntVar(&s.MaxSessions, "mcp-max-sessions", 256, "most MCP sessions in one project (0: refuse all)")
}

// Validate names a setting that cannot work.
func (s *Settings) Validate() error {
	switch {
	case s.IdleTimeout < time.Second || s.IdleTimeout > 365*24*time.Hour:
		return errors.New("--mcp-idle-timeout must be from 1s to 8760h")
	case s.MaxSessions < 0:
		return errors.New("--mcp-max-sessions must be 0 or more")
	}
	return nil
}
