package workspace

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
)

// Patch writes changes as a git diff against the user's folder. With binary set
// it is one that git apply takes; without, binary files are only named. Folders
// and refused changes have no form in it. Call it only from Review's callback.
func (w *Work) Patch(ctx context.Context, changes []Change, binary bool, out io.Writer) error {
	host, err := os.OpenRoot(w.Root())
	if err != nil {
		return err
	}
	defer host.Close()
	dir, err := w.tempDir()
	if err != nil {
		return err
	}
	g, err := scratchGit(ctx, dir, "sha1")
	if err != nil {
		return err
	}
	stream, feed := io.Pipe()
	fed := make(chan error)
	go func() {
		buffered := bufio.NewWriter(feed)
		err := errors.Join(
			w.writeTree(buffered, "old", changes, func(c Change) (Entry, error) {
				if c.Conflict == neverSeen {
					return Entry{}, nil // a diff is often passed on, so it holds no secret
				}
				return w.contents().take(host, c.Path)
			}),
			w.writeTree(buffered, "new", changes, func(c Change) (Entry, error) { return c.New, nil }),
			buffered.Flush(),
		)
		fed <- errors.Join(feed.Close(), err)
	}()
	err = g.run(ctx, stream, io.Discard, "fast-import", "--quiet")
	_ = stream.Close()
	if err = errors.Join(err, <-fed); err != nil {
		return err
	}
	args := []string{"diff-tree", "-r", "--patch", "--find-renames", "--no-ext-diff", "--no-textconv", "--no-color"}
	if binary {
		args = append(args, "--binary")
	}
	return g.run(ctx, nil, out, append(args, "refs/sides/old", "refs/sides/new")...)
}

// writeTree writes one side of changes as a commit, in git fast-import's language.
func (w *Work) writeTree(out io.Writer, side string, changes []Change, entryOf func(Change) (Entry, error)) error {
	if _, err := fmt.Fprintf(out, "commit refs/sides/%s\ncommitter hutch <> 0 +0000\ndata 0\n", side); err != nil {
		return err
	}
	for _, c := range changes {
		if c.Refused != "" {
			continue
		}
		e, err := entryOf(c)
		if err == nil && e.Digest != "" {
			err = w.writeBlob(out, c.Path, e)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (w *Work) writeBlob(out io.Writer, p Path, e Entry) error {
	f, err := os.Open(w.contents().path(e))
	if err != nil {
		return err
	}
	defer f.Close()
	mode := "100644"
	if e.Kind == Link {
		mode = "120000"
	} else if e.Mode&0o100 != 0 {
		mode = "100755"
	}
	var quoted strings.Builder
	for _, b := range []byte(p) {
		fmt.Fprintf(&quoted, `\%03o`, b)
	}
	if _, err := fmt.Fprintf(out, "M %s inline \"%s\"\ndata %d\n", mode, quoted.String(), e.Size); err != nil {
		return err
	}
	_, err = io.CopyN(out, f, e.Size)
	return err
}
