package process

import (
	"syscall"

	"github.com/hutchbox/hutch/internal/guest/account"
	"github.com/hutchbox/hutch/internal/guestapi/processpb"
)

// StartUnlisted is Start for a program of the daemon's own. It has the limits of
// any command, but clients that list or end their commands do not see it.
func (t *Table) StartUnlisted(caller account.Caller, request *processpb.StartRequest) (*Command, error) {
	command, err := t.spawn(caller, request)
	if err != nil {
		return nil, err
	}
	command.unlisted.Store(true)
	command.begin()
	return command, nil
}

// Signal sends sig to the command's group.
func (c *Command) Signal(sig syscall.Signal) { c.signal(sig) }
