package oci

import (
	"archive/tar"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"
	"path"
	"strings"

	"github.com/hutchbox/hutch/internal/fault"
)

const (
	maxArchiveFiles = 100_000
	maxArchiveLinks = 8
)

// ArchivePath returns the path in a template's id that names an archive.
func ArchivePath(id string) (file string, ok bool) {
	kind, file, ok := strings.Cut(id, ":")
	return file, ok && (kind == "docker-archive" || kind == "oci-archive")
}

// Archive is what `docker save` writes, or an OCI layout as a tar file or a
// directory. It is read in place, and never unpacked.
type Archive struct {
	Images []*Image
	open   func(name string) (io.ReadCloser, int64, error)
	source io.Closer
}

// Close ends the use of the images' layers.
func (a *Archive) Close() error { return a.source.Close() }

// OpenArchive reads the list of an archive's images. One that is compressed or
// comes from a pipe is first given to spool, which returns a copy.
func OpenArchive(name string, spool func(io.Reader) (*os.File, error)) (*Archive, error) {
	a := &Archive{}
	info, err := os.Stat(name)
	if err == nil && info.IsDir() {
		err = a.openDirectory(name)
	} else if err == nil {
		err = a.openTar(name, spool)
	}
	if err == nil {
		err = a.list()
	}
	if err != nil && a.source != nil {
		_ = a.Close()
	}
	return a, err
}

func (a *Archive) openDirectory(name string) error {
	root, err := os.OpenRoot(name)
	if err != nil {
		return err
	}
	a.source = root
	a.open = func(name string) (io.ReadCloser, int64, error) {
		info, err := root.Stat(name)
		if err != nil || !info.Mode().IsRegular() {
			return nil, 0, errLacks(name)
		}
		file, err := root.Open(name)
		return file, info.Size(), err
	}
	return nil
}

func errLacks(name string) error { return fault.New(fault.NotFound, "it lacks the file %.200q", name) }

func seekable(name string, spool func(io.Reader) (*os.File, error)) (*os.File, error) {
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	head := make([]byte, len(zstdMagic))
	if _, err := file.ReadAt(head, 0); err == nil && !bytes.HasPrefix(head, gzipMagic) && !bytes.Equal(head, zstdMagic) {
		return file, nil
	}
	defer file.Close()
	plain, err := Decompress(file)
	if err != nil {
		return nil, err
	}
	defer plain.Close()
	return spool(plain)
}

func (a *Archive) openTar(name string, spool func(io.Reader) (*os.File, error)) error {
	file, err := seekable(name, spool)
	if err != nil {
		return err
	}
	a.source = file
	type member struct {
		offset, size int64
		link         string
	}
	members := map[string]member{}
	whole := io.NewSectionReader(file, 0, 1<<62)
	for archive, count := tar.NewReader(whole), 0; ; count++ {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return invalid("it is not a tar file, or is cut short: %s", err)
		}
		if count == maxArchiveFiles || len(header.Name)+len(header.Linkname) > maxReference {
			return errNotAnArchive
		}
		switch name := path.Join("/", header.Name); header.Typeflag {
		case tar.TypeReg:
			offset, _ := whole.Seek(0, io.SeekCurrent)
			members[name] = member{offset: offset, size: header.Size}
		case tar.TypeSymlink:
			members[name] = member{link: path.Join(path.Dir(name), header.Linkname)}
		case tar.TypeLink:
			members[name] = member{link: path.Join("/", header.Linkname)}
		}
	}
	a.open = func(name string) (io.ReadCloser, int64, error) {
		m, found := members[path.Join("/", name)]
		for hops := 0; m.link != "" && hops < maxArchiveLinks; hops++ {
			m, found = members[m.link]
		}
		if !found || m.link != "" {
			return nil, 0, errLacks(name)
		}
		return io.NopCloser(io.NewSectionReader(file, m.offset, m.size)), m.size, nil
	}
	return nil
}

var errNotAnArchive = invalid("it holds no image; write it with `docker save`, not `docker export`, or as an OCI layout")

func (a *Archive) read(name, digest string) ([]byte, error) {
	file, _, err := a.open(name)
	if err != nil {
		return nil, err
	}
	return readDocument(file, digest)
}

func blobPath(digest string) string { return "blobs/" + strings.Replace(digest, ":", "/", 1) }

// saved is an entry of the manifest.json that `docker save` writes.
type saved struct {
	Config           string
	RepoTags, Layers []string
}

func (a *Archive) list() error {
	var entries []saved
	text, err := a.read("manifest.json", "")
	if fault.KindOf(err) == fault.NotFound {
		entries, err = a.listLayout()
	} else if err == nil && json.Unmarshal(text, &entries) != nil {
		err = errNotAnArchive
	}
	if err != nil {
		return err
	}
	if len(entries) == 0 {
		return errNotAnArchive
	}
	for _, entry := range entries {
		if err := a.add(entry); err != nil {
			return err
		}
	}
	return nil
}

// listLayout takes each entry of the index for an image of its own, unless they
// are one image's platforms.
func (a *Archive) listLayout() (entries []saved, err error) {
	var index manifest
	text, err := a.read("index.json", "")
	if err != nil || json.Unmarshal(text, &index) != nil {
		return nil, errNotAnArchive
	}
	_, noneFits := choose(index.Manifests)
	fetch := func(digest string) ([]byte, error) { return a.read(blobPath(digest), digest) }
	for _, child := range index.Manifests {
		if _, err := choose(append(index.Manifests[:0:0], child)); err != nil {
			continue
		}
		text, err := fetch(child.Digest.String())
		if err != nil {
			return nil, err
		}
		m, _, err := descend(text, fetch)
		if err != nil {
			return nil, err
		}
		entry := saved{Config: blobPath(m.Config.Digest.String())}
		// The second is often a tag alone, which names nothing.
		if name := cmp.Or(child.Annotations["io.containerd.image.name"], child.Annotations["org.opencontainers.image.ref.name"]); strings.ContainsAny(name, "/:") {
			entry.RepoTags = []string{name}
		}
		for _, layer := range m.Layers {
			entry.Layers = append(entry.Layers, blobPath(layer.Digest.String()))
		}
		entries = append(entries, entry)
	}
	if len(entries) == 0 && len(index.Manifests) > 0 {
		return nil, noneFits
	}
	return entries, nil
}

func (a *Archive) add(entry saved) error {
	config, err := a.read(entry.Config, "")
	if err != nil {
		return err
	}
	image := &Image{Digest: digestOf(config)}
	digests, err := image.configure(config)
	if err != nil {
		return err
	}
	if len(digests) != len(entry.Layers) || len(digests) > maxLayers {
		return invalid("it has %d layers and its configuration lists %d; they must agree, and be at most %d", len(entry.Layers), len(digests), maxLayers)
	}
	for i, name := range entry.Layers {
		file, size, err := a.open(name)
		if err != nil {
			return err
		}
		_ = file.Close()
		if !validDigest.MatchString(digests[i]) {
			return invalid("layer %d has no SHA-256 digest", i+1)
		}
		image.Layers = append(image.Layers, Layer{digests[i], size, func(context.Context) (io.ReadCloser, error) {
			file, _, err := a.open(name)
			return file, err
		}})
	}
	for _, tag := range entry.RepoTags {
		// An archive's word is no proof of a digest.
		if ref, err := Parse(tag); err == nil && !ref.Pinned() {
			image.Names = append(image.Names, ref)
		}
	}
	a.Images = append(a.Images, image)
	return nil
}
