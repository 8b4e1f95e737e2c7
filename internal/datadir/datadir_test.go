package datadir

import (
	"errors"
	"os"
	"strings"
	"testing"
)

func open(t *testing.T) Dir {
	t.Helper()
	d, err := Open(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	return d
}

func TestNewerFormatIsRefusedUntouched(t *testing.T) {
	d := open(t)
	if err := os.WriteFile(d.Path("FORMAT"), []byte("2\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := Open(string(d)); err == nil || !strings.Contains(err.Error(), "upgrade hutch") {
		t.Fatalf("got %v", err)
	}
	if text, _ := os.ReadFile(d.Path("FORMAT")); string(text) != "2\n" {
		t.Fatalf("the format became %q", text)
	}
}

func TestOnlyOneServerHoldsTheDirectory(t *testing.T) {
	d := open(t)
	if d.Serving() {
		t.Fatal("serving before any server")
	}
	unlock, err := d.LockServer()
	if err != nil || !d.Serving() {
		t.Fatalf("first lock: %v; serving: %t", err, d.Serving())
	}
	if _, err := d.LockServer(); err == nil || !strings.Contains(err.Error(), "another hutch server") {
		t.Fatalf("second lock: %v", err)
	}
	if err := unlock(); err != nil || d.Serving() {
		t.Fatalf("unlock: %v; serving: %t", err, d.Serving())
	}
}

func TestSweepsSkipHeldRuns(t *testing.T) {
	d := open(t)
	runs := map[string]*Run{}
	for _, name := range []string{"alive", "dead"} {
		run, err := d.NewRun()
		if err == nil {
			err = run.Publish(RunInfo{Name: name})
		}
		if err != nil {
			t.Fatal(err)
		}
		runs[name] = run
	}
	_ = runs["dead"].lock.Unlock()

	if live, err := d.LiveRuns(); err != nil || len(live) != 1 || live[0].Name != "alive" {
		t.Fatalf("live: %v, %v", live, err)
	}
	abandoned, err := d.AbandonedRuns()
	if err != nil || len(abandoned) != 1 || abandoned[0].Path != runs["dead"].Path {
		t.Fatalf("abandoned: %v, %v", abandoned, err)
	}
	if err := runs["alive"].Remove(); err != nil {
		t.Fatal(err)
	}
}

func TestSomebodyElsesDirectoryIsRefusedUntouched(t *testing.T) {
	d := Dir(t.TempDir())
	experiment := d.Path("runs", "experiment")
	err := errors.Join(os.MkdirAll(experiment, 0o755), os.MkdirAll(d.Path("volumes", "lost+found"), 0o755),
		os.WriteFile(d.Path("server.log"), nil, 0o644), os.Chmod(string(d), 0o755))
	if err != nil {
		t.Fatal(err)
	}
	if _, err := Open(string(d)); err == nil || !strings.Contains(err.Error(), `"runs"`) {
		t.Fatalf("got %v", err)
	}
	info, _ := os.Stat(string(d))
	if entries, _ := os.ReadDir(string(d)); len(entries) != 3 || info.Mode().Perm() != 0o755 {
		t.Fatalf("it now has mode %v and holds %v", info.Mode(), entries)
	}
	if err := os.Remove(experiment); err != nil {
		t.Fatal(err)
	}
	if _, err := Open(string(d)); err != nil {
		t.Fatalf("with only empty folders and a log: %v", err)
	}
}
