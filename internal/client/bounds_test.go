package client

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/hutchbox/hutch/internal/guestapi/filesystempb"
)

// answering returns a sandbox whose guest gives one reply to every call.
func answering(t *testing.T, status int, contentType string, body []byte) *Sandbox {
	t.Helper()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.HasPrefix(r.URL.Path, "/hutch/v1/sandboxes/") {
			_, _ = w.Write([]byte("{}"))
			return
		}
		w.Header().Set("Content-Type", contentType)
		w.WriteHeader(status)
		_, _ = w.Write(body)
	}))
	t.Cleanup(server.Close)
	c, err := New(Target{URL: server.URL})
	if err != nil {
		t.Fatal(err)
	}
	return c.Sandbox("box", "token")
}

func TestAListingIsBoundedInWhatItDecodesTo(t *testing.T) {
	listing := func(entries ...*filesystempb.EntryInfo) []byte {
		encoded, err := proto.Marshal(&filesystempb.ListDirResponse{Entries: entries})
		if err != nil {
			t.Fatal(err)
		}
		return encoded
	}
	list := func(body []byte) ([]*filesystempb.EntryInfo, error) {
		return answering(t, http.StatusOK, "application/proto", body).Entries(t.Context(), "")
	}

	noted := &filesystempb.EntryInfo{Name: "b", Metadata: map[string]string{"note": strings.Repeat("x", maxEntry)}, IsSymlink: true}
	got, err := list(listing(&filesystempb.EntryInfo{Name: "a", Size: 3}, noted))
	if err != nil || len(got) != 2 || got[0].GetSize() != 3 || !proto.Equal(got[1], &filesystempb.EntryInfo{Name: "b", IsSymlink: true}) {
		t.Errorf("got %.200v, %v", got, err)
	}
	for name, c := range map[string]struct {
		body []byte
		want error
	}{
		"many empty entries": {bytes.Repeat(listing(&filesystempb.EntryInfo{}), maxEntries+1), errTooManyEntries},
		"too many bytes":     {make([]byte, maxListing+1), errTooManyEntries},
		"a long path":        {listing(&filesystempb.EntryInfo{Path: strings.Repeat("x", maxEntry)}), errBadListing},
		"a cut entry":        {[]byte{0x0a, 2, 0x0a, 9}, errBadListing},
	} {
		if _, err := list(c.body); !errors.Is(err, c.want) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestALongErrorFromAGuestIsNotDecoded(t *testing.T) {
	refusal := func(details int) string {
		return `{"code":"not_found","message":"decoded","details":[{}` + strings.Repeat(",{}", details) + "]}"
	}
	for details, want := range map[int]bool{1: true, 1 << 18: false} {
		_, listed := answering(t, http.StatusNotFound, "application/json", []byte(refusal(details))).Entries(t.Context(), "")
		end := `{"error":` + refusal(details) + "}"
		stream := append(binary.BigEndian.AppendUint32([]byte{2}, uint32(len(end))), end...)
		_, started := answering(t, http.StatusOK, "application/connect+proto", stream).Start(t.Context(), Command{Args: []string{"true"}})
		for _, err := range []error{listed, started} {
			if err == nil || (err.Error() == "decoded") != want {
				t.Errorf("with %d details: %v", details, err)
			}
		}
	}
}

func TestACellGoesOnPastAnEventThatIsTooLong(t *testing.T) {
	body := `{"type":"result","png":"` + strings.Repeat("A", 2*MaxCellEvent) + "\"}\n" + `{"type":"stdout"}` + "\n" + `{"type":"end_of_execution"}`
	var kinds []string
	err := answering(t, http.StatusOK, "application/json", []byte(body)).RunCell(t.Context(), "python", "", func(e CellEvent) { kinds = append(kinds, e.Type) })
	if err != nil || !slices.Equal(kinds, []string{CellEventTooLong, "stdout"}) {
		t.Errorf("got %q, %v", kinds, err)
	}
}
