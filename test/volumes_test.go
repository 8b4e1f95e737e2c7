package test

import (
	"errors"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hutchbox/hutch/test/harness"
)

func asRootAndRootless(t *testing.T, test func(t *testing.T, user bool)) {
	t.Parallel()
	for name, user := range map[string]bool{"root": false, "rootless": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, user)
		})
	}
}

func TestVolumesThroughTheSDK(t *testing.T) {
	asRootAndRootless(t, func(t *testing.T, user bool) {
		s := harness.Start(t, harness.Options{User: user, Flags: []string{"--pool", "1", "--volume-size", "32m", "--volume-files", "400"}})
		s.NodeTest(t, "test/sdk/volumes.test.mjs")
		wantOnlyPlainFiles(t, filepath.Join(s.Data, "volumes"))
	})
}

// wantOnlyPlainFiles fails t if a guest has left on the host anything but
// directories, links and regular files without privilege.
func wantOnlyPlainFiles(t *testing.T, dir string) {
	t.Helper()
	find := harness.Cmd{Args: []string{"find", dir, "-type", "b,c,p,s", "-o", "-type", "f", "-perm", "/6000"}}
	if found := find.Run(t).OK(t); found != "" {
		t.Errorf("on the host: %s", found)
	}
}

func TestHostMountsAreUsedAsTheirOwnerAndNoFurther(t *testing.T) {
	asRootAndRootless(t, func(t *testing.T, user bool) {
		top := harness.Dir(t)
		work, docs, secret := top+"/work", top+"/docs", top+"/secret"
		err := errors.Join(os.Mkdir(work, 0o700), os.Mkdir(docs, 0o700), os.Mkdir(secret, 0o755),
			os.WriteFile(docs+"/guide", []byte("private"), 0o600), os.WriteFile(secret+"/key", []byte("MARKER"), 0o644),
			os.Symlink(secret, work+"/out"), syscall.Mkfifo(docs+"/pipe", 0o666))
		listener, listenErr := net.ListenUnix("unix", &net.UnixAddr{Name: docs + "/socket"})
		if err = errors.Join(err, listenErr); err != nil {
			t.Fatal(err)
		}
		defer listener.Close()
		harness.GiveToUser(t, work, docs, docs+"/guide", docs+"/pipe", docs+"/socket")
		s := harness.Start(t, harness.Options{User: user, Flags: []string{"--pool", "0", "--allow-mount", work + ":rw," + docs}})

		for mount, refusal := range map[string]string{secret + ":/m": "--allow-mount", work + "/out:/m": "--allow-mount", docs + ":/m:rw": "read-only"} {
			s.Call(t, "POST", "/sandboxes", harness.Object{"templateID": "base", "metadata": harness.Object{"hutch.mounts": mount}}).
				Want(t, http.StatusForbidden, refusal)
		}

		box := s.Create(t, sized("mounts", work+":/work:rw,"+work+":/view,"+docs+":/docs"))
		box.Run(t, "cat /docs/guide >/work/users; cat /view/users").OK(t)
		box.RunAs(t, "root", "cp /bin/true /work/roots; chmod 6755 /work/roots; /work/roots").OK(t)
		box.Pause(t)
		box.Connect(t)
		box.Run(t, "echo ' again' >>/work/users").OK(t)
		for script, refusal := range map[string]string{
			"chmod 777 /docs/guide": "Read-only",
			"touch /docs/new":       "Read-only",
			"mount -o remount,rw,bind /view; echo x >/view/users": "Read-only",
			"ln /docs/guide /work/guide":                          "cross-device",
			"cat /work/out/key /.hutch/shares/*/../secret/key":    "No such file",
			"mknod /work/null c 1 3":                              "not permitted",
			"cat /docs/pipe":                                      "not permitted",
			python(`import socket; socket.socket(socket.AF_UNIX).connect("/docs/socket")`): "Error",
		} {
			if result := box.RunAs(t, "root", script); result.Code == 0 || !strings.Contains(result.Stderr, refusal) || result.Stdout != "" {
				t.Errorf("%s: %v", script, result)
			}
		}

		if text, _ := os.ReadFile(work + "/users"); string(text) != "private again\n" {
			t.Errorf("the host sees %q", text)
		}
		owners := harness.Cmd{Args: []string{"stat", "-c", "%u:%g", work, work + "/users", work + "/roots"}}.Run(t).OK(t)
		if owner, _, _ := strings.Cut(owners, "\n"); strings.Count(owners, owner) != 3 {
			t.Errorf("the directory and what the guest made in it belong to %q", owners)
		}
		wantOnlyPlainFiles(t, work)
		_ = listener.SetDeadline(time.Now().Add(50 * time.Millisecond))
		if _, err := listener.Accept(); err == nil {
			t.Error("the guest reached a socket on the host")
		}
	})
}

func TestRootsDirectoryIsNeverUsedAsRoot(t *testing.T) {
	t.Parallel()
	dir := harness.Dir(t)
	if err := errors.Join(os.WriteFile(dir+"/public", []byte("public"), 0o644), os.WriteFile(dir+"/private", []byte("MARKER"), 0o600)); err != nil {
		t.Fatal(err)
	}
	s := harness.Start(t, harness.Options{Flags: []string{"--pool", "0", "--allow-mount", dir + ":rw"}})
	s.Call(t, "POST", "/sandboxes", harness.Object{"templateID": "base", "metadata": harness.Object{"hutch.mounts": dir + ":/m:rw"}}).
		Want(t, http.StatusBadRequest, "belongs to root")
	if result := s.Create(t, sized("mounts", dir+":/m")).RunAs(t, "root", "cat /m/public /m/private"); result.Stdout != "public" {
		t.Errorf("the guest read %v", result)
	}
}
