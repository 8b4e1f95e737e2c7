package mcp

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/hutchbox/hutch/internal/client"
)

const (
	// maxEdited bounds a file before and after an edit, which is made in memory.
	maxEdited = 8 << 20
	// maxSkipped bounds how far into a file read_file looks for a line.
	maxSkipped = 256 << 20
	sniffed    = 512
)

var errNoPath = errors.New("path is empty")

// briefly returns the sandbox, and a context for a call that runs nothing.
func (s *session) briefly(ctx context.Context) (*machine, context.Context, context.CancelFunc, error) {
	box, err := s.sandbox(ctx, 0)
	ctx, cancel := context.WithTimeout(ctx, briefCall)
	return box, ctx, cancel, err
}

// encodingOf returns what a byte order mark names, and otherwise leaves bytes as they are.
func encodingOf(start []byte) encoding.Encoding {
	switch {
	case bytes.HasPrefix(start, []byte{0xff, 0xfe}):
		return unicode.UTF16(unicode.LittleEndian, unicode.UseBOM)
	case bytes.HasPrefix(start, []byte{0xfe, 0xff}):
		return unicode.UTF16(unicode.BigEndian, unicode.UseBOM)
	}
	return encoding.Nop
}

type readInput struct {
	Path   string `json:"path" jsonschema:"The file. A relative path starts from the working directory, usually /home/user."`
	Offset int    `json:"offset,omitempty" jsonschema:"The first line to return, counted from 1."`
	Limit  int    `json:"limit,omitempty" jsonschema:"The most lines to return."`
}

func (s *session) readFile(ctx context.Context, in readInput) (*reply, error) {
	if in.Path == "" {
		return nil, errNoPath
	}
	if in.Offset < 0 || in.Limit < 0 {
		return nil, errors.New("offset and limit cannot be negative; for the end of a file, run tail")
	}
	box, ctx, cancel, err := s.briefly(ctx)
	defer cancel()
	if err != nil {
		return nil, err
	}
	file, err := box.ReadFile(ctx, client.Path{Name: in.Path})
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return view(file, in)
}

// view shows a file as an image or as lines of text.
func view(file io.Reader, in readInput) (*reply, error) {
	content := bufio.NewReader(file)
	start, err := content.Peek(sniffed)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	switch form := encodingOf(start); {
	case imageType(start) != "":
		data, err := io.ReadAll(io.LimitReader(content, maxImageBytes+1))
		answer := &reply{}
		answer.show("the image", data)
		answer.failed = len(answer.images) == 0
		return answer, err
	case form == encoding.Nop && bytes.IndexByte(start, 0) >= 0:
		return nil, errors.New("this is a binary file; examine it with run_command or run_code")
	default:
		return readLines(transform.NewReader(content, form.NewDecoder()), max(in.Offset, 1), in.Limit)
	}
}

// readLines returns whole lines from the first on, and says where it stopped.
func readLines(file io.Reader, first, most int) (*reply, error) {
	content := bufio.NewReaderSize(file, maxText)
	answer := &reply{}
	var text []byte
	for number, skipped := 1, 0; ; {
		line, err := content.ReadSlice('\n')
		long, last := errors.Is(err, bufio.ErrBufferFull), errors.Is(err, io.EOF)
		switch {
		case err != nil && !long && !last:
			return nil, err
		case last && len(line) == 0:
		case number < first:
			if skipped += len(line); skipped > maxSkipped {
				return nil, fmt.Errorf("line %d is over %d MiB into the file; run sed or tail to see it", first, maxSkipped>>20)
			}
		case len(text) == 0 && long:
			text, last = wholeCharacters(line), true
			answer.note("line %d was cut after %d bytes; run cut to see the rest of it, or go on with offset %d", number, len(text), number+1)
		case len(text)+len(line) > maxText || most > 0 && number-first == most:
			last = true
			answer.note("these are lines %d to %d, and there are more; go on with offset %d", first, number-1, number)
		default:
			text = append(text, line...)
		}
		if len(line) > 0 && !long {
			number++
		}
		if !last {
			continue
		}
		if len(text) == 0 && skipped == 0 {
			answer.note("the file is empty")
		} else if len(text) == 0 {
			answer.note("the file has only %d lines", max(number-1, 1))
		}
		answer.text = strings.TrimPrefix(strings.ToValidUTF8(string(text), "\ufffd"), "\ufeff")
		return answer, nil
	}
}

type writeInput struct {
	Path    string `json:"path" jsonschema:"The file. A relative path starts from the working directory, usually /home/user."`
	Content string `json:"content" jsonschema:"All of its text."`
}

func (s *session) writeFile(ctx context.Context, in writeInput) (*reply, error) {
	if in.Path == "" {
		return nil, errNoPath
	}
	box, ctx, cancel, err := s.briefly(ctx)
	defer cancel()
	if err != nil {
		return nil, err
	}
	s.editing.Lock()
	defer s.editing.Unlock()
	return says("Wrote %d bytes.", len(in.Content)), box.writeWhole(ctx, in.Path, []byte(in.Content))
}

// writeWhole does not stop halfway for a cancellation.
func (m *machine) writeWhole(ctx context.Context, name string, content []byte) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	ctx, cancel := lingering(ctx, grace)
	defer cancel()
	return m.WriteFile(ctx, client.Path{Name: name}, bytes.NewReader(content))
}

type editInput struct {
	Path       string `json:"path" jsonschema:"The file. A relative path starts from the working directory, usually /home/user."`
	OldText    string `json:"old_text" jsonschema:"The text to replace, exactly as in the file, with enough around it to be unique."`
	NewText    string `json:"new_text" jsonschema:"What takes its place."`
	ReplaceAll bool   `json:"replace_all,omitempty" jsonschema:"Replace every occurrence."`
}

func (s *session) editFile(ctx context.Context, in editInput) (*reply, error) {
	if in.Path == "" {
		return nil, errNoPath
	}
	if in.OldText == "" {
		return nil, errors.New("old_text is empty; to make a new file, use write_file")
	}
	box, ctx, cancel, err := s.briefly(ctx)
	defer cancel()
	if err != nil {
		return nil, err
	}
	s.editing.Lock()
	defer s.editing.Unlock()
	content, err := box.readUpTo(ctx, in.Path, maxEdited)
	if errors.Is(err, errTooLong) {
		err = errTooLongToEdit
	}
	if err != nil {
		return nil, err
	}
	content, answer, err := edit(content, in)
	if err != nil {
		return nil, err
	}
	return answer, box.writeWhole(ctx, in.Path, content)
}

var errTooLongToEdit = fmt.Errorf("edit_file takes and leaves files of up to %d MiB; use run_command or run_code", maxEdited>>20)

// edit changes no byte outside the replaced text.
func edit(content []byte, in editInput) ([]byte, *reply, error) {
	form := encodingOf(content)
	text, err := form.NewDecoder().String(string(content))
	if again, _ := form.NewEncoder().String(text); err != nil || again != string(content) {
		return nil, nil, errors.New("the file begins as UTF-16 but is not; use run_command or run_code")
	}
	before, after := in.OldText, in.NewText
	// Models write \n whatever the file has.
	crlf := strings.NewReplacer("\r\n", "\r\n", "\n", "\r\n")
	if ends := strings.Count(text, "\r\n"); ends > 0 && (ends == strings.Count(text, "\n") || !strings.Contains(text, before)) {
		before, after = crlf.Replace(before), crlf.Replace(after)
	}
	at, count := strings.Index(text, before), strings.Count(text, before)
	switch {
	case count == 0:
		return nil, nil, errors.New("old_text is not in the file; read it again, and copy the text with its spaces and tabs")
	case !in.ReplaceAll && at != strings.LastIndex(text, before):
		return nil, nil, fmt.Errorf("old_text occurs %d times; add the lines around it, or set replace_all", max(count, 2))
	case int64(len(text))+int64(count)*int64(len(after)-len(before)) > maxEdited:
		return nil, nil, errTooLongToEdit
	}
	line := strings.Count(text[:at], "\n") + 1
	answer := says("Replaced the text at line %d.", line)
	if count > 1 {
		answer = says("Replaced %d occurrences, the first at line %d.", count, line)
	}
	edited, err := form.NewEncoder().String(strings.ReplaceAll(text, before, after))
	return []byte(edited), answer, err
}
