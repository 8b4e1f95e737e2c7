package dockerfile

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"
)

// project returns a folder of files, beside which lies one called secret.
func project(t *testing.T, files map[string]string) string {
	t.Helper()
	dir := filepath.Join(t.TempDir(), "project")
	files["../secret"] = "secret"
	for name, text := range files {
		path := filepath.Join(dir, name)
		if err := errors.Join(os.MkdirAll(dir, 0o755), os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o644)); err != nil {
			t.Fatal(err)
		}
	}
	if err := os.Symlink("../secret", filepath.Join(dir, "way-out")); err != nil {
		t.Fatal(err)
	}
	return dir
}

func mustRead(t *testing.T, dir string) *Plan {
	t.Helper()
	plan, err := Read(Options{Path: dir})
	if err != nil {
		t.Fatal(err)
	}
	return plan
}

func TestWhatCannotBeBuiltIsNamed(t *testing.T) {
	const docker, dev = "Dockerfile", ".devcontainer.json"
	for _, c := range []struct{ file, text, want string }{
		{docker, "", "Dockerfile: file with no instructions"},
		{docker, "ARG A", "has no FROM"},
		{docker, "FROM $A", "--build-arg"},
		{docker, "FROM a\nRNU x", "line 2: unknown instruction: RNU"},
		{docker, "FROM a\n\nONBUILD RUN x", "Dockerfile:3: the instruction ONBUILD is not supported"},
		{docker, "FROM a\nRUN --mount=type=secret,id=k x", "--mount=type=secret is not supported"},
		{docker, "FROM a\nRUN --network=none x", "--network is not supported"},
		{docker, "FROM a\nADD http://web.test/x /", "from a URL"},
		{docker, "FROM a\nCOPY absent /", "cannot copy absent"},
		{docker, "FROM a\nCOPY ../secret /", "cannot copy ../secret"},
		{docker, "FROM a\nCOPY way-out /", "escapes"},
		{docker, "FROM a\nCOPY way-* /", "escapes"},
		{docker, "FROM a\nCOPY ignored /", ".dockerignore leaves out"},
		{docker, "FROM a AS one\nCOPY --from=one / /", "earlier stage"},
		{docker, "FROM a\nRUN <<END\necho", "unterminated heredoc"},
		{dev, `{"image": "a"`, "not valid JSON"},
		{dev, `{"image": 1}`, "cannot be a JSON number"},
		{dev, `{}`, "neither an image"},
		{dev, `{"image": "a", "features": {"node": {}}}`, "features are not supported"},
		{dev, `{"dockerComposeFile": "c.yml"}`, "dockerComposeFile"},
		{dev, `{"build": {"dockerfile": "ignored", "context": ".."}}`, ".. is outside"},
		{dev, strings.Repeat("[", 1<<19), "lists and objects"},
	} {
		_, err := Read(Options{Path: project(t, map[string]string{c.file: c.text, "ignored": "", ".dockerignore": "ignored"})})
		if err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%.60q: got %v, want %q", c.text, err, c.want)
		}
	}
}

func TestFilesMeanTheSameHoweverTheyWereSaved(t *testing.T) {
	t.Setenv("TOKEN", "private")
	for name, text := range map[string]string{
		"Dockerfile":         "FROM a\nRUN echo é \\\n  b\nRUN <<END\none\nEND\n",
		".devcontainer.json": "// é\n{\"image\": \"a\", /* b */\n\"remoteEnv\": {\"T\": \"${localEnv:TOKEN:none}\"},}\n// end",
	} {
		want := mustRead(t, project(t, map[string]string{name: text})).Build
		if last := want.Stages[0].Steps[len(want.Stages[0].Steps)-1].Args; !strings.Contains(last[len(last)-1], "one") {
			t.Errorf("%s ends with the step %q", name, last)
		}
		windows := strings.ReplaceAll(text, "\n", "\r\n")
		wide, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(windows)
		for _, saved := range []string{windows, "\ufeff" + windows, wide} {
			if got := mustRead(t, project(t, map[string]string{name: saved})).Build; !reflect.DeepEqual(got, want) {
				t.Errorf("%q gave %+v, want %+v", saved, got, want)
			}
		}
	}
}

func TestUploadsAreNamedByContentAndNotByTime(t *testing.T) {
	dir := project(t, map[string]string{"Dockerfile": "FROM a\nCOPY src /", "src/f": "1"})
	hash := func() string { return mustRead(t, dir).Build.Stages[0].Steps[0].FilesHash }
	plan, first, file := mustRead(t, dir), hash(), filepath.Join(dir, "src/f")
	if err := os.Chtimes(file, time.Time{}, time.Unix(1, 0)); err != nil || hash() != first {
		t.Errorf("a new time changed the hash (%v)", err)
	}
	if err := os.WriteFile(file, []byte("2"), 0o644); err != nil || hash() == first {
		t.Errorf("new contents kept the hash (%v)", err)
	}
	if err := plan.Uploads[first].Pack(&bytes.Buffer{}); err == nil {
		t.Error("changed files were sent under their old hash")
	}
}

func TestAddUnpacksAnArchiveAndCopyDoesNot(t *testing.T) {
	var packed bytes.Buffer
	zipped := gzip.NewWriter(&packed)
	archive := tar.NewWriter(zipped)
	if err := errors.Join(archive.WriteHeader(&tar.Header{Name: "inside"}), archive.Close(), zipped.Close()); err != nil {
		t.Fatal(err)
	}
	for line, want := range map[string]string{"ADD a.tgz /": "inside", "COPY a.tgz /": "a.tgz", "ADD plain /": "plain"} {
		plan := mustRead(t, project(t, map[string]string{"Dockerfile": "FROM a\n" + line, "a.tgz": packed.String(), "plain": "text"}))
		var sent bytes.Buffer
		if err := plan.Uploads[plan.Build.Stages[0].Steps[0].FilesHash].Pack(&sent); err != nil {
			t.Fatal(err)
		}
		if header, err := tar.NewReader(&sent).Next(); err != nil || header.Name != want {
			t.Errorf("%s sent %+v (%v), want %s", line, header, err, want)
		}
	}
}
