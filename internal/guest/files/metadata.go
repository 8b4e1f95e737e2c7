package files

import (
	"errors"
	"net/http"
	"os"
	"strings"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/guest/rpc"
)

// Metadata arrives in headers and is kept in extended attributes.
const (
	headerPrefix    = "x-metadata-"
	attributePrefix = "user.e2b."
	maxMetadataKey  = 255 - len(attributePrefix)
	maxMetadata     = 4096
)

func parseMetadata(header http.Header) (map[string]string, error) {
	metadata, total := map[string]string{}, 0
	for name, values := range header {
		key, ok := strings.CutPrefix(strings.ToLower(name), headerPrefix)
		if !ok {
			continue
		}
		value := strings.Join(values, ", ")
		total += len(key) + len(value)
		switch {
		case key == "" || len(key) > maxMetadataKey:
			return nil, rpc.Errorf(connect.CodeInvalidArgument, "a metadata key must have 1 to %d bytes", maxMetadataKey)
		case strings.ContainsFunc(key+value, func(r rune) bool { return r < ' ' || r > '~' }):
			return nil, rpc.Errorf(connect.CodeInvalidArgument, "metadata %q must be printable ASCII", key)
		case total > maxMetadata:
			return nil, rpc.Errorf(connect.CodeInvalidArgument, "metadata may hold %d bytes in all", maxMetadata)
		}
		metadata[key] = value
	}
	return metadata, nil
}

// writeMetadata replaces a file's whole set. A file just created has none to remove.
func writeMetadata(path string, metadata map[string]string, created bool) error {
	if !created {
		for _, key := range metadataKeys(path) {
			if err := unix.Removexattr(path, attributePrefix+key); err != nil && !errors.Is(err, unix.ENODATA) {
				return &os.PathError{Op: "remove metadata of", Path: path, Err: err}
			}
		}
	}
	for key, value := range metadata {
		if err := unix.Setxattr(path, attributePrefix+key, []byte(value), 0); errors.Is(err, errors.ErrUnsupported) {
			return rpc.Errorf(connect.CodeInvalidArgument, "%s is on a mount that cannot hold metadata", path)
		} else if err != nil {
			return &os.PathError{Op: "set metadata of", Path: path, Err: err}
		}
	}
	return nil
}

func readMetadata(path string) map[string]string {
	var metadata map[string]string
	for _, key := range metadataKeys(path) {
		value, ok := sized(func(buffer []byte) (int, error) { return unix.Getxattr(path, attributePrefix+key, buffer) })
		if !ok {
			continue
		}
		if metadata == nil {
			metadata = map[string]string{}
		}
		metadata[text(key)] = text(value)
	}
	return metadata
}

func metadataKeys(path string) []string {
	names, _ := sized(func(buffer []byte) (int, error) { return unix.Listxattr(path, buffer) })
	var keys []string
	for name := range strings.SplitSeq(names, "\x00") {
		if key, ok := strings.CutPrefix(name, attributePrefix); ok {
			keys = append(keys, key)
		}
	}
	return keys
}

// sized asks for the size of a value and then, unless it is empty, for the value.
func sized(read func(buffer []byte) (int, error)) (string, bool) {
	size, err := read(nil)
	if err != nil || size == 0 {
		return "", err == nil
	}
	buffer := make([]byte, size)
	if size, err = read(buffer); err != nil {
		return "", false
	}
	return string(buffer[:size]), true
}
