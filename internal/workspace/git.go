package workspace

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

const gitName = ".git"

// git runs the host's git, with nothing that a repository's config could use to
// start another program.
type git struct {
	dir string
	env []string
	// as, if set, is the user to run as.
	as *syscall.Credential
}

// userGit is git in one of the user's own repositories.
func userGit(worktree string) git {
	return git{dir: worktree, env: []string{"GIT_DIR=" + gitName, "GIT_WORK_TREE=."}}
}

// ownersGit is userGit for writing. Root acts as the repository's owner, who
// must be able to change what it makes.
func ownersGit(worktree string) git {
	g := userGit(worktree)
	var st syscall.Stat_t
	if os.Geteuid() == 0 && syscall.Lstat(filepath.Join(worktree, gitName), &st) == nil && st.Uid != 0 {
		g = g.with("GIT_CONFIG_GLOBAL=/dev/null")
		g.as = &syscall.Credential{Uid: st.Uid, Gid: st.Gid}
	}
	return g
}

// scratchGit makes an empty bare repository in dir, which reads no one's config.
func scratchGit(ctx context.Context, dir, objectFormat string) (git, error) {
	g := git{dir: dir, env: []string{"GIT_DIR=.", "GIT_CONFIG_GLOBAL=/dev/null", "GIT_CONFIG_NOSYSTEM=1", "GIT_ATTR_NOSYSTEM=1", "HOME=" + dir, "XDG_CONFIG_HOME="}}
	_, err := g.output(ctx, nil, "init", "--quiet", "--bare", "--template=", "--object-format="+objectFormat)
	return g, err
}

func (g git) with(env ...string) git {
	g.env = slices.Concat(g.env, env)
	return g
}

func (g git) run(ctx context.Context, stdin io.Reader, stdout io.Writer, args ...string) error {
	inert := []string{"-c", "core.fsmonitor=false", "-c", "core.hooksPath=/dev/null", "-c", "gc.auto=0"}
	cmd := exec.CommandContext(ctx, "git", slices.Concat(inert, args)...)
	inherited := slices.DeleteFunc(os.Environ(), func(v string) bool {
		return strings.HasPrefix(v, "GIT_") && !strings.HasPrefix(v, "GIT_CONFIG_GLOBAL=") && !strings.HasPrefix(v, "GIT_CONFIG_NOSYSTEM=")
	})
	cmd.Env = slices.Concat(inherited, []string{"GIT_OPTIONAL_LOCKS=0", "GIT_ALLOW_PROTOCOL=", "GIT_NO_LAZY_FETCH=1", "GIT_NO_REPLACE_OBJECTS=1", "LC_ALL=C"}, g.env)
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: g.as}
	stderr := cappedBuffer{most: 2000}
	cmd.Dir, cmd.Stdin, cmd.Stdout, cmd.Stderr = g.dir, stdin, stdout, &stderr
	switch err := cmd.Run(); {
	case errors.Is(err, exec.ErrNotFound):
		return fmt.Errorf("this needs git; install it: %w", err)
	case err != nil:
		return fmt.Errorf("git %s in %s: %s (%w)", args[0], g.dir, strings.TrimSpace(stderr.String()), err)
	}
	return nil
}

func (g git) output(ctx context.Context, stdin io.Reader, args ...string) (string, error) {
	var stdout bytes.Buffer
	err := g.run(ctx, stdin, &stdout, args...)
	return stdout.String(), err
}

// query is output for a command whose status 1 only means "none".
func (g git) query(ctx context.Context, stdin io.Reader, args ...string) (string, error) {
	out, err := g.output(ctx, stdin, args...)
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.ExitCode() == 1 {
		err = nil
	}
	return out, err
}

// ignored returns those of paths, which are relative to the work tree, that its
// ignore rules match. A directory that is not there needs a final slash.
func (g git) ignored(ctx context.Context, paths []string) (map[string]bool, error) {
	var input bytes.Buffer
	for _, p := range paths {
		input.WriteString("./" + p + "\x00") // a leading colon would be magic
	}
	out, err := g.query(ctx, &input, "check-ignore", "--no-index", "--stdin", "-z")
	matched := map[string]bool{}
	for _, p := range splitNUL(out) {
		matched[strings.TrimPrefix(p, "./")] = true
	}
	return matched, err
}

// tracked returns the files in the index, and the directories above them with a
// final slash.
func (g git) tracked(ctx context.Context) (map[string]bool, error) {
	out, err := g.output(ctx, nil, "ls-files", "--cached", "-z")
	files := splitNUL(out)
	paths := make(map[string]bool, len(files))
	for _, file := range files {
		paths[file] = true
		for end := strings.LastIndexByte(file, '/'); end > 0 && !paths[file[:end+1]]; end = strings.LastIndexByte(file[:end], '/') {
			paths[file[:end+1]] = true
		}
	}
	return paths, err
}

func splitNUL(list string) []string {
	if list == "" {
		return nil
	}
	return strings.Split(strings.TrimSuffix(list, "\x00"), "\x00")
}

// cappedBuffer keeps the start of what is written to it.
type cappedBuffer struct {
	most int
	kept []byte
}

func (b *cappedBuffer) String() string { return string(b.kept) }

func (b *cappedBuffer) Write(p []byte) (int, error) {
	b.kept = append(b.kept, p[:min(len(p), b.most-len(b.kept))]...)
	return len(p), nil
}
