package build

import (
	"context"
	"maps"

	"github.com/google/uuid"

	"github.com/hutchbox/hutch/internal/image"
	"github.com/hutchbox/hutch/internal/sandbox"
)

// Derive runs shell commands as root on base, and returns the image that
// results, pinned. It uses project's quota and records no template.
func (s *Service) Derive(ctx context.Context, project string, base sandbox.Template, commands []string) (*image.Pin, error) {
	var steps []Step
	for _, command := range commands {
		steps = append(steps, Step{Type: stepRun, Args: []string{command}})
	}
	b := &builder{Service: s, job: &job{Ticket: Ticket{TemplateID: base.ID, BuildID: uuid.NewString()}, project: project}}
	defer b.letGo()
	st := &stage{base: base, key: keyOf(cacheVersion, base.Root.Image), forced: true, user: "root", env: map[string]string{}, args: map[string]string{}}
	maps.Copy(st.env, base.Env)
	if err := b.runSteps(ctx, st, steps); err != nil {
		return nil, invalid("%s", b.failure(ctx, err).Message)
	}
	pin, err := b.flatten(ctx, st)
	if err != nil {
		return nil, err
	}
	return s.images.Pin(pin.Name)
}
