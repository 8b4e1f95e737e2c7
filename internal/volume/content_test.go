package volume_test

import (
	"errors"
	"io"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/iotest"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/volume"
)

type content struct {
	*rig
	t      *testing.T
	volume volume.Volume
	// files is where a guest would make things.
	files string
}

func newContent(t *testing.T, flags ...string) content {
	r := newRig(t, flags...)
	v := must(r.Create(t.Context(), "p", "v"))
	return content{rig: r, t: t, volume: v, files: filepath.Join(r.dir(v), "data")}
}

func (c content) send(request string, body io.Reader) *httptest.ResponseRecorder {
	method, route, _ := strings.Cut(request, " ")
	r := httptest.NewRequest(method, volume.ContentPrefix+c.volume.ID+"/"+route, body)
	r.Header.Set("Authorization", "Bearer "+c.volume.Token)
	w := httptest.NewRecorder()
	c.ServeHTTP(w, r)
	return w
}

func (c content) want(request, body string, status int, text string) {
	c.t.Helper()
	if w := c.send(request, strings.NewReader(body)); w.Code != status || !strings.Contains(w.Body.String(), text) {
		c.t.Errorf("%.80s: got %d %.300s, want %d %s", request, w.Code, w.Body, status, text)
	}
}

func TestContentCallsFollowTheContract(t *testing.T) {
	c := newContent(t)
	c.want("PUT file?path=/a/b/f", "x", 404, `directory \"/a/b\" was not found`)
	c.want("POST dir?path=/a/b", "", 404, "force")
	c.want("POST dir?path=/a/b&force=true&uid=7&mode=448", "", 201, `"mode":448,"uid":7,"gid":1000`)
	c.want("POST dir?path=/a/b&force=true", "", 201, `"uid":7`)
	c.want("POST dir?path=/a", "", 409, `"code":"409"`)
	c.want("POST dir?path=/", "", 409, "already exists")
	c.want("PUT file?path=a//b/f&mode=256&uid=0", "one", 201, `"name":"f","type":"file","path":"/a/b/f","size":3,"mode":256,"uid":0`)
	c.want("PUT file?path=/a/b/f", "two", 409, "already exists")
	c.want("PUT file?path=/a/b/f&force=true", "three", 201, `"size":5,"mode":256,"uid":0`)
	c.want("PUT file?path=/a&force=true", "", 409, "is a directory")
	c.want("POST dir?path=/a/b/f/g&force=true", "", 409, "not a directory")
	c.want("GET file?path=/a/b/f", "", 200, "three")
	c.want("PATCH path?path=/a/b/f", "\ufeff{\"gid\": 5, \"mode\": 2541}\r\n", 200, `"mode":2541,"uid":0,"gid":5`)
	c.want("GET dir?path=/&depth=3", "", 200, `"path":"/a/b/f"`)
	c.want("GET path?path=/", "", 200, `"type":"directory"`)
	c.want("DELETE path?path=/a", "", 204, "")
	c.want("DELETE path?path=/a", "", 404, "not found")
	c.want("GET dir?path=/", "", 200, "[]")
	if used := must(c.Usage(c.volume)); used.Bytes != 0 || used.Files != 0 {
		t.Errorf("the emptied volume holds %+v", used)
	}
}

func TestBadContentCallsNameTheCause(t *testing.T) {
	c := newContent(t)
	c.want("PUT file?path=/f", "", 201, "")
	for request, text := range map[string]string{
		"GET file":                                    "path is required",
		"GET file?path=%zz":                           "malformed",
		"GET file?path=a%00":                          "NUL",
		"GET file?path=/f&path=/g":                    "more than once",
		"GET file?path=/":                             "not a regular file",
		"GET file?path=" + strings.Repeat("n", 300):   "too long",
		"POST dir?path=" + strings.Repeat("n/", 3000): "too long",
		"GET dir?path=/f":                             "not a directory",
		"GET dir?path=/&depth=0":                      "depth",
		"PUT file?path=/g&mode=0644":                  "decimal",
		"PUT file?path=/g&uid=-1":                     "uid",
		"PUT file?path=/g&gid=4294967295":             "gid",
		"PUT file?path=/g&force=yes":                  "force",
		"PUT file?path=/g&append=true":                "append",
		"PATCH path?path=/f":                          "JSON object",
		"DELETE path?path=/..":                        "top of a volume",
	} {
		c.want(request, "", 400, text)
	}
	c.want("PATCH path?path=/f", `{"owner": 1}`, 400, "JSON object")
	c.want("PATCH path?path=/f", `{"mode": 1.5}`, 400, "mode")
	c.want("POST file?path=/f", "", 405, "GET, PUT")
	c.want("GET files?path=/f", "", 404, "no such route")
	c.want("GET path?path=/g", "", 404, "not found")
}

func TestTokenOpensOnlyItsOwnVolume(t *testing.T) {
	c := newContent(t)
	for _, token := range []string{"", "wrong", must(c.Create(t.Context(), "p", "other")).Token} {
		c.volume.Token = token
		c.want("PUT file?path=/f", "x", 401, "Bearer")
	}
	if made := must(os.ReadDir(c.files)); len(made) > 0 {
		t.Errorf("made %v", made)
	}
}

func TestFailedUploadChangesNothing(t *testing.T) {
	c := newContent(t, "--volume-size=1m", "--volume-files=3")
	c.want("PUT file?path=/f", "old", 201, "")
	c.want("PUT file?path=/f&force=true", strings.Repeat("x", 2<<20), 507, "--volume-size")
	for status, body := range map[int]io.Reader{
		507: io.MultiReader(strings.NewReader(strings.Repeat("x", 2<<20))), // of unstated length
		400: io.MultiReader(strings.NewReader("half"), iotest.ErrReader(io.ErrUnexpectedEOF)),
	} {
		if w := c.send("PUT file?path=/f&force=true", body); w.Code != status {
			t.Errorf("got %d %s, want %d", w.Code, w.Body, status)
		}
	}
	c.want("GET file?path=/f", "", 200, "old")
	c.want("POST dir?path=/a/b", "", 404, "")
	c.want("POST dir?path=/a/b&force=true", "", 201, "")
	c.want("PUT file?path=/g", "", 507, "--volume-files")
}

func TestGuestsLinksAndPipesCannotSteerTheServer(t *testing.T) {
	c := newContent(t)
	outside := t.TempDir()
	check(t, os.WriteFile(outside+"/file", []byte("MARKER"), 0o600))
	check(t, errors.Join(
		os.Symlink(outside, c.files+"/absolute"), os.Symlink("../../../../../../../.."+outside, c.files+"/relative"),
		os.Symlink("../ledger", c.files+"/ledger"), os.Symlink("/dir", c.files+"/inside"), unix.Mkfifo(c.files+"/pipe", 0o600)))
	c.want("POST dir?path=/dir", "", 201, "")
	c.want("PUT file?path=/inside/file", "honest", 201, "")
	c.want("GET file?path=/dir/file", "", 200, "honest")
	for _, link := range []string{"absolute", "relative"} {
		for _, call := range []string{"GET file?", "PUT file?force=true&", "GET path?", "DELETE path?"} {
			c.want(call+"path=/"+link+"/file", "", 404, "not found")
		}
		c.want("GET dir?path=/"+link, "", 404, "not found")
		c.want("PATCH path?path=/"+link, `{"mode": 511}`, 400, "no owner or mode")
	}
	c.want("GET path?path=/absolute", "", 200, `"target":"`+outside)
	c.want("GET file?path=/ledger", "", 400, "too many links")
	c.want("GET file?path=/pipe", "", 400, "not a regular file")
	c.want("GET dir?path=/", "", 200, `"type":"unknown"`)

	stop := make(chan struct{})
	var swapper sync.WaitGroup
	swapper.Go(func() {
		for {
			select {
			case <-stop:
				return
			default:
				_ = unix.Renameat2(unix.AT_FDCWD, c.files+"/dir", unix.AT_FDCWD, c.files+"/absolute", unix.RENAME_EXCHANGE)
			}
		}
	})
	for i := range 300 {
		if w := c.send("GET file?path=/dir/file", nil); strings.Contains(w.Body.String(), "MARKER") || w.Code >= 500 {
			t.Errorf("while links were swapped: %d %s", w.Code, w.Body)
		}
		if i%30 == 0 {
			c.send("PUT file?path=/dir/file&force=true", strings.NewReader("honest"))
		}
	}
	close(stop)
	swapper.Wait()
	if text := must(os.ReadFile(outside + "/file")); string(text) != "MARKER" {
		t.Errorf("the file outside now holds %q", text)
	}
}
