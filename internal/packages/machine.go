package packages

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	// maxFile is above a bundle of roots, and dpkg's list of a large system.
	maxFile = 32 << 20
	// askTimeout bounds a tool that is asked for its settings.
	askTimeout = 20 * time.Second
)

// machine is the user's variables and files, less all that leads into the repository.
type machine struct {
	env        map[string]string
	repository string
	// system is "/", except in tests.
	system string
}

func newMachine(env []string, repository string) machine {
	m := machine{env: map[string]string{}, repository: repository, system: "/"}
	for _, pair := range env {
		if name, value, _ := strings.Cut(pair, "="); value != "" {
			m.env[name] = value
		}
	}
	var path []string
	for _, dir := range filepath.SplitList(m.env["PATH"]) {
		if !m.inRepository(dir) {
			path = append(path, dir)
		}
	}
	m.env["PATH"] = strings.Join(path, ":")
	return m
}

// inRepository counts a relative path as in it, since that is where hutch runs.
func (m machine) inRepository(path string) bool {
	if !filepath.IsAbs(path) {
		return true
	}
	resolved, _ := filepath.EvalSymlinks(path)
	inside := func(p string) bool { return strings.HasPrefix(p+"/", m.repository+"/") }
	return m.repository != "" && (inside(filepath.Clean(path)) || inside(resolved))
}

// home returns a path in the home directory, or "" if there is none.
func (m machine) home(name string) string {
	if m.env["HOME"] == "" {
		return ""
	}
	return filepath.Join(m.env["HOME"], name)
}

// programs returns each program of that name on the PATH.
func (m machine) programs(name string) (found []string) {
	for _, dir := range filepath.SplitList(m.env["PATH"]) {
		if program, err := exec.LookPath(filepath.Join(dir, name)); err == nil && !m.inRepository(program) {
			found = append(found, program)
		}
	}
	return found
}

// ask runs a tool in "/", where it finds no project, and returns what it
// printed. The error is exec.ErrNotFound if it is not installed.
func (m machine) ask(ctx context.Context, extraEnv []string, program string, args ...string) (stdout, stderr string, err error) {
	if !filepath.IsAbs(program) {
		found := m.programs(program)
		if len(found) == 0 {
			return "", "", exec.ErrNotFound
		}
		program = found[0]
	}
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, program, args...)
	for name, value := range m.env {
		if name == "PATH" || !m.mentionsRepository(value) {
			cmd.Env = append(cmd.Env, name+"="+value)
		}
	}
	var out, diagnostics strings.Builder
	cmd.Env = append(append(cmd.Env, "LC_ALL=C"), extraEnv...)
	cmd.Dir, cmd.Stdout, cmd.Stderr, cmd.WaitDelay = "/", &out, &diagnostics, time.Second
	err = cmd.Run()
	return strings.TrimSpace(out.String()), diagnostics.String(), err
}

func (m machine) mentionsRepository(value string) bool {
	return m.repository != "" && (strings.Contains(value+"/", m.repository+"/") || filepath.IsAbs(value) && m.inRepository(value))
}

// noteSilence reports a tool that is installed and did not answer.
func (f *finder) noteSilence(err error) {
	if !errors.Is(err, exec.ErrNotFound) {
		f.note("it did not say which registry it uses; name one in its settings")
	}
}

// bytes returns a file's content, or nil if it is missing or must not be read.
func (f *finder) bytes(path string) []byte {
	if rest, ok := strings.CutPrefix(path, "~/"); ok {
		path = f.home(rest)
	}
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		return nil
	} else if err != nil {
		f.note("%v", err)
		return nil
	}
	defer file.Close()
	if f.inRepository(path) {
		f.note("did not read %s, which the repository could have written", path)
		return nil
	}
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil
	}
	content, err := io.ReadAll(io.LimitReader(file, maxFile+1))
	if err != nil || len(content) > maxFile {
		f.note("did not read %s, which is unreadable or over %d MiB", path, maxFile>>20)
		return nil
	}
	return content
}

var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// text returns a file as UTF-8 with plain line ends, however it was saved.
func (f *finder) text(path string) string {
	text, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), f.bytes(path))
	return lineEnds.Replace(string(text))
}

// trust adds the certificates in each file to the tool's roots.
func (f *finder) trust(paths ...string) {
	for _, path := range paths {
		if text := f.text(path); text != "" {
			f.roots = append(bytes.Clone(f.roots), text+"\n"...)
		}
	}
}

func (m machine) configHome(name string) string {
	return filepath.Join(cmp.Or(m.env["XDG_CONFIG_HOME"], m.home(".config"), os.DevNull), name)
}
