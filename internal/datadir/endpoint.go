package datadir

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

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

func (d Dir) serverLock() *flock.Flock { return flock.New(d.Path("serve.lock")) }

// LockServer takes the lock that only one server can hold. It ends with the
// process, or when unlock is called.
func (d Dir) LockServer() (unlock func() error, err error) {
	// Serving holds the lock for an instant, and a killed server takes one to go.
	ctx, cancel := context.WithTimeout(context.Background(), 500*time.Millisecond)
	defer cancel()
	lock := d.serverLock()
	if _, err := lock.TryLockContext(ctx, 5*time.Millisecond); errors.Is(err, context.DeadlineExceeded) {
		return nil, fmt.Errorf("another hutch server is using %s; stop it, or give this one its own with --data", d)
	} else if err != nil {
		return nil, fmt.Errorf("cannot lock the data directory: %w", err)
	}
	return lock.Unlock, nil
}

// Serving reports whether a server holds the directory now.
func (d Dir) Serving() bool {
	lock := d.serverLock()
	free, err := lock.TryRLock()
	_ = lock.Unlock()
	return err == nil && !free
}

// RemoveEndpoint withdraws what an earlier server published.
func (d Dir) RemoveEndpoint() error {
	return os.RemoveAll(d.endpointFile())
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
