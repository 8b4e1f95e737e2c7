package test

import (
	"archive/tar"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"

	"github.com/hutchbox/hutch/test/harness"
)

func TestCopyRoundTripsATree(t *testing.T) {
	harness.NeedsRoot(t, "whose command line may use the test's own files")
	s := harness.Shared(t)
	a, b, dir := s.Create(t, nil), s.Create(t, nil), harness.Dir(t)
	cliMust(t, os.MkdirAll(dir+"/src/sub/empty", 0o755))
	cliMust(t, os.WriteFile(dir+"/src/sub/run.sh", []byte("#!/bin/sh\necho ran\n"), 0o755))
	cliMust(t, os.WriteFile(dir+"/src/a: b\n日本語", []byte(cliNoise(3<<20)), 0o600))
	cliMust(t, os.Symlink("sub/run.sh", dir+"/src/link"))

	wantPrinted(t, s.CLI(t, "cp", dir+"/src", a.ID+":"), "")
	wantPrinted(t, a.Run(t, "~/src/link; stat -c %U ~/src/sub/empty"), "ran\nuser")
	wantPrinted(t, s.CLI(t, "cp", a.ID+":src", b.ID+":/opt/new/name"), "")
	wantPrinted(t, s.CLI(t, "cp", b.ID+":/opt/new/name/", dir+"/back"), "")
	wantPrinted(t, s.CLI(t, "cp", b.ID+":/opt/new/name/.", dir+"/contents"), "")
	for _, copied := range []string{"back", "contents"} {
		wantPrinted(t, harness.Cmd{Args: []string{"diff", "-r", "--no-dereference", "src", copied}, Dir: dir}.Run(t), "")
	}
	wantPrinted(t, harness.Cmd{Args: []string{dir + "/back/link"}}.Run(t), "ran")

	wantPrinted(t, withStdin(s.Command("cp", "-", a.ID+":piped"), "through").Run(t), "")
	wantPrinted(t, s.CLI(t, "cp", a.ID+":piped", "-"), "through")

	wantOneLine(t, s.CLI(t, "cp", a.ID+":missing", dir), 1, "missing")
	wantOneLine(t, s.CLI(t, "cp", dir+"/missing", a.ID+":"), 1, "missing", "no such file")
	wantOneLine(t, s.CLI(t, "cp", "a", "b"), 2, "SANDBOX:PATH")
}

func TestCopyLeavesOutLinksThatLeadOutside(t *testing.T) {
	harness.NeedsRoot(t, "whose command line may use the test's own files")
	s := harness.Shared(t)
	b, dir := s.Create(t, nil), harness.Dir(t)
	b.Run(t, `mkdir -p out/d; cd out; ln -s .. d/up; ln -s d/up/.. chained; ln -s ../x "$(printf 'up\033[2J')"; ln -s /x absolute`).OK(t)
	got := s.CLI(t, "cp", b.ID+":out", dir)
	got.OK(t)
	wantMentions(t, got.Stderr, "chained", `up\x1b[2J`, "absolute", "--all-links")
	wantPrinted(t, harness.Cmd{Args: []string{"find", ".", "-type", "l"}, Dir: dir}.Run(t), "./out/d/up")
}

// The mock stands for a guest whose daemon has been replaced.
func TestCopyRefusesNamesThatWereNotAskedFor(t *testing.T) {
	harness.NeedsRoot(t, "whose command line may use the test's own files")
	for _, names := range [][]string{{"marker"}, {"out/", "out/../marker"}, {"out", "marker"}} {
		mock := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path != "/hutch/v1/archive" {
				_ = json.NewEncoder(w).Encode(harness.Object{"sandbox": harness.Object{"sandboxID": "imock", "state": "running", "envdAccessToken": "t"}})
				return
			}
			archive := tar.NewWriter(w)
			for _, name := range names {
				header := &tar.Header{Name: name, Mode: 0o755, Typeflag: tar.TypeReg}
				if strings.HasSuffix(name, "/") {
					header.Typeflag = tar.TypeDir
				}
				_ = archive.WriteHeader(header)
			}
			_ = archive.Close()
		}))
		dir := harness.Dir(t)
		cliMust(t, os.WriteFile(dir+"/marker", []byte("mine"), 0o644))
		command := harness.NewServer(t, harness.Options{WithoutBase: true}).Command("cp", "imock:out", dir)
		wantOneLine(t, withVariables(command, "HUTCH_URL="+mock.URL, "HUTCH_API_KEY=k").Run(t), 1, "not asked for")
		mock.Close()
		if text, _ := os.ReadFile(dir + "/marker"); string(text) != "mine" {
			t.Errorf("%q overwrote a file beside the target", names)
		}
	}
}
