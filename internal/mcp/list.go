package mcp

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/hutchbox/hutch/internal/guestapi/filesystempb"
	"github.com/hutchbox/hutch/internal/termtext"
)

const (
	maxDepth  = 10
	maxListed = 500
)

// bulky directories would crowd out the rest of a listing.
var bulky = []string{".git", "node_modules", "__pycache__", ".venv"}

type listInput struct {
	Path  string `json:"path,omitempty" jsonschema:"The directory. The default is the working directory, usually /home/user."`
	Depth int    `json:"depth,omitempty" jsonschema:"How many levels to list: 1 by default, 10 at most."`
}

// listFiles goes level by level, so that a cut listing lacks the deepest entries.
func (s *session) listFiles(ctx context.Context, in listInput) (*reply, error) {
	if in.Depth < 0 || in.Depth > maxDepth {
		return nil, fmt.Errorf("depth must be from 1 to %d", maxDepth)
	}
	box, ctx, cancel, err := s.briefly(ctx)
	defer cancel()
	if err != nil {
		return nil, err
	}
	type directory struct {
		path, shown string
		level       int
	}
	answer := &reply{}
	var lines []string
	room := maxText
walk:
	for queue := []directory{{path: in.Path, level: 1}}; len(queue) > 0; queue = queue[1:] {
		dir := queue[0]
		entries, err := box.Entries(ctx, dir.path)
		if err != nil && (dir.level == 1 || ctx.Err() != nil) {
			return nil, err
		} else if err != nil {
			lines = append(lines, dir.shown+" (could not be listed)")
		}
		for _, entry := range entries {
			name := dir.shown + termtext.Escape(entry.GetName())
			var line string
			switch {
			case entry.GetIsSymlink():
				line = name + " -> " + termtext.Escape(entry.GetSymlinkTarget())
			case entry.GetType() != filesystempb.FileType_FILE_TYPE_DIRECTORY:
				line = fmt.Sprintf("%s (%d bytes)", name, entry.GetSize())
			default:
				line = name + "/"
				if dir.level < in.Depth && !slices.Contains(bulky, entry.GetName()) {
					queue = append(queue, directory{entry.GetPath(), line, dir.level + 1})
				}
			}
			if room -= len(line) + 1; room < 0 || len(lines) >= maxListed {
				answer.note("the list was cut after %d entries; list a subdirectory, or run find", len(lines))
				break walk
			}
			if lines = append(lines, line); len(lines) == 1 {
				answer.text = "In " + shorten(termtext.Escape(path.Dir(entry.GetPath())), maxError) + ":\n"
			}
		}
	}
	if len(lines)+len(answer.notes) == 0 {
		answer.note("the directory is empty")
	}
	slices.Sort(lines)
	answer.text += strings.Join(lines, "\n")
	return answer, nil
}
