package api

import (
	"context"
	"errors"
	"math"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/audit"
)

const maxTail = 10000

func (s *server) readAudit(c *call) (reply, error) {
	p := c.params()
	kinds := convert(audit.Kinds, func(k audit.Kind) string { return string(k) })
	q := audit.Query{
		Sandbox: p.text("sandboxID"), Key: p.text("key"), Actions: p.list("action"),
		Kinds: convert(p.list("kind", kinds...), func(k string) audit.Kind { return audit.Kind(k) }),
		Since: p.time("since"), Until: p.time("until"),
		After: p.integer("after", 0, math.MaxInt64, 0),
		Limit: int(p.integer("limit", 1, math.MaxInt32, 0)),
	}
	project, tail := p.text("project"), int(p.integer("tail", 0, maxTail, -1))
	follow := p.choice("follow", "false", "true") == "true"
	err := p.check()
	if err == nil {
		q.Project, q.AllProjects, err = c.scope(project)
	}
	if err == nil && tail >= 0 {
		q.After, err = s.Audit.Tail(c.ctx, q, tail)
	}
	if err != nil {
		return reply{}, err
	}
	if follow {
		return reply{}, s.followAudit(c, q)
	}
	if err := s.Audit.Read(c.ctx, q, c.writeEvents); err != nil {
		return reply{}, err
	}
	return reply{}, c.writeEvents(nil)
}

func (s *server) followAudit(c *call, q audit.Query) error {
	if err := s.followers.join(c.key.Project); err != nil {
		return err
	}
	defer s.followers.leave(c.key.Project)
	ctx, cancel := s.whileWelcome(c)
	defer cancel()
	if err := c.writeEvents(nil); err != nil {
		return err
	}
	err := s.Audit.Follow(ctx, q, c.writeEvents)
	if cause := context.Cause(ctx); errors.Is(cause, errStopping) {
		return nil
	} else if cause != nil {
		return cause
	}
	return err
}

func (c *call) writeEvents(events []audit.Event) error {
	c.beginStream(jsonLines)
	for _, e := range events {
		if err := c.writeLine(apiv1.AuditEvent{
			Seq: e.Seq, Time: e.Time, Key: e.Key, Project: e.Project, Sandbox: e.Sandbox,
			Kind: string(e.Kind), Action: e.Action, Fields: e.Fields,
		}); err != nil {
			return err
		}
	}
	return c.flush()
}
