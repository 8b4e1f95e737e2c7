package credential

import (
	"compress/gzip"
	"compress/zlib"
	"errors"
	"io"
	"net/http"
	"strings"

	"github.com/klauspost/compress/zstd"
)

// maxZstdWindow is the most that HTTP lets a server use.
const maxZstdWindow = 8 << 20

// ErrUnreadable is the error for a reply that could hide a secret from the mask.
var ErrUnreadable = errors.New("the reply is compressed in a way that hutch cannot check for the injected secret")

// askForPlainReply stops a request from inviting compression.
func askForPlainReply(header http.Header) {
	header.Set("Accept-Encoding", "identity")
	header.Del("Sec-Websocket-Extensions")
	header.Del("Connect-Accept-Encoding")
	header.Del("Grpc-Accept-Encoding")
}

// Reply hides the secrets in the header, body and trailer of reply. On error
// the caller must close the body and pass nothing on.
func (m *Mask) Reply(reply *http.Response) error {
	if m == nil {
		return nil
	}
	m.Header(reply.Header)
	m.Header(reply.Trailer)
	reply.Status = m.String(reply.Status)
	for _, name := range []string{"Sec-Websocket-Extensions", "Connect-Content-Encoding", "Grpc-Encoding"} {
		if value := reply.Header.Get(name); value != "" && value != "identity" {
			return ErrUnreadable
		}
	}
	if tunnel, ok := reply.Body.(io.ReadWriteCloser); ok && reply.StatusCode == http.StatusSwitchingProtocols {
		reply.Body = struct {
			io.Reader
			io.WriteCloser
		}{m.Reader(tunnel), tunnel}
		return nil
	}
	plain, err := decode(reply)
	if err != nil {
		return err
	}
	reply.Body = &maskedBody{reader: m.Reader(plain), plain: plain, body: reply.Body, mask: m, reply: reply}
	return nil
}

// decode undoes the compression of a server that ignored Accept-Encoding.
func decode(reply *http.Response) (plain io.ReadCloser, err error) {
	if reply.ContentLength == 0 || reply.Request.Method == http.MethodHead || reply.StatusCode == http.StatusNotModified {
		return io.NopCloser(reply.Body), nil
	}
	switch strings.ToLower(strings.Join(reply.Header.Values("Content-Encoding"), ",")) {
	case "", "identity":
		return io.NopCloser(reply.Body), nil
	case "gzip", "x-gzip":
		plain, err = gzip.NewReader(reply.Body)
	case "deflate":
		plain, err = zlib.NewReader(reply.Body)
	case "zstd":
		var decoder *zstd.Decoder
		if decoder, err = zstd.NewReader(reply.Body, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxZstdWindow)); err == nil {
			plain = decoder.IOReadCloser()
		}
	default:
		err = ErrUnreadable
	}
	if err != nil {
		return nil, ErrUnreadable
	}
	reply.Header.Del("Content-Encoding")
	reply.Header.Del("Content-Length")
	reply.ContentLength = -1
	return plain, nil
}

type maskedBody struct {
	reader      io.Reader
	plain, body io.Closer
	mask        *Mask
	reply       *http.Response
}

func (b *maskedBody) Read(p []byte) (int, error) { return b.reader.Read(p) }

// Close masks the trailer, which is whole only once the body is closed.
func (b *maskedBody) Close() error {
	err := errors.Join(b.body.Close(), b.plain.Close())
	b.mask.Header(b.reply.Trailer)
	return err
}
