package api

import (
	"context"
	"errors"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/audit"
	"github.com/hutchbox/hutch/internal/oci"
	"github.com/hutchbox/hutch/internal/template"
)

// imageRequest refuses credentials that would not be used.
func imageRequest(c *call, id string, login apiv1.BuildLogin) (template.ImageRequest, error) {
	req := template.ImageRequest{Project: c.key.Project, Ref: id, Login: buildLogin(login)}
	if login != (apiv1.BuildLogin{}) && !oci.IsReference(id) {
		return req, invalid("fromImageRegistry is only for a template that begins with %s", oci.Prefix)
	}
	return req, nil
}

// pullWithLogin readies a create's image, so that its credentials go no further.
func (s *server) pullWithLogin(c *call, id string, login apiv1.BuildLogin) error {
	req, err := imageRequest(c, id, login)
	if login == (apiv1.BuildLogin{}) || err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(c.ctx, s.Lifecycle.QueueTimeout)
	defer cancel()
	_, err = s.Templates.PullImage(ctx, req)
	return err
}

// pullTemplate leaves the work going if the caller hangs up.
func (s *server) pullTemplate(c *call) (reply, error) {
	body, err := decode[apiv1.PullRequest](c)
	if err != nil {
		return reply{}, err
	}
	req, err := imageRequest(c, c.r.PathValue("templateID"), body.FromImageRegistry)
	if err != nil {
		return reply{}, err
	}
	ctx, cancel := s.whileWelcome(c)
	defer cancel()
	req.Progress = func(p template.Progress) {
		if c.writeLine(apiv1.PullProgress{Message: p.Step, Percent: p.Percent}) != nil || c.flush() != nil {
			cancel()
		}
	}
	err = s.Templates.Prefetch(ctx, req)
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

func (s *server) removeImage(c *call, id string) (reply, error) {
	err := s.Templates.RemoveImage(c.key.Project, id)
	if err == nil {
		s.record(c, c.key.Project, audit.Lifecycle, "delete template", "template", id)
	}
	return noContent, err
}
