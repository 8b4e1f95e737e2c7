package datadir

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/gofrs/flock"
	"github.com/google/renameio/v2"
)

// Endpoint is how to reach the server that last used the directory.
type Endpoint struct {
	// URL is for this machine, and PublicURL, if set, for others.
	URL       string `json:"url"`
	PublicURL string `json:"publicURL,omitempty"`
	// Domain is the SDKs' E2B_DOMAIN.
	Domain string `json:"domain"`
	// CAFile is the certificate that clients must trust, if hutch made its own.
	CAFile string `json:"caFile,omitempty"`
}

// ErrNoEndpoint means that no server has started on the directory yet.
var ErrNoEndpoint = errors.New("no server has started on this data directory")

func (d Dir) endpointFile() string { return d.Path("endpoint.json") }

// WriteEndpoint publishes e for local commands.
func (d Dir) WriteEndpoint(e Endpoint) error {
	return writeJSON(d.endpointFile(), e)
}

// ReadEndpoint returns what WriteEndpoint last published, or ErrNoEndpoint.
func (d Dir) ReadEndpoint() (Endpoint, error) {
	var e Endpoint
	err := readJSON(d.endpointFile(), &e)
	if errors.Is(err, fs.ErrNotExist) {
		err = ErrNoEndpoint
	}
	return e, err
}

// LockServer takes the lock that only one server can hold. It ends with the
// process, or when unlock is called.
func (d Dir) LockServer() (unlock func() error, err error) {
	lock := flock.New(d.Path("serve.lock"))
	held, err := lock.TryLock()
	if err != nil {
		return nil, fmt.Errorf("cannot lock the data directory: %w", err)
	}
	if !held {
		return nil, fmt.Errorf("another hutch server is using %s; stop it, or give this one its own with --data", d)
	}
	return lock.Unlock, nil
}

func writeJSON(path string, v any) error {
	text, err := json.MarshalIndent(v, "", "  ")
	if err != nil {
		return err
	}
	return renameio.WriteFile(path, append(text, '\n'), 0o600)
}

func readJSON(path string, v any) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(text, v); err != nil {
		return fmt.Errorf("reading %s: %w", path, err)
	}
	return nil
}
