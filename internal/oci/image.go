// Package oci reads container images from registries and archives. It decides
// nothing about who may have an image, and keeps no state.
package oci

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"runtime"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"

	"github.com/hutchbox/hutch/internal/fault"
)

const (
	// maxDocument bounds a manifest, an index, a configuration or a token.
	maxDocument = 8 << 20
	maxLayers   = 256
	maxNesting  = 4
	maxEnvBytes = 512 << 10
	maxWindow   = 256 << 20
)

var validDigest = regexp.MustCompile(`^sha256:[0-9a-f]{64}$`)

// Image is an image for this machine's platform, whose layers are yet to be read.
type Image struct {
	// Digest is that of the manifest, or of the configuration if the image comes
	// from an archive.
	Digest string
	// Names are what an archive calls it.
	Names         []Reference
	User, Workdir string
	Env           map[string]string
	// Layers has the lowest first.
	Layers []Layer
}

// Layer is a tar stream, which may be compressed.
type Layer struct {
	// Digest is that of the bytes that a registry serves. In an archive it is that
	// of the tar stream within.
	Digest string
	Size   int64
	// Open returns the bytes unchecked.
	Open func(context.Context) (io.ReadCloser, error)
}

func invalid(format string, args ...any) error { return fault.New(fault.Invalid, format, args...) }

func digestOf(data []byte) string { return fmt.Sprintf("sha256:%x", sha256.Sum256(data)) }

// manifest is an image's manifest or an index of them.
type manifest struct {
	SchemaVersion int
	Manifests     []v1.Descriptor
	Config        v1.Descriptor
	Layers        []v1.Descriptor
}

// descend follows indexes from text to the manifest for this platform.
func descend(text []byte, fetch func(digest string) ([]byte, error)) (m manifest, digest string, err error) {
	for range maxNesting {
		m = manifest{}
		if err := json.Unmarshal(text, &m); err != nil {
			return m, "", invalid("its manifest is not valid: %.200s", err)
		}
		if m.SchemaVersion != 2 {
			return m, "", invalid("its manifest has schema version %d; push it again with a current tool, which writes version 2", m.SchemaVersion)
		}
		if m.Manifests == nil {
			return m, digestOf(text), m.check()
		}
		child, err := choose(m.Manifests)
		if err != nil {
			return m, "", err
		}
		if text, err = fetch(child.Digest.String()); err != nil {
			return m, "", err
		}
	}
	return m, "", invalid("its indexes are nested more than %d deep", maxNesting)
}

func (m manifest) check() error {
	if !m.Config.MediaType.IsConfig() {
		return invalid("it is not a container image: its configuration has the type %.100q", m.Config.MediaType)
	}
	if len(m.Layers) > maxLayers {
		return fault.New(fault.TooLarge, "it has %d layers and the limit is %d", len(m.Layers), maxLayers)
	}
	for _, part := range append([]v1.Descriptor{m.Config}, m.Layers...) {
		if !validDigest.MatchString(part.Digest.String()) || part.Size < 0 {
			return invalid("its manifest has a part with no size or no SHA-256 digest")
		}
		if strings.HasSuffix(string(part.MediaType), "+encrypted") {
			return invalid("layer %s is encrypted, which is not supported", part.Digest)
		}
	}
	return nil
}

// choose prefers the plainest variant, which every processor of the kind runs.
func choose(children []v1.Descriptor) (v1.Descriptor, error) {
	var best *v1.Descriptor
	var others []string
	for _, child := range children {
		switch p := child.Platform; {
		case p == nil && len(children) == 1:
			return child, nil
		case p == nil || p.OS == "unknown":
		case p.OS != "linux" || p.Architecture != runtime.GOARCH:
			others = append(others, p.OS+"/"+p.Architecture)
		case best == nil || p.Variant < best.Platform.Variant:
			best = &child
		}
	}
	if best == nil {
		slices.Sort(others)
		return v1.Descriptor{}, wrongPlatform(strings.Join(slices.Compact(others), ", "))
	}
	return *best, nil
}

func wrongPlatform(has string) error {
	return invalid("it is built for %.300q, and this machine runs linux/%s", has, runtime.GOARCH)
}

// configure fills in what a configuration says, and returns the digests of the
// layers' tar streams.
func (i *Image) configure(text []byte) ([]string, error) {
	var file struct {
		OS, Architecture string
		RootFS           struct {
			DiffIDs []string `json:"diff_ids"`
		}
		Config struct {
			User, WorkingDir string
			Env              []string
		}
	}
	if err := json.Unmarshal(text, &file); err != nil {
		return nil, invalid("its configuration is not valid: %.200s", err)
	}
	if file.OS != "" && file.OS != "linux" || file.Architecture != "" && file.Architecture != runtime.GOARCH {
		return nil, wrongPlatform(file.OS + "/" + file.Architecture)
	}
	i.User, i.Workdir, i.Env = file.Config.User, file.Config.WorkingDir, map[string]string{}
	if all := i.User + i.Workdir + strings.Join(file.Config.Env, "\n"); len(all) > maxEnvBytes || strings.ContainsRune(all, 0) {
		return nil, invalid("its ENV, USER and WORKDIR must hold no NUL, and at most %d bytes together", maxEnvBytes)
	}
	for _, variable := range file.Config.Env {
		if name, value, ok := strings.Cut(variable, "="); ok && name != "" {
			i.Env[name] = value
		}
	}
	return file.RootFS.DiffIDs, nil
}

// readDocument reads and closes r, and checks it against digest unless that is empty.
func readDocument(r io.ReadCloser, digest string) ([]byte, error) {
	defer r.Close()
	text, err := io.ReadAll(Limit(r, maxDocument, errLongDocument))
	if err == nil && digest != "" && digestOf(text) != digest {
		err = invalid("%s does not match its digest", digest)
	}
	return text, err
}

var errLongDocument = fault.New(fault.TooLarge, "a manifest, configuration or token is over %d MiB", maxDocument>>20)

// Limit returns a reader that fails with tooLong once r has given over most bytes.
func Limit(r io.Reader, most int64, tooLong error) io.Reader { return &limited{r, most, tooLong} }

type limited struct {
	r       io.Reader
	left    int64
	tooLong error
}

func (l *limited) Read(p []byte) (int, error) {
	n, err := l.r.Read(p)
	if l.left -= int64(n); l.left < 0 {
		return 0, l.tooLong
	}
	return n, err
}

var (
	gzipMagic = []byte{0x1f, 0x8b}
	zstdMagic = []byte{0x28, 0xb5, 0x2f, 0xfd}
)

// Decompress undoes gzip or zstd. It goes by the first bytes, since media types
// are often wrong. Closing the result leaves r open.
func Decompress(r io.Reader) (io.ReadCloser, error) {
	buffered := bufio.NewReaderSize(r, 256<<10)
	head, _ := buffered.Peek(len(zstdMagic)) // the next read meets the error again
	switch {
	case bytes.HasPrefix(head, gzipMagic):
		plain, err := gzip.NewReader(buffered)
		return decompressor{plain}, corrupt(err)
	case bytes.Equal(head, zstdMagic):
		plain, err := zstd.NewReader(buffered, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxWindow))
		if err != nil {
			return nil, err
		}
		return decompressor{plain.IOReadCloser()}, nil
	}
	return io.NopCloser(buffered), nil
}

type decompressor struct{ io.ReadCloser }

func (d decompressor) Read(p []byte) (int, error) {
	n, err := d.ReadCloser.Read(p)
	return n, corrupt(err)
}

func corrupt(err error) error {
	if err == nil || errors.Is(err, io.EOF) {
		return err
	}
	return invalid("it cannot be decompressed: %s", err)
}
