package api

import (
	"cmp"
	"strconv"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/audit"
	"github.com/hutchbox/hutch/internal/auth"
)

func describeKey(k auth.Key) apiv1.Key {
	return apiv1.Key{KeyID: k.ID, Name: k.Name, Project: k.Project, Role: string(k.Role), Operator: k.Operator, Hint: k.Hint, CreatedAt: k.CreatedAt}
}

func (s *server) recordKey(c *call, action string, k auth.Key) {
	s.record(c, k.Project, audit.Admin, action, "id", k.ID, "name", k.Name, "role", string(k.Role), "operator", strconv.FormatBool(k.Operator))
}

func (s *server) whoAmI(c *call) (reply, error) { return success(describeKey(c.key)), nil }

func (s *server) createKey(c *call) (reply, error) {
	body, err := decode[apiv1.NewKey](c)
	if err != nil {
		return reply{}, err
	}
	role := auth.Use
	if body.Operator {
		role = auth.Admin
	}
	k, text, err := s.Keys.CreateKey(c.ctx, c.key, auth.KeyRequest{
		Project: cmp.Or(body.Project, c.key.Project), Name: body.Name, Role: cmp.Or(auth.Role(body.Role), role), Operator: body.Operator,
	})
	if err != nil {
		return reply{}, err
	}
	s.recordKey(c, "create key", k)
	described := describeKey(k)
	described.Key = text
	return created(described), nil
}

func (s *server) listKeys(c *call) (reply, error) {
	p := c.params()
	project, all, err := c.scope(p.text("project"))
	if err = cmp.Or(p.check(), err); err == nil && !all {
		_, err = s.Keys.Project(project)
	}
	if err != nil {
		return reply{}, err
	}
	var keys []auth.Key
	for _, each := range s.Keys.Projects() {
		if all || each.Name == project {
			keys = append(keys, s.Keys.Keys(each.Name)...)
		}
	}
	return success(convert(keys, describeKey)), nil
}

func (s *server) revokeKey(c *call) (reply, error) {
	k, err := s.Keys.RevokeKey(c.ctx, c.key, c.r.PathValue("keyID"))
	if k.ID != "" {
		s.recordKey(c, "revoke key", k)
	}
	return noContent, err
}
