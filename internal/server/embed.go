package server

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"sync"

	"github.com/hutchbox/hutch/internal/auth"
	"github.com/hutchbox/hutch/internal/datadir"
	"github.com/hutchbox/hutch/internal/egress/upstream"
	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/ingress"
	"github.com/hutchbox/hutch/internal/sandbox"
	"github.com/hutchbox/hutch/internal/secret"
	"github.com/hutchbox/hutch/internal/store"
)

// EmbedOptions configure a private server.
type EmbedOptions struct {
	Settings Settings
	// Name is what other commands see the run as.
	Name string
	// Secrets, by lower-case name, come before those of the data directory.
	Secrets map[string]string
	// SecretSources come before Secrets, and are asked at each use.
	SecretSources map[string]func(context.Context) (string, error)
	// AllowHint words the way to allow a denied destination.
	AllowHint func(entry string) string
	// Keep, if set, is a folder that outlives the server; see Embedded.Keep.
	Keep string
	// Shares are in every sandbox, by their path there. The caller answers for them.
	Shares map[string]sandbox.Share
	// Records, if set, were begun ahead of time. They serve one server.
	Records Records
	// Outside is what sandboxes reach in place of the network.
	Outside Outside
	Log     *slog.Logger
}

// Outside stands in for the system's resolver, dialer and trusted roots, each if
// it is set. The gateway's checks come before it, as they do before the system's.
type Outside struct {
	Resolver upstream.Resolver
	Dial     upstream.DialFunc
	Roots    *x509.CertPool
}

// Records returns a private server's empty database, once that is ready.
type Records func() (*store.Store, error)

// NewRecords starts to make them, so that the caller can do other work meanwhile.
func NewRecords() Records {
	records := sync.OnceValues(func() (*store.Store, error) { return store.OpenMemory(context.Background()) })
	go func() { _, _ = records() }()
	return records
}

// Embedded is a private server in this process. It serves the HTTP API on a
// socket in a locked folder of its own, and its sandboxes end with it.
type Embedded struct {
	// Socket is the path of that socket, and Key an admin key for it.
	Socket, Key string

	run  *datadir.Run
	node *node
}

// Embed starts a private server.
func Embed(ctx context.Context, o EmbedOptions) (_ *Embedded, err error) {
	if err := o.Settings.check(); err != nil {
		return nil, err
	}
	data, err := o.Settings.OpenData()
	if err != nil {
		return nil, err
	}
	log := cmp.Or(o.Log, slog.New(slog.DiscardHandler))
	if err := sweepRuns(data); err != nil {
		log.Warn("could not remove what an earlier run left", "error", err)
	}
	site, err := ingress.NewSite(ingress.Settings{MaxRequests: o.Settings.Ingress.MaxRequests}, ingress.Place{Listen: "localhost:80"})
	if err != nil {
		return nil, err
	}
	e := &Embedded{}
	if e.run, err = data.NewRun(); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, e.Close())
		}
	}()
	e.node, err = assemble(ctx, &plan{
		settings: &o.Settings, data: data, log: log, site: site, private: true, records: o.Records, outside: o.Outside,
		live: filepath.Join(e.run.Path, "live"), saves: filepath.Join(cmp.Or(o.Keep, e.run.Path), "saves"), keep: o.Keep,
		secrets: &runSecrets{data: data, settings: o.Settings.Secret, known: o.Secrets, sources: o.SecretSources}, allowHint: o.AllowHint, shares: o.Shares,
	})
	if err != nil {
		return nil, err
	}
	operator := auth.KeyRequest{Project: auth.DefaultProject, Role: auth.Admin, Operator: true}
	if _, e.Key, err = e.node.keys.CreateKey(ctx, auth.Key{Operator: true}, operator); err != nil {
		return nil, err
	}
	e.Socket = filepath.Join(e.run.Path, "api.sock")
	ln, err := listenUnix(e.Socket)
	if err != nil {
		return nil, err
	}
	e.node.serve(ln)
	return e, e.run.Publish(datadir.RunInfo{Name: cmp.Or(o.Name, filepath.Base(e.run.Path)), Socket: e.Socket, Key: e.Key})
}

// listenUnix binds a path of any length, by way of its folder's descriptor.
func listenUnix(path string) (net.Listener, error) {
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	ln, err := net.ListenUnix("unix", &net.UnixAddr{Name: fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), filepath.Base(path))})
	if err != nil {
		return nil, err
	}
	ln.SetUnlinkOnClose(false)
	return ln, nil
}

// Close ends the sandboxes and removes the folder.
func (e *Embedded) Close() (err error) {
	if e.node != nil {
		err = e.node.close(context.Background(), sandbox.KillAll)
	}
	return errors.Join(err, e.run.Remove())
}

// runSecrets gives a private server's gateway the values that it was started
// with, and otherwise those of the data directory's default project, each as it
// was when first needed.
type runSecrets struct {
	data     datadir.Dir
	settings secret.Settings
	sources  map[string]func(context.Context) (string, error)

	mu    sync.Mutex
	known map[string]string
}

func (s *runSecrets) Reveal(ctx context.Context, project, name string) (string, error) {
	if source := s.sources[name]; source != nil {
		return source(ctx)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if value, ok := s.known[name]; ok {
		return value, nil
	}
	value, err := s.stored(ctx, project, name)
	if err == nil {
		if s.known == nil {
			s.known = map[string]string{}
		}
		s.known[name] = value
	}
	return value, err
}

// HasSecret reports whether a private server would find a stored secret.
func HasSecret(ctx context.Context, settings Settings, name string) bool {
	data, err := settings.OpenData()
	if err == nil {
		_, err = (&runSecrets{data: data, settings: settings.Secret}).stored(ctx, auth.DefaultProject, name)
	}
	return err == nil
}

func (s *runSecrets) stored(ctx context.Context, project, name string) (string, error) {
	if _, err := os.Stat(s.data.Database()); errors.Is(err, fs.ErrNotExist) {
		return "", fault.New(fault.NotFound, "secret %q was not found", name)
	}
	db, err := store.Open(ctx, s.data.Database())
	if err != nil {
		return "", err
	}
	defer func() { _ = db.Close() }()
	sealer, err := secret.LoadSealer(ctx, s.settings.Path(s.data), db)
	if err != nil {
		return "", err
	}
	return secret.NewVault(db, sealer).Reveal(ctx, project, name)
}
