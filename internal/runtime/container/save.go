package container

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/runtime/container/protocol"
	"github.com/hutchbox/hutch/internal/runtime/fdconn"
	"github.com/hutchbox/hutch/internal/runtime/hostside"
	"github.com/hutchbox/hutch/internal/sandbox"
)

const (
	// saveFormat 1 holds the writable layer as a stream of package layer.
	saveFormat = 1
	layerName  = sandbox.FilesPrefix + ".layer"
	// contentsName is written last, once the layer is known to be whole.
	contentsName = sandbox.FilesPrefix + ".json"
)

// contents describes a save.
type contents struct {
	Format int    `json:"format"`
	Tier   string `json:"tier"`
	Size   int64  `json:"size"`
}

func (m *machine) Save(ctx context.Context, dir string, parts sandbox.Parts) (err error) {
	if parts.Memory || !parts.Files {
		return errors.New("a container's files can be saved, and its memory cannot")
	}
	file, err := os.OpenFile(filepath.Join(dir, layerName), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return hostside.NoSpace(err)
	}
	defer func() {
		if err = hostside.NoSpace(errors.Join(err, file.Close())); err != nil {
			_, _ = os.Remove(file.Name()), os.Remove(filepath.Join(dir, contentsName))
		}
	}()
	if _, _, err := m.ask(ctx, protocol.Request{Op: protocol.Save}, fdconn.Files{protocol.Saved: file}); err != nil {
		return err
	}
	info, err := file.Stat()
	if err != nil {
		return err
	}
	text, err := json.Marshal(contents{Format: saveFormat, Tier: Tier, Size: info.Size()})
	return errors.Join(err, os.WriteFile(filepath.Join(dir, contentsName), text, 0o600))
}

// openSave adds to files the layer that from names, if it names one.
func openSave(from sandbox.Origin, files fdconn.Files) error {
	if from.Dir == "" {
		return nil
	}
	var saved contents
	text, err := os.ReadFile(filepath.Join(from.Dir, contentsName))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	switch err := json.Unmarshal(text, &saved); {
	case saved.Format > saveFormat:
		return fault.New(fault.Damaged, "the save has format %d and this hutch reads up to %d; upgrade hutch", saved.Format, saveFormat)
	case err != nil || saved.Tier != Tier:
		return fault.New(fault.Damaged, "the save's %s is missing or damaged; restore it from a backup", contentsName)
	case from.Memory:
		return fmt.Errorf("%w: the container tier saves only files", sandbox.ErrMemoryUnusable)
	}
	file, err := os.Open(filepath.Join(from.Dir, layerName))
	var info fs.FileInfo
	if err == nil {
		files[protocol.Saved] = file
		info, err = file.Stat()
	}
	if errors.Is(err, fs.ErrNotExist) || err == nil && info.Size() != saved.Size {
		return fault.New(fault.Damaged, "the save's %s is missing or not of the size written; restore it from a backup", layerName)
	}
	return err
}
