package api

import (
	"strconv"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/audit"
	"github.com/hutchbox/hutch/internal/secret"
)

func describeSecret(v secret.Secret) apiv1.Secret {
	return apiv1.Secret{SecretID: v.ID, Name: v.Name, CurrentVersion: v.Version, Metadata: v.Metadata, CreatedAt: v.CreatedAt, UpdatedAt: v.UpdatedAt}
}

func (s *server) recordSecret(c *call, action string, v secret.Secret) {
	s.record(c, v.Project, audit.Secret, action, "secret", v.Name, "version", strconv.Itoa(v.Version))
}

func (s *server) createSecret(c *call) (reply, error) {
	body, err := decode[apiv1.NewSecret](c)
	if err != nil {
		return reply{}, err
	}
	v, err := s.Secrets.Create(c.ctx, c.key.Project, body.Name, secret.NewValue(body.Value), body.Metadata)
	if err != nil {
		return reply{}, err
	}
	s.recordSecret(c, "create", v)
	return created(describeSecret(v)), nil
}

func (s *server) listSecrets(c *call) (reply, error) {
	p := c.params()
	page := p.page()
	if err := p.check(); err != nil {
		return reply{}, err
	}
	secrets, next, err := s.Secrets.List(c.ctx, c.key.Project, page.Cursor, page.Limit)
	c.setNextPage(next)
	return success(convert(secrets, describeSecret)), err
}

func (s *server) getSecret(c *call) (reply, error) {
	v, err := s.Secrets.Get(c.ctx, c.key.Project, c.r.PathValue("secret"))
	return success(describeSecret(v)), err
}

func (s *server) updateSecret(c *call) (reply, error) {
	body, err := decode[apiv1.SecretUpdate](c)
	if err != nil {
		return reply{}, err
	}
	v, err := s.Secrets.Update(c.ctx, c.key.Project, c.r.PathValue("secret"), secret.NewValue(body.Value), body.Metadata)
	if err != nil {
		return reply{}, err
	}
	s.recordSecret(c, "update", v)
	return success(describeSecret(v)), nil
}

func (s *server) deleteSecret(c *call) (reply, error) {
	v, err := s.Secrets.Delete(c.ctx, c.key.Project, c.r.PathValue("secret"))
	if err != nil {
		return reply{}, err
	}
	s.recordSecret(c, "delete", v)
	return noContent, nil
}
