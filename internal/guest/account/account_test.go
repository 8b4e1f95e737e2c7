package account

import (
	"os"
	"path/filepath"
	"reflect"
	"testing"

	"connectrpc.com/connect"
)

func image(t *testing.T, files map[string]string) (root string, defaults *Defaults) {
	t.Helper()
	root = t.TempDir()
	if err := os.Mkdir(filepath.Join(root, "etc"), 0o755); err != nil {
		t.Fatal(err)
	}
	for name, text := range files {
		if err := os.WriteFile(filepath.Join(root, "etc", name), []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	return root, NewDefaults(NewDatabase(root))
}

var nodeImage = map[string]string{
	"passwd": "# comment\r\nbroken\r\nnode:x:1000:1000::/home/node:/bin/sh",
	"group":  "node:x:1000:\r\nstaff:x:50:other,node\r\n",
}

func TestUsersAreFoundAsADockerfileNamesThem(t *testing.T) {
	_, defaults := image(t, nodeImage)
	node := User{"node", "/home/node", 1000, 1000, []uint32{1000, 50}}
	for spec, want := range map[string]User{
		"":           {"root", "/root", 0, 0, []uint32{0}},
		"node":       node,
		"1000":       node,
		"node:staff": {"node", "/home/node", 1000, 50, []uint32{50}},
		"77:88":      {"77", "/", 77, 88, []uint32{88}},
	} {
		if got, err := defaults.Caller(spec); err != nil || !reflect.DeepEqual(got.User, want) {
			t.Errorf("%q: got %+v, %v", spec, got.User, err)
		}
	}
	for _, spec := range []string{"nosuch", "node:nosuch", "4294967295", "-1"} {
		if _, err := defaults.Caller(spec); connect.CodeOf(err) != connect.CodeUnauthenticated {
			t.Errorf("%q: got %v", spec, err)
		}
	}
}

func TestTheUsualAccountIsMadeOnFirstUse(t *testing.T) {
	root, defaults := image(t, nodeImage)
	for range 2 {
		if got, err := defaults.Caller("user"); err != nil || got.UID != 1001 || got.GID != 1001 || got.Home != "/home/user" {
			t.Fatalf("got %+v, %v", got.User, err)
		}
	}
	passwd, _ := os.ReadFile(filepath.Join(root, "etc/passwd"))
	if want := nodeImage["passwd"] + "\nuser:x:1001:1001::/home/user:/bin/sh\n"; string(passwd) != want {
		t.Errorf("passwd is %q", passwd)
	}
}

func TestLaterVariablesWin(t *testing.T) {
	_, defaults := image(t, nodeImage)
	defaults.SetTemplate(Template{
		User: "node", CopyPath: true, System: map[string]string{"A": "hutch", "S": "hutch"},
		Env: map[string]string{"A": "img", "B": "img", "C": "img", "PATH": "/img"},
	})
	defaults.SetSandboxEnv(map[string]string{"B": "box", "C": "box"})
	caller, _ := defaults.Caller("")
	want := map[string]string{
		"A": "img", "B": "box", "C": "cmd", "S": "hutch", "PATH": "/img", PathCopy: "/img",
		"HOME": "/home/node", "USER": "node", "LOGNAME": "node",
	}
	if got := caller.Env(map[string]string{"C": "cmd"}); !reflect.DeepEqual(got, want) {
		t.Errorf("got %v", got)
	}
}

func TestRelativePathsBeginAtHomeAndEmptyOnesAtTheWorkdir(t *testing.T) {
	caller := Caller{User: User{Home: "/home/u"}, template: Template{Workdir: "/app"}}
	for path, want := range map[string]string{
		"": "/app", ".": "/home/u", "~": "/home/u", "~/a": "/home/u/a", "~a": "/home/u/~a", "a/../b/": "/home/u/b", "/x//y": "/x/y",
	} {
		if got := caller.Path(path); got != want {
			t.Errorf("%q: got %q, want %q", path, got, want)
		}
	}
}
