package api

import (
	"strings"
	"time"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/sandbox"
)

func (s *server) createSandbox(defaultTimeout time.Duration) handler {
	return func(c *call) (reply, error) {
		body, err := decode[apiv1.NewSandbox](c)
		if err != nil {
			return reply{}, err
		}
		req, err := createRequest(body, defaultTimeout)
		if err != nil {
			return reply{}, err
		}
		req.Project = c.key.Project
		if err := s.pullWithLogin(c, req.Template, body.FromImageRegistry); err != nil {
			return reply{}, err
		}
		box, err := s.Sandboxes.Create(c.ctx, req)
		if err != nil {
			return reply{}, err
		}
		return created(s.handle(box)), nil
	}
}

func createRequest(body apiv1.NewSandbox, defaultTimeout time.Duration) (req sandbox.CreateRequest, err error) {
	switch {
	case body.Iam != nil:
		return req, invalid("the option iam is not supported: hutch issues no identity tokens; store a secret and inject it with network.rules instead")
	case body.Mcp != nil:
		return req, invalid("the option mcp is not supported: hutch has no MCP gateway template; start the MCP server as a command instead")
	case strings.TrimSpace(body.TemplateID) == "":
		return req, invalid(`templateID is required; the default template is "base"`)
	}
	req = sandbox.CreateRequest{
		Template: strings.TrimSpace(body.TemplateID),
		Metadata: body.Metadata,
		Env:      body.EnvVars,
		Lifetime: sandbox.Lifetime{
			Timeout:        seconds(body.Timeout, defaultTimeout),
			PauseOnTimeout: body.AutoPause,
			PauseFilesOnly: isFalse(body.AutoPauseMemory),
			WakeOnTraffic:  body.AutoResume.Enabled,
		},
	}
	for _, m := range body.VolumeMounts {
		if m.Name == "" {
			return req, invalid("each entry of volumeMounts needs the name of a volume")
		}
		req.Mounts = append(req.Mounts, sandbox.Mount{Volume: m.Name, Path: m.Path})
	}
	if err := applyNetwork(&req, body.Network, body.AllowInternetAccess); err != nil {
		return req, err
	}
	err = applyOptions(&req)
	return req, err
}
