package files

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"connectrpc.com/connect"

	"github.com/hutchbox/hutch/internal/guest/account"
	"github.com/hutchbox/hutch/internal/guestapi/filesystempb"
)

// fixture serves the API for a user whose home is a temporary directory.
type fixture struct {
	*testing.T
	filesystempb.FilesystemClient
	home string
	mux  *http.ServeMux
}

func newFixture(t *testing.T) fixture {
	root := t.TempDir()
	f := fixture{T: t, home: t.TempDir(), mux: http.NewServeMux()}
	f.must(os.Mkdir(root+"/etc", 0o755))
	f.must(os.WriteFile(root+"/etc/passwd", fmt.Appendf(nil, "me:x:%d:%d::%s:/bin/sh\n", os.Getuid(), os.Getgid(), f.home), 0o644))
	defaults := account.NewDefaults(account.NewDatabase(root))
	defaults.SetTemplate(account.Template{User: "me"})
	Register(f.mux, defaults)
	server := httptest.NewServer(f.mux)
	t.Cleanup(server.Close)
	f.FilesystemClient = filesystempb.NewFilesystemClient(server.Client(), server.URL, connect.WithProtoJSON())
	return f
}

func (f fixture) must(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

func (f fixture) call(method, target, body string, headers ...string) *httptest.ResponseRecorder {
	request := httptest.NewRequest(method, target, strings.NewReader(body))
	for pair := range slices.Chunk(headers, 2) {
		request.Header.Set(pair[0], pair[1])
	}
	response := httptest.NewRecorder()
	f.mux.ServeHTTP(response, request)
	return response
}

func (f fixture) put(path, content string) {
	f.Helper()
	if response := f.call("POST", "/files?path="+path, content, "Content-Type", "application/octet-stream"); response.Code != http.StatusOK {
		f.Fatal(response.Body)
	}
}

func TestDownloadsHonourRangesConditionsAndEncodings(t *testing.T) {
	f := newFixture(t)
	f.put("f", "0123456789")
	whole := f.call("GET", "/files?path=f", "").Header()
	for _, c := range []struct {
		headers []string
		status  int
		body    string
		zipped  bool
	}{
		{[]string{"Range", "bytes=2-4", "Accept-Encoding", "gzip"}, 206, "234", false},
		{[]string{"If-None-Match", whole.Get("ETag")}, 304, "", false},
		{[]string{"If-Modified-Since", whole.Get("Last-Modified")}, 304, "", false},
		{[]string{"Accept-Encoding", "gzip, deflate"}, 200, "0123456789", false},
		{[]string{"Accept-Encoding", "gzip;q=0"}, 200, "0123456789", false},
		{[]string{"Accept-Encoding", "gzip"}, 200, "0123456789", true},
		{[]string{"Accept-Encoding", "*, identity;q=0"}, 200, "0123456789", true},
		{[]string{"Accept-Encoding", "br, *;q=0"}, 406, `{"code":406,"message":"` + errNotAcceptable.Error() + `"}`, false},
	} {
		response := f.call("GET", "/files?path=f", "", c.headers...)
		body := response.Body.Bytes()
		if c.zipped {
			unzipped, err := gzip.NewReader(response.Body)
			f.must(err)
			body, _ = io.ReadAll(unzipped)
		}
		if response.Code != c.status || string(body) != c.body || c.zipped != (response.Header().Get("Content-Encoding") == "gzip") {
			t.Errorf("%v: got %d %q", c.headers, response.Code, body)
		}
	}
}

func TestABadUploadIsNamedAndLeavesNoFile(t *testing.T) {
	f := newFixture(t)
	f.put("plain", "kept")
	var zipped bytes.Buffer
	zip := gzip.NewWriter(&zipped)
	_, _ = zip.Write([]byte("content"))
	f.must(zip.Close())
	const raw, form = "application/octet-stream", "multipart/form-data; boundary=b"
	part := func(name string) string {
		return "--b\r\nContent-Disposition: form-data; name=file; filename=" + name + "\r\n\r\nkept\r\n"
	}
	for _, c := range []struct {
		query, body string
		headers     []string
		status      int
		says        string
	}{
		{"", "x", []string{"Content-Type", raw}, 400, "no path"},
		{"path=new", "x", []string{"Content-Type", "text/plain"}, 400, "text/plain"},
		{"path=new&username=nosuch", "x", []string{"Content-Type", raw}, 401, "nosuch"},
		{"path=plain/new", "x", []string{"Content-Type", raw}, 400, "not a directory"},
		{"path=new%00", "x", []string{"Content-Type", raw}, 400, "invalid"},
		{"path=plain", "not gzip at all", []string{"Content-Type", raw, "Content-Encoding", "gzip"}, 400, "malformed"},
		{"path=new", zipped.String()[:zipped.Len()-4], []string{"Content-Type", raw, "Content-Encoding", "gzip"}, 400, "cut off"},
		{"path=new", "x", []string{"Content-Type", raw, "Content-Encoding", "br"}, 400, "br"},
		{"path=new", "x", []string{"Content-Type", raw, "X-Metadata-K", "é"}, 400, "ASCII"},
		{"path=new", "x", []string{"Content-Type", raw, "X-Metadata-K", strings.Repeat("v", 4096)}, 400, "4096"},
		{"path=new", "x", []string{"Content-Type", raw, "X-Metadata-" + strings.Repeat("k", 247), "v"}, 400, "246"},
		{"", part("new"), []string{"Content-Type", form}, 400, "cut off"},
		{"", part("plain") + part("plain") + "--b--\r\n", []string{"Content-Type", form}, 400, "twice"},
	} {
		response := f.call("POST", "/files?"+c.query, c.body, c.headers...)
		if response.Code != c.status || !strings.Contains(response.Body.String(), c.says) {
			t.Errorf("%s %.80v: got %d %s", c.query, c.headers, response.Code, response.Body)
		}
		left, _ := os.ReadDir(f.home)
		if kept, _ := os.ReadFile(f.home + "/plain"); len(left) != 1 || string(kept) != "kept" {
			t.Fatalf("%s %.80v: left %v and %q", c.query, c.headers, left, kept)
		}
	}
}

func TestAListingFollowsOnlyItsRootAndSurvivesOddNames(t *testing.T) {
	f := newFixture(t)
	f.put("dir/b/c/deep", "")
	f.put("dir/a%FF", "")
	f.must(os.Symlink("dir", f.home+"/root"))
	f.must(os.Symlink("b", f.home+"/dir/link"))
	f.must(os.Symlink("nowhere", f.home+"/dir/lost"))
	reply, err := f.ListDir(t.Context(), &filesystempb.ListDirRequest{Path: "~/root", Depth: 2})
	f.must(err)
	var got []string
	for _, e := range reply.GetEntries() {
		got = append(got, strings.ReplaceAll(fmt.Sprintf("%s %d %v %s", e.GetPath(), e.GetType(), e.GetIsSymlink(), e.GetSymlinkTarget()), f.home, ""))
	}
	want := []string{"/root/a\uFFFD 1 false ", "/root/b 2 false ", "/root/b/c 2 false ", "/root/link 2 true /dir/b", "/root/lost 3 true nowhere"}
	if !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}

func TestErrorsCarryTheCodesThatClientsBranchOn(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	f.put("dir/file", "")
	failure := func(_ any, err error) error { return err }
	for want, errs := range map[connect.Code][]error{
		connect.CodeAlreadyExists: {failure(f.MakeDir(ctx, &filesystempb.MakeDirRequest{Path: "dir"}))},
		connect.CodeInvalidArgument: {
			failure(f.MakeDir(ctx, &filesystempb.MakeDirRequest{Path: "dir/file"})),
			failure(f.MakeDir(ctx, &filesystempb.MakeDirRequest{Path: "dir/file/a/b"})),
			failure(f.ListDir(ctx, &filesystempb.ListDirRequest{Path: "dir/file"})),
			failure(f.CreateWatcher(ctx, &filesystempb.CreateWatcherRequest{Path: "dir/file"})),
		},
		connect.CodeNotFound: {
			failure(f.Stat(ctx, &filesystempb.StatRequest{Path: "dir/file/below"})),
			failure(f.Move(ctx, &filesystempb.MoveRequest{Source: "nosuch", Destination: "unmade/x"})),
			failure(f.Stat(ctx, &filesystempb.StatRequest{Path: "unmade"})),
			failure(f.GetWatcherEvents(ctx, &filesystempb.GetWatcherEventsRequest{WatcherId: "nosuch"})),
			failure(f.RemoveWatcher(ctx, &filesystempb.RemoveWatcherRequest{WatcherId: "nosuch"})),
		},
	} {
		for i, err := range errs {
			if connect.CodeOf(err) != want {
				t.Errorf("%v, case %d: got %v", want, i, err)
			}
		}
	}
	f.must(failure(f.Remove(ctx, &filesystempb.RemoveRequest{Path: "dir/file/below"})))
}

func TestAPollHoldsEveryChangeThatPrecededIt(t *testing.T) {
	f := newFixture(t)
	f.must(os.Mkdir(filepath.Join(f.home, "sub"), 0o755))
	watcher, err := f.CreateWatcher(t.Context(), &filesystempb.CreateWatcherRequest{Recursive: true, IncludeEntry: true})
	f.must(err)
	for i := range 20 {
		name := fmt.Sprint("sub/", i)
		f.put(name, "x")
		reply, err := f.GetWatcherEvents(t.Context(), &filesystempb.GetWatcherEventsRequest{WatcherId: watcher.GetWatcherId()})
		f.must(err)
		var kinds []filesystempb.EventType
		for _, event := range reply.GetEvents() {
			if event.GetName() == name && event.GetEntry().GetSize() == 1 {
				kinds = append(kinds, event.GetType())
			}
		}
		if !slices.Equal(kinds, []filesystempb.EventType{created, changed, wrote}) {
			t.Fatalf("got %v", reply)
		}
	}
	_, err = f.RemoveWatcher(t.Context(), &filesystempb.RemoveWatcherRequest{WatcherId: watcher.GetWatcherId()})
	f.must(err)
}

func TestAnArchiveRoundTrips(t *testing.T) {
	f := newFixture(t)
	f.put("tree/sub/file", "content")
	packed := f.call("GET", "/hutch/v1/archive?path=tree/.", "")
	if response := f.call("PUT", "/hutch/v1/archive?path=copy/", packed.Body.String()); response.Code != http.StatusNoContent {
		t.Fatal(response.Code, response.Body)
	}
	if got, _ := os.ReadFile(f.home + "/copy/sub/file"); string(got) != "content" {
		t.Errorf("got %q", got)
	}
	if missing, bad := f.call("GET", "/hutch/v1/archive?path=nosuch", ""), f.call("PUT", "/hutch/v1/archive?path=x", "junk"); missing.Code != 404 || bad.Code != 400 {
		t.Errorf("a missing source gave %d, and junk %d", missing.Code, bad.Code)
	}
}
