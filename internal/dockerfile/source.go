// Package dockerfile turns a Dockerfile or a devcontainer.json, and the folder
// that it copies from, into a build request and its uploads. It runs where the
// files are; the server does the building.
package dockerfile

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// maxFile bounds a Dockerfile, a .dockerignore and a devcontainer.json.
const maxFile = 1 << 20

// Options say what to build.
type Options struct {
	// Path is a folder, or a file to take as File with its folder.
	Path string
	// File is a Dockerfile, or a devcontainer.json if it ends in ".json". If it
	// is empty, it is looked for in Path.
	File string
	// Args are values for ARG, and Target the stage to build if not the last.
	Args   map[string]string
	Target string
}

var usualNames = []string{"Dockerfile", "Containerfile", "e2b.Dockerfile", ".devcontainer/devcontainer.json", ".devcontainer.json"}

// Read plans a build.
func Read(o Options) (*Plan, error) {
	info, err := os.Stat(o.Path)
	if err != nil {
		return nil, fmt.Errorf("cannot build from %s: %w", o.Path, cause(err))
	}
	if !info.IsDir() {
		o.File, o.Path = cmp.Or(o.File, o.Path), filepath.Dir(o.Path)
	}
	for _, name := range usualNames {
		if _, err := os.Stat(filepath.Join(o.Path, name)); err == nil && o.File == "" {
			o.File = filepath.Join(o.Path, name)
		}
	}
	if o.File == "" {
		return nil, fmt.Errorf("%s has no Dockerfile or devcontainer.json; name one with --file", o.Path)
	}
	text, err := readText(o.File)
	if err != nil {
		return nil, err
	}
	if strings.EqualFold(filepath.Ext(o.File), ".json") {
		return readDevcontainer(o, text)
	}
	return compile(o, text)
}

// readText returns a file as UTF-8 with plain line ends, however it was saved.
func readText(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("cannot read %s: %w", path, cause(err))
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(file, unicode.BOMOverride(transform.Nop)), maxFile+1))
	switch {
	case err != nil:
		return nil, fmt.Errorf("cannot read %s: %w", path, cause(err))
	case len(text) > maxFile:
		return nil, fmt.Errorf("%s is over the limit of 1 MiB", path)
	case bytes.IndexByte(text, 0) >= 0:
		return nil, fmt.Errorf("%s is not text; save it as UTF-8", path)
	}
	return []byte(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(text))), nil
}

// cause leaves out the path, which the message already has.
func cause(err error) error {
	if pathErr, ok := err.(*os.PathError); ok { //nolint:errorlint // only the outermost
		return pathErr.Err
	}
	return err
}
