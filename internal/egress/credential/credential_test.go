package credential_test

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/iotest"

	"golang.org/x/net/http/httpguts"

	"github.com/hutchbox/hutch/internal/egress/credential"
	"github.com/hutchbox/hutch/internal/netpolicy"
)

type chunked struct {
	io.Reader
	size int
}

func (c chunked) Read(p []byte) (int, error) { return c.Reader.Read(p[:min(len(p), c.size)]) }

func FuzzMask(f *testing.F) {
	f.Add("secret-value", "other-one", "a secret-value, secret-secret-value and secret-val", uint8(0))
	f.Add("aaaaaa", "aaaaaaab", "aaaaaaaaaaaaabaaaaa", uint8(2))
	f.Add("abcdefgh", "fghijklm", "abcdefghijklm", uint8(4))
	f.Fuzz(func(t *testing.T, first, second, text string, size uint8) {
		mask := credential.NewMask(first, second)
		if mask == nil {
			return
		}
		whole := mask.String(text)
		streamed, err := io.ReadAll(mask.Reader(chunked{strings.NewReader(text), 1 + int(size)}))
		if err != nil || len(streamed) != len(text) {
			t.Fatalf("got %q, %v", streamed, err)
		}
		// A stream may show a secret's first bytes, and otherwise agrees with the whole.
		for i, b := range streamed {
			if b != whole[i] && b != text[i] {
				t.Fatalf("streamed %q, whole %q", streamed, whole)
			}
		}
		for _, secret := range []string{first, second} {
			for at := range len(text) {
				if len(secret) >= 6 && strings.HasPrefix(text[at:], secret) && len(bytes.Trim(streamed[at+3:at+len(secret)], "*")) > 0 {
					t.Fatalf("%q shows %q", streamed, secret)
				}
			}
		}
	})
}

func TestAStreamCutInsideASecretDoesNotShowIt(t *testing.T) {
	cut := io.MultiReader(strings.NewReader("said secret-valu"), iotest.ErrReader(io.ErrUnexpectedEOF))
	got, err := io.ReadAll(credential.NewMask("secret-value").Reader(cut))
	if string(got) != "said " || !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestEscapedEchoesAreMasked(t *testing.T) {
	const echo = `a+b/c=d&e a+b\/c=d&e a%2Bb%2Fc%3Dd%26e`
	if got := credential.NewMask("a+b/c=d&e").String(echo); strings.Trim(got, "* ") != "" {
		t.Errorf("got %q", got)
	}
}

func FuzzInject(f *testing.F) {
	placeholder := credential.Placeholder("KEY", make([]byte, 16))
	f.Add("Bearer "+placeholder, "theirs")
	f.Add("Basic Z2l0OnRoZWlycw==", placeholder)
	f.Add("", "")
	f.Fuzz(func(t *testing.T, authorization, key string) {
		header := http.Header{"Authorization": {authorization, "second"}, "X-Api-Key": {key}}
		injected, err := credential.Inject(header, netpolicy.Injection{Guarded: true, Bindings: []netpolicy.Binding{{Env: "KEY", Secret: "key"}}},
			func(string) (string, error) { return "\x80the-secret", nil })
		if err != nil || len(injected.Secrets) != 1 {
			t.Fatalf("got %v, %v", injected, err)
		}
		for _, name := range []string{"Authorization", "X-Api-Key"} {
			for i, value := range header[name] {
				if i > 0 || !httpguts.ValidHeaderFieldValue(value) || !strings.HasSuffix(injected.Mask.String(value), "******") {
					t.Errorf("%s is %q", name, header[name])
				}
			}
		}
	})
}
