package api

import (
	"context"
	"errors"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/template"
)

func (s *server) listTemplates(c *call) (reply, error) {
	owned, err := s.Templates.AllOwned(c.key.Project)
	return success(append(convert(s.Templates.List(), func(t template.Info) apiv1.Template {
		described := apiv1.Template{Name: t.Name, Status: string(t.State), Reason: t.Error, SizeBytes: t.Size, BuiltAt: t.BuiltAt.UTC()}
		if t.Progress != nil {
			described.Reason = t.Progress.Step
		}
		return described
	}), DescribeOwned(owned)...)), err
}

// pullTemplate leaves the build going if the caller hangs up.
func (s *server) pullTemplate(c *call) (reply, error) {
	ctx, cancel := s.whileWelcome(c)
	defer cancel()
	err := s.Templates.Pull(ctx, c.r.PathValue("templateID"), func(p template.Progress) {
		if c.writeLine(apiv1.PullProgress{Message: p.Step, Percent: p.Percent}) != nil || c.flush() != nil {
			cancel()
		}
	})
	last := apiv1.PullProgress{Done: err == nil}
	switch {
	case err == nil:
	case errors.Is(context.Cause(ctx), errStopping):
		last.Error = errStopping.Error()
	case !c.streaming:
		return reply{}, err
	default:
		last.Error = s.refusalFor(c, err).message
	}
	return reply{}, errors.Join(c.writeLine(last), c.flush())
}
