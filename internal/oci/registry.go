package oci

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"

	"github.com/hutchbox/hutch/internal/fault"
)

// silence is how long a registry may send nothing, and how long it has in all
// for an image's manifests and configuration.
const silence = 2 * time.Minute

// Client reads images from registries.
type Client struct {
	// Transport carries every request, but for those to a mirror's own address,
	// which Direct carries.
	Transport, Direct http.RoundTripper
	Mirrors           Mirrors
}

// Open reads an image's manifest and configuration. login never goes to a
// mirror, and the mirrored registry is asked only if there is a login and the
// mirror will not give the image.
func (c Client) Open(ctx context.Context, ref Reference, login Login) (*Image, error) {
	if ref.remote == nil {
		return nil, fault.New(fault.NotFound, "no image with this digest is here; load its archive, or put its repository before the digest")
	}
	origin := ref.remote.Context()
	if mirror := c.Mirrors[origin.RegistryStr()]; mirror != nil {
		image, err := c.openMirrored(ctx, mirror, ref)
		if kind := fault.KindOf(err); login == (Login{}) || kind != fault.NotFound && kind != fault.Forbidden {
			return image, err
		}
	}
	s := session{title: "the registry " + origin.RegistryStr(), repository: origin, login: login}
	return s.open(ctx, c.Transport, ref)
}

func (c Client) openMirrored(ctx context.Context, mirror *url.URL, ref Reference) (image *Image, err error) {
	s := session{title: "the registry mirror " + mirror.Host}
	if s.repository, err = onMirror(mirror, ref.remote.Context()); err != nil {
		return nil, err
	}
	if s.login, err = storedLogin(ctx, s.repository); err != nil {
		return nil, err
	}
	return s.open(ctx, mirrorTransport{mirror, c.Direct, c.Transport}, ref)
}

// session is one image's requests to one repository.
type session struct {
	title      string
	repository name.Repository
	login      Login
	puller     *remote.Puller
}

func (s *session) open(ctx context.Context, via http.RoundTripper, ref Reference) (_ *Image, err error) {
	s.puller, err = remote.NewPuller(remote.WithTransport(boundedTransport{via}), remote.WithAuth(s.login.authenticator()), remote.WithUserAgent("hutch"))
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, silence)
	defer cancel()
	fetch := func(id string) ([]byte, error) {
		var target name.Reference = s.repository.Tag(id)
		if ref.Pinned() || validDigest.MatchString(id) {
			target = s.repository.Digest(id)
		}
		found, err := s.puller.Get(ctx, target)
		if err != nil {
			return nil, s.explain(err)
		}
		return found.Manifest, nil
	}
	top, err := fetch(ref.remote.Identifier())
	if err != nil {
		return nil, err
	}
	m, digest, err := descend(top, fetch)
	if err != nil {
		return nil, err
	}
	blob, err := s.blob(ctx, m.Config.Digest.String())
	if err != nil {
		return nil, err
	}
	config, err := readDocument(blob, m.Config.Digest.String())
	if err != nil {
		return nil, err
	}
	image := &Image{Digest: digest}
	for _, layer := range m.Layers {
		// A layer's own URLs are never followed.
		digest := layer.Digest.String()
		image.Layers = append(image.Layers, Layer{digest, layer.Size, func(ctx context.Context) (io.ReadCloser, error) {
			return s.blob(context.WithValue(ctx, layerKey{}, true), digest)
		}})
	}
	_, err = image.configure(config)
	return image, err
}

func (s *session) blob(ctx context.Context, digest string) (io.ReadCloser, error) {
	layer, err := s.puller.Layer(ctx, s.repository.Digest(digest))
	if err != nil {
		return nil, s.explain(err)
	}
	body, err := layer.Compressed()
	if err != nil {
		return nil, s.explain(err)
	}
	return explainedBody{body, s}, nil
}

type explainedBody struct {
	io.ReadCloser
	session *session
}

func (b explainedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		err = fault.New(fault.Busy, "the download from %s failed: %.300s", b.session.title, err)
	}
	return n, err
}

// explain words a failure for the caller. It repeats no reply's body, since the
// caller may have aimed the request at something that is not a registry.
func (s *session) explain(err error) error {
	if known, ok := errors.AsType[*fault.Error](err); ok {
		return fault.New(known.Kind, "%s: %w", s.title, known)
	}
	reply, ok := errors.AsType[*transport.Error](err)
	if !ok {
		if failed, ok := errors.AsType[*url.Error](err); ok {
			return fault.New(fault.Busy, "%s cannot be reached: %.300s", s.title, failed.Err)
		}
		summary, _, _ := strings.Cut(err.Error(), "\n")
		return invalid("%s gave an answer that cannot be used: %.300s", s.title, summary)
	}
	switch status := reply.StatusCode; {
	case status == http.StatusNotFound:
		return fault.New(fault.NotFound, "%s does not have it; check the name and the tag", s.title)
	case (status == http.StatusUnauthorized || status == http.StatusForbidden) && s.login == Login{}:
		return fault.New(fault.Forbidden, "%s wants credentials for it, or does not have it; check the name, or run `docker login` and then `hutch template pull`", s.title)
	case status == http.StatusUnauthorized || status == http.StatusForbidden:
		return fault.New(fault.Forbidden, "%s refused the credentials: the username or password is wrong, or gives no access to this image", s.title)
	case status == http.StatusTooManyRequests:
		return fault.New(fault.Busy, "%s is limiting the rate of pulls; wait, log in, or set --registry-mirror", s.title).After(time.Minute)
	case status >= http.StatusInternalServerError:
		return fault.New(fault.Busy, "%s failed with status %d", s.title, status)
	}
	return invalid("%s answered with status %d", s.title, reply.StatusCode)
}

// layerKey marks the context of a request whose reader bounds its length.
type layerKey struct{}

// boundedTransport ends a reply that is too long or falls silent.
type boundedTransport struct{ next http.RoundTripper }

var errSilent = errors.New("it sent nothing for " + silence.String())

func (b boundedTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	ctx, cancel := context.WithCancelCause(r.Context())
	body := &watchedBody{cancel: cancel, timer: time.AfterFunc(silence, func() { cancel(errSilent) })}
	reply, err := b.next.RoundTrip(r.WithContext(ctx))
	if err != nil {
		body.stop()
		return nil, err
	}
	body.reader, body.closer = reply.Body, reply.Body
	isLayer := ctx.Value(layerKey{}) != nil && reply.StatusCode == http.StatusOK
	if !isLayer {
		body.reader = Limit(reply.Body, maxDocument, errLongDocument)
	}
	reply.Body = body
	return reply, nil
}

type watchedBody struct {
	reader io.Reader
	closer io.Closer
	timer  *time.Timer
	cancel context.CancelCauseFunc
}

func (b *watchedBody) Read(p []byte) (int, error) {
	b.timer.Reset(silence)
	return b.reader.Read(p)
}

func (b *watchedBody) Close() error {
	defer b.stop()
	return b.closer.Close()
}

func (b *watchedBody) stop() {
	b.timer.Stop()
	b.cancel(nil)
}
