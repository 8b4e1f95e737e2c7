package gvisor

import (
	"os"
	"path/filepath"
	"testing"
)

func TestLinkingAProgramIsNotTakenForWritingIt(t *testing.T) {
	dir := t.TempDir()
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	path := filepath.Join(dir, runtimeProgram)
	must(os.WriteFile(path, []byte("runtime"), 0o700))
	must(os.WriteFile(filepath.Join(dir, guestProgram), []byte("guest"), 0o700))
	p, err := openPrograms(dir)
	must(err)
	defer p.close()
	written := func() string {
		_, written, err := p.stamp()
		must(err)
		return written
	}

	before := written()
	must(os.Link(path, path+".link"))
	if written() != before {
		t.Error("a hard link looks like a write")
	}
	must(os.WriteFile(path, []byte("another runtime"), 0o700))
	if written() == before {
		t.Error("a write went unnoticed")
	}
}
