package mcp

import (
	"cmp"
	"context"
	_ "embed" // for pythonCell
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/guestapi/filesystempb"
	"github.com/hutchbox/hutch/internal/ids"
	"github.com/hutchbox/hutch/internal/template"
)

type codeInput struct {
	Code     string `json:"code" jsonschema:"The source code."`
	Language string `json:"language,omitempty" jsonschema:"python (the default), javascript or bash. With the code interpreter's template also typescript, r or java."`
	Timeout  int    `json:"timeout_seconds,omitempty" jsonschema:"When to stop it: 50 by default, 3600 at most."`
}

// lacksInterpreter spares the usual templates a wait for a port that nothing opens.
func lacksInterpreter(name string) bool { return name == template.Base || name == template.Host }

func (s *session) runCode(ctx context.Context, in codeInput) (*reply, error) {
	timeout, err := timeoutOf(in.Timeout)
	if err != nil {
		return nil, err
	}
	in.Language = cmp.Or(strings.ToLower(strings.TrimSpace(in.Language)), "python")
	box, err := s.sandbox(ctx, timeout)
	if err != nil {
		return nil, err
	}
	before := box.pictures(ctx)
	var answer *reply
	if !box.plain.Load() {
		answer, err = box.runCell(ctx, in, timeout)
		if client.IsPortClosed(err) {
			box.plain.Store(true)
		}
	}
	if box.plain.Load() {
		answer, err = box.runProgram(ctx, in, timeout)
	}
	if err != nil {
		return nil, err
	}
	// A cell that saves a chart also displays it.
	if len(answer.images)+answer.leftOut == 0 {
		box.showNewPictures(ctx, before, answer)
	}
	if answer.failed {
		s.noteDenials(ctx, box, answer)
	}
	return answer, nil
}

// runCell uses the code interpreter, which interrupts a cell whose caller hangs up.
func (m *machine) runCell(ctx context.Context, in codeInput, timeout time.Duration) (*reply, error) {
	wanted, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var output clipped
	answer := &reply{}
	err := m.RunCell(wanted, in.Language, in.Code, func(event client.CellEvent) {
		switch event.Type {
		case "stdout", "stderr":
			fmt.Fprint(&output, event.Text)
		case client.CellEventTooLong:
			fmt.Fprintf(&output, "[hutch: a result of over %d MiB is left out; scale it down, or save it to a file]\n", client.MaxCellEvent>>20)
		case "error":
			answer.failed = true
			if !strings.Contains(event.Traceback, event.Value) || event.Traceback == "" {
				fmt.Fprintf(&output, "%s: %s\n", event.Name, event.Value)
			}
			fmt.Fprintln(&output, event.Traceback)
		case "result":
			if encoded := cmp.Or(event.PNG, event.JPEG); encoded != "" {
				data, _ := base64.StdEncoding.DecodeString(encoded) // show refuses what is no image
				answer.show("an image", data)
			} else {
				fmt.Fprintln(&output, cmp.Or(event.Text, event.Markdown, event.HTML))
			}
		}
	})
	answer.text = output.String()
	switch {
	case err == nil:
	case ctx.Err() != nil || client.Status(err) != 0:
		return nil, err
	case wanted.Err() != nil:
		answer.note("interrupted after %v, with its variables kept; give it a longer timeout_seconds", timeout)
	default:
		answer.note("%s", plain([]byte(reason(err))))
	}
	answer.failed = answer.failed || err != nil
	return answer, nil
}

//go:embed cell.py
var pythonCell string

// runners are scripts that run the file $1, with the source of cell.py in $2.
// Node reads it as input, so that it finds the working directory's packages.
var runners = map[string]string{
	"python":     `python3 -u -c "$2" "$1"`,
	"javascript": `node <"$1"`,
	"js":         `node <"$1"`,
	"bash":       `bash "$1"`,
}

// runProgram stands in for the code interpreter with a process for each call.
func (m *machine) runProgram(ctx context.Context, in codeInput, timeout time.Duration) (*reply, error) {
	runner, known := runners[in.Language]
	if !known {
		return nil, fmt.Errorf("this sandbox runs python, javascript and bash, not %.40q; typescript, r and java need the template %s", in.Language, template.Interpreter)
	}
	file := "/tmp/code-" + ids.Token(4)
	code := strings.ReplaceAll(strings.TrimPrefix(in.Code, "\ufeff"), "\r\n", "\n")
	if err := m.WriteFile(ctx, client.Path{Name: file}, strings.NewReader(code)); err != nil {
		return nil, err
	}
	command := shell(`exec 2>&1; trap 'rm -f "$1"' EXIT; ` + runner)
	command.Args = append(command.Args, "run_code", file)
	if in.Language == "python" {
		command.Args = append(command.Args, pythonCell)
	}
	answer, err := m.run(ctx, command, timeout)
	if err == nil {
		answer.note("this template has no code interpreter, so files last between calls but variables do not")
	}
	return answer, err
}

// stamp tells one version of a file from another.
type stamp struct{ size, modified int64 }

var pictureEndings = []string{".png", ".jpg", ".jpeg", ".gif", ".webp"}

// pictures lists the image files in the working directory and /tmp. A directory
// that cannot be listed has none.
func (m *machine) pictures(ctx context.Context) map[string]stamp {
	ctx, cancel := context.WithTimeout(ctx, grace)
	defer cancel()
	found := map[string]stamp{}
	for _, dir := range []string{"", "/tmp"} {
		entries, _ := m.Entries(ctx, dir)
		for _, entry := range entries {
			if entry.GetType() == filesystempb.FileType_FILE_TYPE_FILE && slices.Contains(pictureEndings, strings.ToLower(path.Ext(entry.GetName()))) {
				found[entry.GetPath()] = stamp{entry.GetSize(), entry.GetModifiedTime().AsTime().UnixNano()}
			}
		}
	}
	return found
}

func (m *machine) showNewPictures(ctx context.Context, before map[string]stamp, answer *reply) {
	ctx, cancel := context.WithTimeout(ctx, briefCall)
	defer cancel()
	after := m.pictures(ctx)
	maps.DeleteFunc(after, func(name string, now stamp) bool { return before[name] == now })
	names := slices.SortedFunc(maps.Keys(after), func(a, b string) int {
		return cmp.Or(cmp.Compare(after[a].modified, after[b].modified), cmp.Compare(a, b))
	})
	for _, name := range names[:min(len(names), maxImages)] {
		shown := len(answer.images)
		data, err := m.readUpTo(ctx, name, maxImageBytes)
		if name = fmt.Sprintf("%.200q", name); err != nil && !errors.Is(err, errTooLong) {
			answer.note("%s could not be read", name)
		} else if answer.show(name, data); len(answer.images) > shown {
			answer.note("image %d is %s", len(answer.images), name)
		}
	}
	if more := len(names) - maxImages; more > 0 {
		answer.note("it saved %d more images; view one with read_file", more)
	}
}

var errTooLong = errors.New("the file is too long")

// readUpTo returns errTooLong, with one byte more than most, for a longer file.
func (m *machine) readUpTo(ctx context.Context, name string, most int64) ([]byte, error) {
	file, err := m.ReadFile(ctx, client.Path{Name: name})
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, most+1))
	if err == nil && int64(len(data)) > most {
		err = errTooLong
	}
	return data, err
}
