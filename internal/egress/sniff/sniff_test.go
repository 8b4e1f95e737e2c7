//nolint:errcheck // tests assert on what arrives, and many writes here are meant to fail
package sniff_test

import (
	"bytes"
	"crypto/tls"
	"io"
	"net"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/hutchbox/hutch/internal/egress/sniff"
	"github.com/hutchbox/hutch/internal/netpolicy"
)

type recorder struct {
	net.Conn
	sent bytes.Buffer
}

func (r *recorder) Write(p []byte) (int, error) { return r.sent.Write(p) }
func (*recorder) Read([]byte) (int, error)      { return 0, io.EOF }

func hello(name string, protocols ...string) string {
	conn := new(recorder)
	tls.Client(conn, &tls.Config{ServerName: name, NextProtos: protocols, InsecureSkipVerify: true}).Handshake()
	return conn.sent.String()
}

// inTwoRecords splits a hello across TLS records, in the middle of its header.
func inTwoRecords(hello string) string {
	rest := hello[5+2:]
	return hello[:3] + "\x00\x02" + hello[5:7] + hello[:3] + string([]byte{byte(len(rest) >> 8), byte(len(rest))}) + rest
}

var cases = []struct {
	sent     string
	protocol netpolicy.Protocol
	name     string
	offers   bool
}{
	{hello("A.test", "h2"), netpolicy.HTTPS, "a.test", true},
	{inTwoRecords(hello("a.test", "postgresql")), netpolicy.HTTPS, "a.test", false},
	{hello(""), netpolicy.HTTPS, "", false},
	{hello("a.test\x00.b.test"), netpolicy.HTTPS, "", false},
	{"GET / HTTP/1.1\r\nhost: A.test.:80\r\n\r\n", netpolicy.HTTP, "a.test", false},
	{"GET http://a.test/ HTTP/1.1\r\nHost: b.test\r\n\r\n", netpolicy.HTTP, "a.test", false},
	{"GET / HTTP/1.1\r\nHost: a.test\r\nHost: b.test\r\n\r\n", netpolicy.HTTP, "", false},
	{"GET / HTTP/1.0\n\n", netpolicy.HTTP, "", false},
	{"SSH-", netpolicy.TCP, "", false},
	{"GET key\r\n", netpolicy.TCP, "", false},
	{"PRI * HTTP/2.0\r\n", netpolicy.TCP, "", false},
	{"\x00", netpolicy.TCP, "", false},
}

type waiting struct{ t *testing.T }

func (w waiting) Read([]byte) (int, error) {
	w.t.Error("it waited for more than the client had sent")
	return 0, io.EOF
}

func TestOpeningsAreReadWithoutWaitingForMore(t *testing.T) {
	for _, c := range cases {
		opening, taken := sniff.Read(iotest.OneByteReader(io.MultiReader(strings.NewReader(c.sent), waiting{t})))
		if opening.Protocol != c.protocol || opening.Name.String() != c.name || opening.OffersHTTP != c.offers || string(taken) != c.sent {
			t.Errorf("%.60q: got %+v after %d bytes", c.sent, opening, len(taken))
		}
	}
}

func TestAnEndlessOpeningIsCutOff(t *testing.T) {
	opening, taken := sniff.Read(strings.NewReader("GET / HTTP/1.1\r\nHost: a.test\r\nX: " + strings.Repeat("x", 2*sniff.Limit)))
	if !opening.Name.IsZero() || len(taken) > sniff.Limit {
		t.Errorf("got %+v after %d bytes", opening, len(taken))
	}
}

func FuzzRead(f *testing.F) {
	for _, c := range cases {
		f.Add([]byte(c.sent))
	}
	f.Fuzz(func(t *testing.T, sent []byte) {
		source := bytes.NewReader(sent)
		opening, taken := sniff.Read(source)
		if rest, _ := io.ReadAll(source); !bytes.Equal(append(taken, rest...), sent) {
			t.Error("bytes were lost")
		}
		if again, _ := netpolicy.ParseName(opening.Name.String()); again != opening.Name {
			t.Errorf("%q is not in its one form", opening.Name)
		}
	})
}
