package template

import (
	"errors"
	"fmt"

	"github.com/hutchbox/hutch/internal/debian"
	"github.com/hutchbox/hutch/internal/image"
)

// builtinProject holds Debian's image in the cache. No project can have this name.
const builtinProject = ".builtin"

// install returns a tree that holds system.
func (c *Catalog) install(builder debian.Builder, system debian.System) (*image.Tree, error) {
	if lack := builder.Check(); lack != nil && c.options.Derive != nil && c.options.Settings.HasDebianImage() {
		tree, err := c.installInSandbox(builder, system)
		if err != nil {
			return nil, fmt.Errorf("%w; and building it from --debian-image instead failed: %w", lack, err)
		}
		return tree, nil
	}
	tree, err := c.images.NewTree(image.DefaultLimits)
	if err != nil {
		return nil, err
	}
	if err := builder.Install(c.ctx, system, tree); err != nil {
		return nil, errors.Join(err, tree.Close())
	}
	return tree, nil
}

func (c *Catalog) installInSandbox(builder debian.Builder, system debian.System) (*image.Tree, error) {
	commands, err := builder.Script(c.ctx, system)
	if err != nil {
		return nil, err
	}
	name := c.options.Settings.DebianImage
	base, err := c.PullImage(c.ctx, ImageRequest{
		Project: builtinProject, Ref: name, Refresh: true,
		Progress: func(p Progress) { builder.Report("pulling "+name, p.Percent/10) },
	})
	if err != nil {
		return nil, err
	}
	builder.Report("installing packages in a sandbox", 10)
	pin, err := c.options.Derive(c.ctx, base.Template, commands)
	if err != nil {
		return nil, err
	}
	defer pin.Release()
	return c.images.Reopen(c.ctx, pin, image.DefaultLimits)
}
