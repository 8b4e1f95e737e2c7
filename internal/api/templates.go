package api

import (
	"context"
	"errors"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/template"
)

func (s *server) deleteTemplate(c *call) (reply, error) {
	ref := c.r.PathValue("templateID")
	err := s.Sandboxes.DeleteSnapshot(c.ctx, c.key.Project, ref)
	if fault.KindOf(err) == fault.NotFound {
		if builtIn, _ := s.Templates.Exists(c.ctx, c.key.Project, ref); builtIn {
			err = invalid("template %q is built in and cannot be deleted", ref)
		}
	}
	return noContent, err
}

func (s *server) listTemplates(*call) (reply, error) {
	return success(convert(s.Templates.List(), func(t template.Info) apiv1.Template {
		described := apiv1.Template{Name: t.Name, Status: string(t.State), Reason: t.Error, SizeBytes: t.Size, BuiltAt: t.BuiltAt.UTC()}
		if t.Progress != nil {
			described.Reason = t.Progress.Step
		}
		return described
	})), nil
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
