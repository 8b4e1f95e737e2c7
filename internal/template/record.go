package template

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/google/renameio/v2"

	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/sandbox"
)

const recordVersion = 1

// record is the latest build of a built-in. It lies beside the images as
// NAME.json, so that copying the folder carries the template to another machine.
type record struct {
	Version  int              `json:"version"`
	Recipe   string           `json:"recipe"`
	BuiltAt  time.Time        `json:"builtAt"`
	Template sandbox.Template `json:"template"`
}

func (c *Catalog) path(name string) string { return filepath.Join(c.options.Data.Images(), name) }

// readRecord returns nil if the built-in has never been built.
func (c *Catalog) readRecord(name string) (*record, error) {
	text, err := os.ReadFile(c.path(name + ".json"))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	var r record
	err = json.Unmarshal(text, &r)
	if r.Version > recordVersion {
		return nil, fault.New(fault.Damaged, "template %s has format %d and this hutch reads up to %d; upgrade hutch", name, r.Version, recordVersion)
	}
	if err != nil || r.Template.Root.Image == "" {
		return nil, fault.New(fault.Damaged, "images/%s.json in the data directory is damaged; delete it to have the template built again", name)
	}
	return &r, nil
}

// writeRecord needs the built-in's lock.
func (c *Catalog) writeRecord(name string, r record) error {
	text, err := json.MarshalIndent(r, "", "  ")
	if err != nil {
		return err
	}
	return renameio.WriteFile(c.path(name+".json"), append(text, '\n'), 0o644, renameio.WithTempDir(c.options.Data.Images()))
}
