package api

import (
	"time"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/sandbox"
)

func (s *server) kill(c *call) (reply, error) {
	return noContent, s.Sandboxes.Kill(c.ctx, c.key.Project, c.sandboxID())
}

func (s *server) connect(c *call) (reply, error) {
	box, resumed, err := s.makeRunning(c, longTimeout)
	if resumed {
		return created(s.handle(box)), err
	}
	return success(s.handle(box)), err
}

func (s *server) resume(c *call) (reply, error) {
	box, err := s.live(c)
	resumed := false
	if err == nil && box.State == sandbox.Paused {
		box, resumed, err = s.makeRunning(c, shortTimeout)
	}
	if err == nil && !resumed {
		err = fault.New(fault.Conflict, "sandbox %s is already running; connect to it instead", box.ID)
	}
	return created(s.handle(box)), err
}

func (s *server) makeRunning(c *call, defaultTimeout time.Duration) (box sandbox.Sandbox, resumed bool, err error) {
	body, err := decode[apiv1.ConnectOptions](c)
	if err != nil {
		return box, false, err
	}
	return s.Sandboxes.Connect(c.ctx, c.key.Project, c.sandboxID(), sandbox.ConnectRequest{
		Timeout: seconds(body.Timeout, defaultTimeout), FilesOnly: isFalse(body.Memory),
	})
}

func (s *server) setTimeout(c *call) (reply, error) {
	body, err := decode[apiv1.TimeoutOptions](c)
	if err != nil {
		return reply{}, err
	}
	if body.Timeout == nil {
		return reply{}, invalid("timeout is required, in seconds")
	}
	return noContent, s.Sandboxes.SetTimeout(c.ctx, c.key.Project, c.sandboxID(), seconds(body.Timeout, 0))
}

func (s *server) refresh(c *call) (reply, error) {
	body, err := decode[apiv1.RefreshOptions](c)
	if err != nil {
		return reply{}, err
	}
	least := seconds(body.Duration, 0)
	if least < 0 {
		return reply{}, invalid("duration cannot be negative")
	}
	least = max(least, shortTimeout)
	box, err := s.live(c)
	if err != nil || time.Until(box.Deadline) >= least {
		return noContent, err
	}
	return noContent, s.Sandboxes.SetTimeout(c.ctx, c.key.Project, box.ID, least)
}

func (s *server) pause(c *call) (reply, error) {
	body, err := decode[apiv1.PauseOptions](c)
	if err != nil {
		return reply{}, err
	}
	return noContent, s.Sandboxes.Pause(c.ctx, c.key.Project, c.sandboxID(), isFalse(body.Memory))
}

// fork answers 201 once any child may exist, so that no SDK repeats it.
func (s *server) fork(c *call) (reply, error) {
	body, err := decode[apiv1.ForkOptions](c)
	if err != nil {
		return reply{}, err
	}
	count := 1
	if body.Count != nil {
		count = *body.Count
	}
	children, err := s.Sandboxes.Fork(c.ctx, c.key.Project, c.sandboxID(), count, seconds(body.Timeout, shortTimeout), isFalse(body.Memory))
	if err != nil {
		return reply{}, err
	}
	return created(convert(children, func(child sandbox.Forked) apiv1.ForkResult {
		if child.Err != nil {
			return apiv1.ForkResult{Error: new(s.refusalFor(c, child.Err).wire())}
		}
		return apiv1.ForkResult{Sandbox: new(s.handle(child.Sandbox))}
	})), nil
}
