package main

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io/fs"
	"os"
	"slices"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"golang.org/x/crypto/x509roots/fallback/bundle"
)

const (
	// imageName has no registry, so that a typing slip pulls nobody else's.
	imageName = "localhost/hutch"
	imageUser = 65532
	imageData = "var/lib/hutch"
)

// rootFileSystem holds the programs and what they read. It has no shell.
func (b *build) rootFileSystem() files {
	passwd := fmt.Appendf(nil, "root:x:0:0::/:/bin/false\nhutch:x:%d:%[1]d::/%s:/bin/false\n", imageUser, imageData)
	return slices.Concat(b.programs.in("usr/bin"), b.legal.in("usr/share/doc/hutch"), files{
		{name: "etc/passwd", mode: 0o644, data: passwd},
		{name: "etc/group", mode: 0o644, data: fmt.Appendf(nil, "root:x:0:\nhutch:x:%d:\n", imageUser)},
		{name: "etc/ssl/certs/ca-certificates.crt", mode: 0o644, data: trustedRoots()},
		{name: "usr/share/doc/hutch/ROOT-CERTIFICATES", mode: 0o644, data: []byte(rootsNotice)},
		{name: "tmp", mode: fs.ModeDir | fs.ModeSticky | 0o777},
		{name: imageData, mode: fs.ModeDir | 0o700, owner: imageUser},
	})
}

const rootsNotice = `/etc/ssl/certs/ca-certificates.crt holds the root certificates of Mozilla's NSS,
taken from the Go module golang.org/x/crypto/x509roots/fallback. NSS's list is
under the Mozilla Public License, version 2.0: https://mozilla.org/MPL/2.0/
`

// trustedRoots are pinned by go.mod. A root that is trusted only in part is left
// out, since a PEM file cannot say so.
func trustedRoots() (text []byte) {
	for root := range bundle.Roots() {
		if root.Constraint == nil {
			text = append(text, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: root.Certificate})...)
		}
	}
	return text
}

func (b *build) imageConfig(layer v1.Hash) v1.ConfigFile {
	return v1.ConfigFile{
		OS: b.os, Architecture: b.arch, Created: v1.Time{Time: b.date},
		RootFS: v1.RootFS{Type: "layers", DiffIDs: []v1.Hash{layer}},
		Config: v1.Config{
			User: fmt.Sprintf("%d:%[1]d", imageUser), WorkingDir: "/",
			Entrypoint: []string{"/usr/bin/hutch"}, Cmd: []string{"serve"},
			Env:          []string{"PATH=/usr/bin", "HOME=/" + imageData, "HUTCH_DATA=/" + imageData, "HUTCH_LISTEN=0.0.0.0:7070"},
			ExposedPorts: map[string]struct{}{"7070/tcp": {}},
			Volumes:      map[string]struct{}{"/" + imageData: {}},
			Labels: map[string]string{
				"org.opencontainers.image.title": "hutch", "org.opencontainers.image.licenses": "Apache-2.0",
				"org.opencontainers.image.version": b.version, "org.opencontainers.image.revision": b.commit,
			},
		},
	}
}

// image is an OCI layout in a tar file. It has Docker's manifest.json too, which
// `docker load` needs without containerd's image store.
func (b *build) image() ([]byte, error) {
	plain, err := b.rootFileSystem().tar("", b.date)
	if err != nil {
		return nil, err
	}
	packed, err := compress(plain)
	if err != nil {
		return nil, err
	}
	var layout files
	add := func(kind types.MediaType, data []byte) v1.Descriptor {
		blob := v1.Descriptor{MediaType: kind, Size: int64(len(data)), Digest: digest(data)}
		layout = append(layout, file{name: blobPath(blob), mode: 0o644, data: data})
		return blob
	}
	layer := add(types.OCILayer, packed)
	config := add(types.OCIConfigJSON, asJSON(b.imageConfig(digest(plain))))
	manifest := add(types.OCIManifestSchema1, asJSON(v1.Manifest{
		SchemaVersion: 2, MediaType: types.OCIManifestSchema1, Config: config, Layers: []v1.Descriptor{layer},
	}))
	name := imageName + ":" + b.version
	manifest.Platform = &v1.Platform{OS: b.os, Architecture: b.arch}
	manifest.Annotations = map[string]string{"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name}
	return append(layout,
		file{name: "oci-layout", mode: 0o644, data: []byte(`{"imageLayoutVersion":"1.0.0"}`)},
		file{name: "index.json", mode: 0o644, data: asJSON(v1.IndexManifest{SchemaVersion: 2, MediaType: types.OCIImageIndex, Manifests: []v1.Descriptor{manifest}})},
		file{name: "manifest.json", mode: 0o644, data: asJSON(tarball.Manifest{{Config: blobPath(config), RepoTags: []string{name}, Layers: []string{blobPath(layer)}}})},
	).tar("", b.date)
}

// compose is the Compose file, naming this release's image.
func (r release) compose() ([]byte, error) {
	text, err := os.ReadFile("deploy/compose.yaml")
	return bytes.ReplaceAll(text, []byte(imageName+":VERSION"), []byte(imageName+":"+r.version)), err
}

func blobPath(blob v1.Descriptor) string { return "blobs/sha256/" + blob.Digest.Hex }

func digest(data []byte) v1.Hash {
	return v1.Hash{Algorithm: "sha256", Hex: fmt.Sprintf("%x", sha256.Sum256(data))}
}

func asJSON(value any) []byte {
	text, _ := json.Marshal(value) // these types always encode
	return text
}
