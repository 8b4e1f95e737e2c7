package gvisor

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/runtime/gvisor/protocol"
	"github.com/hutchbox/hutch/internal/runtime/hostside"
	"github.com/hutchbox/hutch/internal/sandbox"
)

const (
	// saveFormat 1 holds the writable layer as version 1 of gVisor's file system
	// checkpoint, which every later build must go on reading.
	saveFormat = 1
	// contentsName is written last, once the other files are known to be whole.
	contentsName = sandbox.FilesPrefix + ".json"
)

// contents describes a save.
type contents struct {
	Format int              `json:"format"`
	Build  string           `json:"build"`
	Sizes  map[string]int64 `json:"sizes"`
	// Unshared says that the machine has never had a share.
	Unshared bool `json:"unshared,omitempty"`
}

// saveFiles names the files of a save. Memory cannot do without the layer.
func saveFiles(memory bool) []string {
	if memory {
		return slices.Concat(protocol.LayerFiles, protocol.MemoryFiles)
	}
	return protocol.LayerFiles
}

func (m *machine) Save(ctx context.Context, dir string, parts sandbox.Parts) error {
	if !parts.Memory && !parts.Files {
		return errors.New("a save needs memory, files or both")
	}
	_, err := m.persist(ctx, func() (protocol.Reply, error) { return m.save(ctx, dir, parts.Memory) })
	return hostside.NoSpace(err)
}

func (m *machine) save(ctx context.Context, dir string, memory bool) (reply protocol.Reply, err error) {
	files := protocol.Files{}
	defer func() {
		if err != nil {
			for name := range files {
				_ = os.Remove(filepath.Join(dir, name))
			}
		}
		files.Close()
	}()
	create := func(name string) error {
		file, err := os.OpenFile(filepath.Join(dir, name), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
		if err == nil {
			files[name] = file
		}
		return err
	}
	for _, name := range saveFiles(memory) {
		if err := create(name); err != nil {
			return reply, err
		}
	}
	reply, lent, err := m.ask(ctx, protocol.Request{Op: protocol.Save}, files)
	lent.Close()
	if err != nil {
		return reply, err
	}
	m.changing.Lock()
	saved := contents{Format: saveFormat, Build: m.Build(), Sizes: map[string]int64{}, Unshared: m.record.Unshared}
	m.changing.Unlock()
	for name, file := range files {
		info, err := file.Stat()
		if err != nil {
			return reply, err
		}
		saved.Sizes[name] = info.Size()
	}
	if err := create(contentsName); err != nil {
		return reply, err
	}
	return reply, json.NewEncoder(files[contentsName]).Encode(saved)
}

// openSave opens, read-only, the files that from needs. The set is never nil.
func openSave(from sandbox.Origin) (protocol.Files, contents, error) {
	files, saved := protocol.Files{}, contents{}
	if from.Dir == "" {
		return files, saved, nil
	}
	data, err := os.ReadFile(filepath.Join(from.Dir, contentsName))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, saved, err
	}
	switch err := json.Unmarshal(data, &saved); {
	case saved.Format > saveFormat:
		return nil, saved, fault.New(fault.Damaged, "the save has format %d and this hutch reads up to %d; upgrade hutch", saved.Format, saveFormat)
	case err != nil:
		return nil, saved, fault.New(fault.Damaged, "the save's %s is missing or damaged; restore it from a backup", contentsName)
	case from.Memory && saved.Sizes[protocol.MemoryFiles[0]] == 0:
		return nil, saved, fmt.Errorf("%w: only files were saved", sandbox.ErrMemoryUnusable)
	case from.Memory && saved.Build != from.Build:
		return nil, saved, fmt.Errorf("%w: it belongs to runtime build %s, not %s", sandbox.ErrMemoryUnusable, saved.Build, from.Build)
	}
	for _, name := range saveFiles(from.Memory) {
		file, err := os.Open(filepath.Join(from.Dir, name))
		var info fs.FileInfo
		if err == nil {
			files[name] = file
			info, err = file.Stat()
		}
		if errors.Is(err, fs.ErrNotExist) || err == nil && info.Size() != saved.Sizes[name] {
			err = fault.New(fault.Damaged, "the save's %s is missing or not of the size written; restore it from a backup", name)
		}
		if err != nil {
			files.Close()
			return nil, saved, err
		}
	}
	return files, saved, nil
}

// whyRefused puts a kernel's refusal of saved memory in words for the caller.
func whyRefused(refusal string) string {
	if strings.Contains(refusal, "incompatible FeatureSet") {
		return "it was saved on a processor with other features"
	}
	return "the runtime refused it; the server's log has the details"
}
