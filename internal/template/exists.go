package template

import (
	"context"
	"slices"
)

// Exists implements sandbox.Templates.
func (c *Catalog) Exists(_ context.Context, _, name string) (bool, error) {
	return name == Host || slices.ContainsFunc(c.recipes, func(r recipe) bool { return r.Name == name }), nil
}
