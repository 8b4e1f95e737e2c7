package workspace

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// opaqueAttr marks a directory that shows nothing of the layers beneath it.
const opaqueAttr = "user.overlay.opaque"

// mask builds the layer that lies between the user's folder and the sandbox's changes.
type mask struct{ dir, root string }

// at returns where p goes, having made the directories above it like the
// user's, since the overlay shows theirs in place of those.
func (m mask) at(p Path) (string, error) {
	if p != top {
		parent := filepath.Join(m.dir, string(p.dir()))
		if _, err := os.Lstat(parent); errors.Is(err, fs.ErrNotExist) {
			if _, err := m.at(p.dir()); err != nil {
				return "", err
			}
			if err := mirrorDir(parent, filepath.Join(m.root, string(p.dir()))); err != nil {
				return "", err
			}
		}
	}
	return filepath.Join(m.dir, string(p)), nil
}

func mirrorDir(dir, like string) error {
	info, err := os.Stat(like)
	if err != nil {
		return err
	}
	if err := os.Mkdir(dir, 0o700); err != nil {
		return err
	}
	return os.Chmod(dir, info.Mode().Perm()|0o700)
}

// hide makes a whiteout, which anyone may since Linux 5.8.
func (m mask) hide(p Path) error {
	at, err := m.at(p)
	if err == nil {
		err = unix.Mknod(at, unix.S_IFCHR, 0)
	}
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return fmt.Errorf("hiding %s: %w", p, err)
	}
	return nil
}

// standIn makes a .git for r that has its history, branches and index as they
// are now, and none of its credentials, hooks or logs. It borrows the objects
// from guestObjects.
func (m mask) standIn(ctx context.Context, r *repo, guestObjects string, hidden []Hidden) error {
	dir, err := m.at(r.path.join(gitName))
	if err != nil {
		return err
	}
	for _, sub := range []string{"objects/info", "refs", "info"} {
		err = errors.Join(err, os.MkdirAll(filepath.Join(dir, sub), 0o755))
	}
	if err != nil {
		return err
	}
	if err := unix.Setxattr(dir, opaqueAttr, []byte("y"), 0); err != nil {
		return fmt.Errorf("hutch's data directory needs a file system with extended attributes; choose another with --data: %w", err)
	}
	for name, text := range map[string]string{
		"HEAD": r.head, "packed-refs": r.refs, "config": r.guestConfig(), "objects/info/alternates": guestObjects + "\n",
	} {
		err = errors.Join(err, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
	}
	copies := map[string][]string{r.gitDir: {"index", "info/sparse-checkout"}}
	copies[r.commonDir] = append(copies[r.commonDir], "shallow", "info/exclude", "info/attributes")
	entries, _ := os.ReadDir(r.gitDir)
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), "sharedindex.") {
			copies[r.gitDir] = append(copies[r.gitDir], entry.Name())
		}
	}
	for from, names := range copies {
		for _, name := range names {
			err = errors.Join(err, copyIfRegular(filepath.Join(dir, name), from, name))
		}
	}
	if err != nil {
		return err
	}
	return keepInIndex(ctx, r, dir, hidden)
}

// copyIfRegular copies a file from within dir, with its time, by which git
// judges how far to trust an index.
func copyIfRegular(to, dir, name string) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	from, info, err := openRegular(root, Path(name))
	if err != nil {
		return nil //nolint:nilerr // each of these files is optional
	}
	defer from.Close()
	out, err := os.OpenFile(to, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return err
	}
	_, err = io.Copy(out, from)
	return errors.Join(err, out.Close(), os.Chtimes(to, info.ModTime(), info.ModTime()))
}

// keepInIndex tells the sandbox's git that hidden tracked files are absent on
// purpose, so that it never commits their deletion.
func keepInIndex(ctx context.Context, r *repo, standIn string, hidden []Hidden) error {
	asked := map[Path]bool{}
	for _, h := range hidden {
		if h.Why == Asked {
			asked[h.Path] = true
		}
	}
	if len(asked) == 0 {
		return nil
	}
	var files strings.Builder
	for name := range r.tracked {
		for p := range r.path.join(name).upwards {
			if asked[p] && !strings.HasSuffix(name, "/") {
				files.WriteString(name + "\x00")
				break
			}
		}
	}
	if files.Len() == 0 {
		return nil
	}
	index := filepath.Join(standIn, "index")
	info, err := os.Stat(index)
	if err != nil {
		return err
	}
	// Writing an index runs the config's filters on recent files, so git gets an
	// empty folder for its work tree. The old time has the sandbox's git check them.
	g := git{dir: filepath.Join(standIn, "refs"), env: []string{"GIT_DIR=" + r.gitDir, "GIT_WORK_TREE=.", "GIT_INDEX_FILE=" + index}}
	_, err = g.output(ctx, strings.NewReader(files.String()), "update-index", "--no-split-index", "--skip-worktree", "-z", "--stdin")
	return errors.Join(err, os.Chtimes(index, info.ModTime(), info.ModTime()))
}
