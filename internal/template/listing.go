package template

import (
	"os"
	"time"
)

// State says whether a template can be used.
type State string

// The states of a template.
const (
	NotBuilt State = "not built"
	Building State = "building"
	Ready    State = "ready"
	// Outdated is usable, but was built from an earlier release's recipe.
	Outdated State = "outdated"
	Failed   State = "failed"
)

// Info describes one template.
type Info struct {
	Name    string    `json:"name"`
	State   State     `json:"state"`
	BuildID string    `json:"buildID,omitempty"`
	BuiltAt time.Time `json:"builtAt,omitzero"`
	// Size is the bytes that its image takes.
	Size int64 `json:"size"`
	// Progress and Error tell of this process's running or failed build.
	Progress *Progress `json:"progress,omitempty"`
	Error    string    `json:"error,omitempty"`
}

// List describes the templates that Resolve accepts.
func (c *Catalog) List() []Info {
	var list []Info
	for _, r := range c.recipes {
		list = append(list, c.describe(r))
	}
	if t, err := c.host(); err == nil {
		list = append(list, Info{Name: Host, State: Ready, BuildID: t.BuildID})
	}
	return list
}

func (c *Catalog) describe(r recipe) Info {
	info := Info{Name: r.Name, State: NotBuilt}
	c.mu.Lock()
	b := c.builds[r.Name]
	c.mu.Unlock()
	if b != nil && b.running() {
		info.State, info.Progress = Building, b.progress.Load()
	} else if b != nil && b.err != nil {
		info.State, info.Error = Failed, b.err.Error()
	}

	built, err := c.readRecord(r.Name)
	if err != nil {
		info.State, info.Error = Failed, err.Error()
	}
	if built == nil {
		return info
	}
	if file, err := os.Stat(c.path(built.Template.Root.Image)); err == nil {
		info.State, info.BuildID, info.BuiltAt, info.Size = Ready, built.Template.BuildID, built.BuiltAt, file.Size()
		if built.Recipe != r.digest() {
			info.State = Outdated
		}
	}
	return info
}
