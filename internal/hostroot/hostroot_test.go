package hostroot

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func write(t *testing.T, host, name, text string, mode fs.FileMode) {
	t.Helper()
	path := filepath.Join(host, name)
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), mode)); err != nil {
		t.Fatal(err)
	}
}

func TestSkeletonHoldsWhatProgramsNeedAndNoHostSecret(t *testing.T) {
	host, dir := t.TempDir(), t.TempDir()
	needed := []string{"etc/ld.so.cache", "etc/ssl/certs/ca-certificates.crt", "etc/python3.11/sitecustomize.py"}
	for _, name := range needed {
		write(t, host, name, "public", 0o644)
	}
	for _, name := range []string{
		"etc/shadow", "etc/passwd", "etc/hosts", "etc/resolv.conf", "etc/machine-id", "etc/profile", "etc/pip.conf",
		"etc/ssl/private/site.key", "etc/python3.11/other", "etc/python3-tokens", "home/me/.netrc", "root/.bashrc", "usr/bin/tool", "sbin/tool",
	} {
		write(t, host, name, "SECRET", 0o644)
	}
	write(t, host, "etc/ssl/certs/unreadable.pem", "SECRET", 0o640)
	write(t, host, "etc/ssl/certs/with-key.pem", "-----BEGIN EC PRIVATE KEY-----\nSECRET", 0o644)
	err := errors.Join(
		os.Symlink("usr/bin", filepath.Join(host, "bin")),
		os.Symlink(filepath.Join(host, "etc/shadow"), filepath.Join(host, "etc/localtime")),
		os.Symlink(filepath.Join(host, "home/me"), filepath.Join(host, "etc/fonts")))
	if err != nil {
		t.Fatal(err)
	}

	shown, err := skeletonOf(host, dir)
	if err != nil || !slices.Equal(shown, []string{"/usr", "/sbin"}) {
		t.Fatalf("shown: %v, %v", shown, err)
	}
	for _, name := range needed {
		if text, err := os.ReadFile(filepath.Join(dir, name)); string(text) != "public" {
			t.Errorf("%s: %q, %v", name, text, err)
		}
	}
	if target, _ := os.Readlink(filepath.Join(dir, "bin")); target != "usr/bin" {
		t.Errorf("/bin leads to %q", target)
	}
	err = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		text, err := os.ReadFile(path)
		if strings.Contains(string(text), "SECRET") {
			t.Errorf("%s was copied", path)
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
}

func TestRevisionChangesWithThePackagesAlone(t *testing.T) {
	host := t.TempDir()
	var revisions []string
	for _, name := range []string{"var/lib/dpkg/status", "var/log/syslog", "var/lib/dpkg/status"} {
		write(t, host, name, strings.Repeat("x", len(revisions)), 0o644)
		revision, err := revisionOf(host)
		if err != nil {
			t.Fatal(err)
		}
		revisions = append(revisions, revision)
	}
	if revisions[0] != revisions[1] || revisions[1] == revisions[2] {
		t.Errorf("revisions: %v", revisions)
	}
}

func TestShowsOnlySystemDirectories(t *testing.T) {
	for path, want := range map[string]bool{"/usr/local/var/hutch": true, "/usr": true, "/usrdata": false, "/var/lib/hutch": false} {
		if Shows(path) != want {
			t.Errorf("Shows(%s) should be %v", path, want)
		}
	}
}
