// Package sniff reads the first bytes of a guest's connection to learn which
// host it names, without consuming them.
package sniff

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"slices"

	"github.com/hutchbox/hutch/internal/netpolicy"
)

// Limit is the most that is read in search of a name.
const Limit = 128 << 10

// Opening is what a connection's first bytes say.
type Opening struct {
	// Protocol is HTTP for a request, HTTPS for any TLS hello, or else TCP.
	Protocol netpolicy.Protocol
	// Name is zero if there is none, or it is an address or malformed.
	Name netpolicy.Name
	// OffersHTTP is set if a hello lists HTTP among its protocols.
	OffersHTTP bool
}

// Read takes from r no more than it needs, and returns what it took. The
// caller bounds the time.
func Read(r io.Reader) (Opening, []byte) {
	var taken bytes.Buffer
	source := bufio.NewReader(io.TeeReader(io.LimitReader(r, Limit), &taken))
	opening := Opening{Protocol: netpolicy.TCP}
	if first, err := source.Peek(1); err == nil && first[0] == tlsHandshake {
		opening = readHello(source)
	} else if line, ok := readRequestLine(source); ok {
		opening = readRequest(io.MultiReader(bytes.NewReader(line), source))
	}
	return opening, taken.Bytes()
}

const tlsHandshake = 0x16

var errEnough = errors.New("the hello has been read")

// readHello lets crypto/tls parse the hello, so that the name is the one that
// it will see if the connection is terminated.
func readHello(r io.Reader) Opening {
	opening := Opening{Protocol: netpolicy.TCP}
	_ = tls.Server(readOnly{reader: r}, &tls.Config{
		GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			opening.Protocol = netpolicy.HTTPS
			opening.Name, _ = netpolicy.ParseName(hello.ServerName)
			opening.OffersHTTP = slices.Contains(hello.SupportedProtos, "h2") || slices.Contains(hello.SupportedProtos, "http/1.1")
			return nil, errEnough
		},
	}).Handshake()
	return opening
}

// readOnly has the methods that a server's handshake calls before it answers.
type readOnly struct {
	net.Conn
	reader io.Reader
}

func (c readOnly) Read(p []byte) (int, error) { return c.reader.Read(p) }
func (readOnly) Write([]byte) (int, error)    { return 0, io.ErrClosedPipe }

// readRequestLine gives up at the first byte that HTTP/1 could not have there,
// so that other protocols are not kept waiting.
func readRequestLine(r *bufio.Reader) (line []byte, ok bool) {
	inMethod := true
	for {
		b, err := r.ReadByte()
		switch {
		case err != nil:
			return nil, false
		case inMethod && b == ' ' && len(line) > 0:
			inMethod = false
		case inMethod && (b < 'A' || b > 'Z'):
			return nil, false
		case b == '\n':
			text := bytes.TrimSuffix(line, []byte("\r"))
			return append(line, b), bytes.HasSuffix(text, []byte(" HTTP/1.1")) || bytes.HasSuffix(text, []byte(" HTTP/1.0"))
		case b < ' ' && b != '\r':
			return nil, false
		}
		line = append(line, b)
	}
}

func readRequest(r io.Reader) Opening {
	opening := Opening{Protocol: netpolicy.HTTP}
	if request, err := http.ReadRequest(bufio.NewReader(r)); err == nil {
		if host, _, err := netpolicy.ParseAuthority(request.Host); err == nil {
			opening.Name = host.Name
		}
	}
	return opening
}
