package setup

import (
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

const ca = "-----BEGIN CERTIFICATE-----\ngateway\n-----END CERTIFICATE-----\n"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// image makes a root. A text that begins with "->" is a link.
func image(t *testing.T, files map[string]string) Root {
	t.Helper()
	root := Root(t.TempDir())
	for name, text := range files {
		must(t, os.MkdirAll(filepath.Dir(root.path(name)), 0o755))
		if target, ok := strings.CutPrefix(text, "->"); ok {
			must(t, os.Symlink(target, root.path(name)))
		} else {
			must(t, os.WriteFile(root.path(name), []byte(text), 0o644))
		}
	}
	return root
}

// prepare runs every step, and returns the variables and the regular files.
func prepare(t *testing.T, root Root) (env, files map[string]string) {
	t.Helper()
	must(t, root.Directories())
	must(t, root.Network("box"))
	env, err := root.Trust([]byte(ca))
	must(t, err)
	_, err = root.LoginPath()
	must(t, err)
	files = map[string]string{}
	must(t, filepath.WalkDir(string(root), func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			text, _ := os.ReadFile(path)
			files[strings.TrimPrefix(path, string(root))] = string(text)
		}
		return err
	}))
	return env, files
}

func TestEveryKindOfImageTrustsTheGatewayOnceAndKeepsItsRoots(t *testing.T) {
	for name, c := range map[string]struct {
		files          map[string]string
		bundle, anchor string
		roots          string
	}{
		"empty": {nil, bundles[0], anchors[0], ""},
		"alpine": {map[string]string{
			bundles[0]: "roots", "/etc/ssl/cert.pem": "->certs/ca-certificates.crt", "/etc/profile": "export PATH=/bin",
			"/etc/resolv.conf": "->../run/missing",
		}, bundles[0], anchors[0], "roots\n"},
		"fedora": {map[string]string{
			bundles[1]: "roots\n", bundles[2]: "->../../ca-trust/extracted/pem/tls-ca-bundle.pem", anchors[1] + "/README": "",
		}, bundles[1], anchors[1], "roots\n"},
	} {
		t.Run(name, func(t *testing.T) {
			root := image(t, c.files)
			env, files := prepare(t, root)
			if env["SSL_CERT_FILE"] != c.bundle || files[c.bundle] != c.roots+ca || files[c.anchor+"/"+caName] != ca || files[env["NODE_EXTRA_CA_CERTS"]] != ca {
				t.Errorf("variables %v, files %q", env, files)
			}
			if !strings.HasPrefix(files["/etc/resolv.conf"], "nameserver ") {
				t.Errorf("resolv.conf is %q", files["/etc/resolv.conf"])
			}
			if _, again := prepare(t, root); !maps.Equal(files, again) {
				t.Errorf("a second run changed %q to %q", files, again)
			}
		})
	}
}

func TestHostsKeepsWhatTheUserAdded(t *testing.T) {
	_, files := prepare(t, image(t, map[string]string{"/etc/hosts": "127.0.0.1 localhost db # box"}))
	if got := files["/etc/hosts"]; got != "127.0.0.1 localhost db # box\n127.0.0.1\tbox\n" {
		t.Errorf("got %q", got)
	}
}

func TestPathSurvivesAProfileThatOverwritesIt(t *testing.T) {
	for profile, want := range map[string]string{
		"if true; then\n  PATH=\"/bin\"\nfi\nfor f in $ROOT/etc/profile.d/*.sh; do . $f; done\n": "/image:/extra",
		"export PATH=/bin":  "/image",
		"PATH=$PATH:/added": "/image:/added",
	} {
		root := image(t, map[string]string{"/etc/profile": profile, "/etc/profile.d/extra.sh": "PATH=$PATH:/extra"})
		copyPath, err := root.LoginPath()
		must(t, err)
		shell := exec.Command("/bin/sh", "-c", ". $ROOT/etc/profile; printf %s $PATH")
		if shell.Env = []string{"PATH=/image", "ROOT=" + string(root)}; copyPath {
			shell.Env = append(shell.Env, "HUTCH_PATH=/image")
		}
		if got, err := shell.Output(); string(got) != want || err != nil {
			t.Errorf("%q: got %q, %v", profile, got, err)
		}
	}
}
