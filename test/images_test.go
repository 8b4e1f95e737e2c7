package test

import (
	"archive/tar"
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/google/go-containerregistry/pkg/compression"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/hutchbox/hutch/test/harness"
	"github.com/hutchbox/hutch/test/registry"
)

// imageServer starts a server whose callers may pull from r.
func imageServer(t *testing.T, r *registry.Registry, flags ...string) *harness.Server {
	t.Helper()
	return harness.Start(t, harness.Options{Flags: append(flags, "--pool", "0", "--egress-allow-private", r.Host)})
}

func wantImageRefusal(t *testing.T, s *harness.Server, body harness.Object, status int, says string, headers ...string) {
	t.Helper()
	if reply := s.Call(t, "POST", "/v2/sandboxes", body, headers...); reply.Status != status || !strings.Contains(string(reply.Body), says) {
		t.Errorf("%v: got %v, want %d with %q", body["templateID"], reply, status, says)
	}
}

func mustSucceed(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func platformIndex(images map[string]v1.Image) v1.ImageIndex {
	var index v1.ImageIndex = empty.Index
	for _, architecture := range []string{"s390x", runtime.GOARCH} {
		if image := images[architecture]; image != nil {
			index = mutate.AppendManifests(index, mutate.IndexAddendum{Add: image, Descriptor: v1.Descriptor{Platform: &v1.Platform{OS: "linux", Architecture: architecture}}})
		}
	}
	return index
}

func TestImageRunsAsDockerWouldRunIt(t *testing.T) {
	r := registry.Start(t)
	s := imageServer(t, r, "--registry-mirror", "http://"+r.Host+"/hub")
	system := registry.System(t, "cat", "id", "ls", "stat")
	lower := registry.Layer(t,
		registry.Text("app/gone", ""), registry.Text("app/kept", "kept"), registry.Text("opaque/old", ""), registry.Text("opaque/sub/old", ""),
		registry.File{Header: tar.Header{Name: "app/tool", Mode: 0o4750, Uid: 7, Gid: 8}},
		registry.File{Header: tar.Header{Name: "link", Typeflag: tar.TypeSymlink, Linkname: "/app"}})
	upper := registry.Layer(t,
		registry.Text("app/.wh.gone", ""), registry.Text("link/through", ""),
		registry.Text("opaque/sub/new", ""), registry.Text("opaque/.wh..wh..opq", ""), registry.Text("opaque/new", ""),
		registry.File{Header: tar.Header{Name: "app/twin", Typeflag: tar.TypeLink, Linkname: "app/tool"}})
	config := v1.Config{User: "1234:99", WorkingDir: "/app", Env: []string{"PATH=/opt/bin:/bin", "GREETING=a=b c"}}
	r.Push(t, "hub/library/app:1", platformIndex(map[string]v1.Image{
		"s390x":        registry.ImageFor(t, "s390x", v1.Config{}, lower),
		runtime.GOARCH: registry.Image(t, config, system, lower, upper),
	}))

	box := s.Create(t, harness.Object{"templateID": "docker://app:1"})
	got := box.Run(t, `echo $(id -u):$(id -g) $PWD $PATH $GREETING; echo $(ls -A); echo $(cd /opaque; ls -A . sub); stat -c '%a %u:%g %h' twin`).OK(t)
	if want := "1234:99 /app /opt/bin:/bin a=b c\nkept through tool twin\n.: new sub sub: new\n4750 7:8 2"; got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}

	// It has no bash, no USER and no account but root.
	got = s.Script(t, `
		import { Sandbox } from "e2b";
		const sandbox = await Sandbox.create(process.env.IMAGE);
		await sandbox.files.write("note", "mine", { user: "user" });
		for (const [command, user] of [["id -un", undefined], ["id -un; cat ~/note", "user"]])
			console.log((await sandbox.commands.run(command, { user })).stdout.trim());
		await sandbox.pause();
		await sandbox.connect();
		console.log(await sandbox.files.read("/home/user/note"));
		await sandbox.kill();`, "IMAGE="+r.Push(t, "bare", registry.Image(t, v1.Config{}, system)))
	if want := "root\nuser\nmine\nmine"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
	if n := r.Count(registry.Digest(t, system)); n != 1 {
		t.Errorf("the shared layer was downloaded %d times", n)
	}
}

func TestPullIsSharedAndOutlivesItsRequest(t *testing.T) {
	r := registry.Start(t)
	s := imageServer(t, r, "--queue-timeout", "300ms")
	system := registry.System(t)
	id := r.Push(t, "slow", registry.Image(t, v1.Config{}, system))
	digest, release := registry.Digest(t, system), make(chan struct{})
	r.Intercept(func(_ http.ResponseWriter, req *http.Request) bool {
		if strings.Contains(req.URL.Path, digest) {
			select {
			case <-release:
			case <-req.Context().Done():
			}
		}
		return false
	})
	var creates sync.WaitGroup
	for range 5 {
		creates.Go(func() {
			if _, err := s.TryCreate(harness.Object{"templateID": id}); err == nil || !strings.Contains(err.Error(), "503") || !strings.Contains(err.Error(), id+" is being pulled") {
				t.Errorf("a create during the pull: %v", err)
			}
		})
	}
	creates.Wait()
	close(release)
	harness.Eventually(t, func() error {
		if list := s.CLI(t, "template", "ls").OK(t); !strings.Contains(list, id) {
			return fmt.Errorf("the image is not listed:\n%s", list)
		}
		return nil
	})
	s.Create(t, harness.Object{"templateID": id}).Run(t, "true").OK(t)
	if manifests, layers := r.Count("/manifests/"), r.Count(digest); manifests != 1 || layers != 1 {
		t.Errorf("the manifest was read %d times and the layer %d", manifests, layers)
	}
}

func TestPrivateImageStaysWithItsProject(t *testing.T) {
	private, public := registry.Start(t), registry.Start(t)
	s := imageServer(t, private, "--egress-allow-private", public.Host)
	secret := registry.Layer(t, registry.Text("secret", "hunter2"))
	image := registry.Image(t, v1.Config{}, registry.System(t, "cat"), secret)
	id := private.Push(t, "team/app", image)
	private.RequirePassword("me", "right")
	with := func(login harness.Object) harness.Object {
		return harness.Object{"templateID": id, "fromImageRegistry": login}
	}

	wantImageRefusal(t, s, harness.Object{"templateID": id}, 403, "wants credentials")
	wantImageRefusal(t, s, with(harness.Object{"type": "registry", "username": "me", "password": "wrong"}), 403, "password is wrong")
	wantImageRefusal(t, s, with(harness.Object{"type": "aws", "awsAccessKeyId": "a", "awsSecretAccessKey": "b", "awsRegion": "c"}), 400, "type aws are not supported")
	box := s.Create(t, with(harness.Object{"type": "registry", "username": "me", "password": "right"}))
	if got := box.Run(t, "cat /secret").OK(t); got != "hunter2" {
		t.Errorf("got %q", got)
	}

	s.CLI(t, "project", "create", "other").OK(t)
	other := []string{"X-API-Key", s.CLI(t, "key", "create", "--project", "other").OK(t)}
	wantImageRefusal(t, s, harness.Object{"templateID": id}, 403, "wants credentials", other...)
	wantImageRefusal(t, s, harness.Object{"templateID": id + "@" + registry.Digest(t, image)}, 403, "wants credentials", other...)
	wantImageRefusal(t, s, harness.Object{"templateID": "docker://" + registry.Digest(t, image)}, 404, "no image with this digest", other...)
	// A registry that has the manifest but not the layer.
	copied, digest := public.Push(t, "copy", image), registry.Digest(t, secret)
	public.Intercept(func(w http.ResponseWriter, req *http.Request) bool {
		if strings.Contains(req.URL.Path, digest) {
			http.NotFound(w, req)
		}
		return strings.Contains(req.URL.Path, digest)
	})
	wantImageRefusal(t, s, harness.Object{"templateID": copied}, 404, "layer 2 of 2", other...)

	const account = `{"type": "service_account"}`
	private.RequirePassword("_json_key", account)
	s.Call(t, "POST", "/v2/sandboxes", with(harness.Object{"type": "gcp", "serviceAccountJson": account}), other...).Want(t, http.StatusCreated)

	// The CLI sends what Docker's configuration holds; the server reads none.
	private.RequirePassword("me", "right")
	config := harness.Dir(t)
	auths := fmt.Sprintf(`{"auths": {%q: {"auth": %q}}}`, private.Host, base64.StdEncoding.EncodeToString([]byte("me:right")))
	mustSucceed(t, os.WriteFile(filepath.Join(config, "config.json"), []byte(auths), 0o644))
	for i, args := range [][]string{{"template", "pull"}, {"create"}} {
		command := s.Command(append(args, private.Push(t, fmt.Sprint("team/app:", i), image))...)
		command.Env = append(command.Env, "DOCKER_CONFIG="+config)
		command.Run(t).OK(t)
	}
	if log := s.Log(); strings.Contains(log, "right") || strings.Contains(log, "service_account") {
		t.Errorf("the log holds a credential:\n%s", log)
	}
}

// Public registries work like this: tokens that expire, and layers on another host.
func TestPullFollowsTokensAndRedirects(t *testing.T) {
	r, storage := registry.Start(t), registry.Start(t)
	s := imageServer(t, r, "--egress-allow-private", storage.Host)
	noise := make([]byte, 9<<20)
	_, _ = rand.Read(noise)
	large, err := tarball.LayerFromOpener(registry.Layer(t, registry.Text("noise", string(noise))).Uncompressed, tarball.WithCompression(compression.ZStd), tarball.WithCompressedCaching)
	mustSucceed(t, err)
	image, digest := registry.Image(t, v1.Config{}, registry.System(t), large), registry.Digest(t, large)
	id := r.Push(t, "app", image)
	storage.Push(t, "app", image)
	var issued, downloads atomic.Int32
	r.Intercept(func(w http.ResponseWriter, req *http.Request) bool {
		token, isLarge := req.Header.Get("Authorization"), strings.Contains(req.URL.Path, digest)
		switch _, password, _ := req.BasicAuth(); {
		case req.URL.Path == "/token" && password == "right":
			fmt.Fprintf(w, `{"token": "t%d"}`, issued.Add(1))
		case !strings.HasPrefix(token, "Bearer t") || isLarge && token == "Bearer t1":
			w.Header().Set("WWW-Authenticate", `Bearer realm="http://`+r.Host+`/token",service="test"`)
			w.WriteHeader(http.StatusUnauthorized)
		case isLarge:
			http.Redirect(w, req, "http://"+storage.Host+req.URL.Path, http.StatusTemporaryRedirect)
		default:
			return false
		}
		return true
	})
	storage.Intercept(func(w http.ResponseWriter, req *http.Request) bool {
		if token := req.Header.Get("Authorization"); token != "" {
			t.Errorf("the other host was sent %q", token)
		}
		if downloads.Add(1) == 1 {
			_, _ = w.Write(noise[:1<<20])
			panic(http.ErrAbortHandler)
		}
		return false
	})
	with := func(password string) harness.Object {
		return harness.Object{"templateID": id, "fromImageRegistry": harness.Object{"type": "registry", "username": "me", "password": password}}
	}
	wantImageRefusal(t, s, with("wrong"), 403, "password is wrong")
	if s.Create(t, with("right")).ReadFile(t, "/noise") != string(noise) {
		t.Error("the large file differs")
	}
	s.CLI(t, "template", "rm", id).OK(t)
	wantImageRefusal(t, s, harness.Object{"templateID": id}, 403, "wants credentials")
}

func TestNamedRunKeepsItsImageThroughEviction(t *testing.T) {
	r := registry.Start(t)
	s := harness.NewServer(t, harness.Options{WithoutBase: true, Env: []string{"HUTCH_IMAGE_CACHE=1m"}})
	system, folder := registry.System(t, "cat"), harness.Dir(t)
	var ids []string
	for i := range 3 {
		ids = append(ids, r.Push(t, fmt.Sprint("task:", i), registry.Image(t, v1.Config{}, system, registry.Layer(t, registry.Text("task", fmt.Sprint(i))))))
	}
	run := func(args ...string) string {
		command := s.Command(append([]string{"run", "--name", "mine"}, args...)...)
		command.Dir = folder
		return command.Run(t).OK(t)
	}
	run("--template", ids[0], "--", "sh", "-c", "echo kept > /installed")
	s.CLI(t, "template", "pull", "--jobs", "1", ids[1], ids[2]).OK(t)
	if list := s.CLI(t, "template", "ls").OK(t); strings.Contains(list, ids[1]) {
		t.Errorf("nothing was evicted:\n%s", list)
	}
	if got := run("--", "cat", "/task", "/installed"); got != "0kept" {
		t.Errorf("got %q", got)
	}
}

func TestBadImagesAreNamedAndLeaveNothing(t *testing.T) {
	r, forbidden := registry.Start(t), registry.Start(t)
	closed := fmt.Sprint("127.0.0.1:", harness.Port())
	s := imageServer(t, r, "--max-image-size", "1m", "--egress-allow-private", closed, "--registry-mirror", "mirrored.test=http://"+r.Host)
	push := func(repository string, files ...registry.File) string {
		return r.Push(t, repository, registry.Image(t, v1.Config{}, registry.Layer(t, files...)))
	}
	tampered, redirected := registry.Layer(t, registry.Text("tampered", "")), registry.Layer(t, registry.Text("redirected", ""))
	tamperedDigest, redirectedDigest := registry.Digest(t, tampered), registry.Digest(t, redirected)
	r.Intercept(func(w http.ResponseWriter, req *http.Request) bool {
		switch {
		case strings.Contains(req.URL.Path, tamperedDigest):
			fmt.Fprint(w, "something else")
		case strings.Contains(req.URL.Path, redirectedDigest):
			http.Redirect(w, req, "http://"+forbidden.Host+req.URL.Path, http.StatusTemporaryRedirect)
		default:
			return false
		}
		return true
	})
	foreign := registry.ImageFor(t, "s390x", v1.Config{})
	stored := func() (files []string) {
		for _, pattern := range []string{"*.erofs", "pulled/*/*.*"} {
			found, _ := filepath.Glob(filepath.Join(s.Data, "images", pattern))
			files = append(files, found...)
		}
		return files
	}
	before := stored()
	for _, bad := range []struct {
		id     string
		status int
		says   string
	}{
		{"docker://" + r.Host + "/Upper", 400, "is not the name of an image"},
		{"docker://" + r.Host + "/a/../b", 400, "is not the name of an image"},
		{"docker-archive:/image.tar", 400, "the server reads no archive"},
		{"docker://" + r.Host + "/missing", 404, "does not have it"},
		{"docker://" + closed + "/app", 503, "the registry " + closed + " cannot be reached"},
		{forbidden.Push(t, "app", foreign), 400, forbidden.Host},
		{r.Push(t, "redirected", registry.Image(t, v1.Config{}, redirected)), 400, forbidden.Host},
		{"docker://mirrored.test/redirected", 400, forbidden.Host},
		{r.Push(t, "tampered", registry.Image(t, v1.Config{}, tampered)), 503, "checksum"},
		{r.Push(t, "foreign", foreign), 400, "linux/s390x"},
		{r.Push(t, "foreign-index", platformIndex(map[string]v1.Image{"s390x": foreign})), 400, "linux/s390x"},
		{push("bomb", registry.Text("zeros", string(make([]byte, 2<<20)))), 413, "layer 1 of 1"},
		{r.Push(t, "large", registry.Image(t, v1.Config{}, registry.System(t, "git"))), 413, "--max-image-size"},
		{push("dangling", registry.File{Header: tar.Header{Name: "a", Typeflag: tar.TypeLink, Linkname: "../../etc/passwd"}}), 400, "hard link"},
	} {
		wantImageRefusal(t, s, harness.Object{"templateID": bad.id}, bad.status, bad.says)
	}
	if n := forbidden.Count(""); n > 0 {
		t.Errorf("the forbidden registry had %d requests", n)
	}
	if after := stored(); len(after) != len(before) {
		t.Errorf("before: %v\nafter: %v", before, after)
	}
}

func TestImageCacheEvictsOnlyWhatNothingNeeds(t *testing.T) {
	r := registry.Start(t)
	s := imageServer(t, r, "--image-cache", "12m")
	system := registry.System(t, "cat")
	var ids []string
	for i := range 8 {
		ids = append(ids, r.Push(t, fmt.Sprint("task:", i), registry.Image(t, v1.Config{}, system, registry.Layer(t, registry.Text("task", fmt.Sprint(i))))))
	}
	box := s.Create(t, harness.Object{"templateID": ids[0]})
	box.Pause(t)
	// After a restart, only the sandbox's record speaks for its image.
	s.Stop(t)
	s.CLI(t, "template", "pull", "--jobs", "1", ids[1], ids[2], ids[3], ids[4]).OK(t)
	s.Start(t)
	pull := s.Command("template", "pull", "--jobs", "1", "--from", "-")
	pull.Stdin = "\ufeff# the tasks\r\n\r\n" + strings.Join(ids[5:], "\r\n")
	pull.Run(t).OK(t)

	list := s.CLI(t, "template", "ls").OK(t)
	if !strings.Contains(list, ids[0]) || strings.Contains(list, ids[1]) || !strings.Contains(list, ids[7]) {
		t.Errorf("want the paused sandbox's image and the newest, but not the oldest:\n%s", list)
	}
	var unneeded int64
	files, _ := filepath.Glob(filepath.Join(s.Data, "images", "*.erofs"))
	for _, file := range files {
		if info, err := os.Stat(file); err == nil && info.Size() < 100<<20 {
			unneeded += info.Size()
		}
	}
	if unneeded > 16<<20 {
		t.Errorf("the pulled images take %d bytes", unneeded)
	}
	box.Connect(t)
	evicted := s.Create(t, harness.Object{"templateID": ids[1]})
	if got := box.Run(t, "cat /task").OK(t) + evicted.Run(t, "cat /task").OK(t); got != "01" {
		t.Errorf("got %q", got)
	}
}

func TestRunTakesImagesAndArchivesWithNoServer(t *testing.T) {
	r := registry.Start(t)
	s := harness.NewServer(t, harness.Options{WithoutBase: true, User: true})
	dir := harness.Dir(t)
	marker := filepath.Join(dir, "marker")
	mustSucceed(t, os.WriteFile(marker, []byte("intact"), 0o644))
	harness.GiveToUser(t, dir, marker)
	system := registry.System(t, "cat")
	image := func(text string) v1.Image {
		return registry.Image(t, v1.Config{Env: []string{"KIND=" + text}}, system, registry.Layer(t,
			registry.File{Header: tar.Header{Name: "out", Typeflag: tar.TypeSymlink, Linkname: dir}},
			registry.Text("out/.wh.marker", ""), registry.Text("out/marker", "linked"), registry.Text("../../../.."+marker, text)))
	}
	tag, err := name.NewTag("saved.test/app:1")
	mustSucceed(t, err)
	mustSucceed(t, tarball.WriteToFile(dir+"/saved.tar", tag, image("saved")))
	for _, kind := range []string{"layout", "packed"} {
		index := mutate.AppendManifests(empty.Index, mutate.IndexAddendum{Add: platformIndex(map[string]v1.Image{runtime.GOARCH: image(kind)})})
		_, err = layout.Write(filepath.Join(dir, kind), index)
		mustSucceed(t, err)
	}
	harness.Cmd{Args: []string{"sh", "-ec", "tar -czf packed.tgz -C packed .; head -c 100000 saved.tar > cut.tar; chmod -R a+rX ."}, Dir: dir}.Run(t).OK(t)

	for kind, id := range map[string]string{
		"pulled": r.Push(t, "app", image("pulled")), "saved": "docker-archive:" + dir + "/saved.tar",
		"layout": "oci-archive:" + dir + "/layout", "packed": "oci-archive:" + dir + "/packed.tgz",
	} {
		if got := s.CLI(t, "run", "--template", id, "--", "sh", "-c", "echo $KIND; cat "+marker).OK(t); got != kind+"\n"+kind {
			t.Errorf("%s: got %q", id, got)
		}
	}
	if got := s.CLI(t, "template", "pull", "docker-archive:"+dir+"/saved.tar").OK(t); got != "docker://saved.test/app:1" {
		t.Errorf("the archive was loaded as %q", got)
	}
	s.CLI(t, "template", "pull", "--registry-mirror", "saved.test=http://"+r.Host, "docker://saved.test/app:1").OK(t)
	if r.Count("/app/manifests/1") > 0 {
		t.Error("a registry was asked about a name that came from an archive")
	}
	for file, says := range map[string]string{"cut.tar": "cut short", "marker": "not a tar file", "absent": "no such file"} {
		if got := s.CLI(t, "template", "pull", "docker-archive:"+dir+"/"+file); got.Code == 0 || !strings.Contains(got.Stderr, says) {
			t.Errorf("%s: %v", file, got)
		}
	}
	if text, _ := os.ReadFile(marker); string(text) != "intact" {
		t.Errorf("the host's file now holds %q", text)
	}
}
