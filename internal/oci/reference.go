package oci

import (
	"regexp"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
)

// Prefix marks a template's id as the name of an image.
const Prefix = "docker://"

const maxReference = 512

// The library lets "." and ".." into a repository's path.
var validRepository = regexp.MustCompile(`^[a-z0-9]+([._-]+[a-z0-9]+)*(/[a-z0-9]+([._-]+[a-z0-9]+)*)*$`)

// Reference names an image in a registry, or by its digest alone.
type Reference struct {
	text string
	// remote is nil for a digest alone.
	remote name.Reference
}

// IsReference reports whether a template's id names an image.
func IsReference(id string) bool { return strings.HasPrefix(id, Prefix) }

// Parse reads a name as Docker does, with or without Prefix.
func Parse(text string) (Reference, error) {
	text = strings.TrimPrefix(strings.TrimSpace(text), Prefix)
	if validDigest.MatchString(text) {
		return Reference{text: text}, nil
	}
	if before, after, _ := strings.Cut(text, "@"); before != text && strings.Contains(after, "/") {
		return Reference{}, invalid("an image's name cannot hold a password; give credentials apart from it")
	}
	remote, err := name.ParseReference(text)
	if err != nil || len(text) > maxReference || !validRepository.MatchString(remote.Context().RepositoryStr()) || strings.HasPrefix(remote.Identifier(), ".") {
		return Reference{}, invalid("%.200q is not the name of an image; write %s[REGISTRY/]NAME[:TAG|@DIGEST], with NAME in lower case", text, Prefix)
	}
	return Reference{text, remote}, nil
}

// String is the template's id, spelt as it was given.
func (r Reference) String() string { return Prefix + r.text }

// Key is the same for all spellings of a tag, and for all names with one digest.
func (r Reference) Key() string {
	switch remote := r.remote.(type) {
	case nil:
		return r.text
	case name.Digest:
		return remote.DigestStr()
	default:
		return remote.Name()
	}
}

// Pinned reports whether r can only ever name one image.
func (r Reference) Pinned() bool { return validDigest.MatchString(r.Key()) }
