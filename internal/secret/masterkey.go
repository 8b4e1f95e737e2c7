package secret

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/pflag"

	"github.com/hutchbox/hutch/internal/datadir"
)

// proofLabel is the label of the empty record that ties a database to its key.
const proofLabel = "master key proof"

type masterKey [32]byte

func newMasterKey() (key masterKey) {
	_, _ = rand.Read(key[:]) // never fails
	return key
}

// Settings say where the master key is.
type Settings struct{ MasterKeyFile string }

// Flags declares the flags.
func (s *Settings) Flags(fs *pflag.FlagSet) {
	fs.StringVar(&s.MasterKeyFile, "master-key-file", "",
		"`FILE` with the key that encrypts secrets and sandbox records; made if missing (default: keys/master.key in the data directory)")
}

// Path returns the master key's file.
func (s Settings) Path(dir datadir.Dir) string {
	if s.MasterKeyFile != "" {
		return s.MasterKeyFile
	}
	return filepath.Join(dir.Keys(), "master.key")
}

// ProofStore remembers which master key a database is encrypted under.
type ProofStore interface {
	// MasterKeyProof returns nil if none was stored.
	MasterKeyProof(ctx context.Context) ([]byte, error)
	// AddMasterKeyProof durably stores proof, unless there is one already.
	AddMasterKeyProof(ctx context.Context, proof []byte) error
}

// LoadSealer returns the sealer for the master key at path, making the file for
// a database that has no key yet. It refuses any key but the database's own.
func LoadSealer(ctx context.Context, path string, store ProofStore) (*Sealer, error) {
	proof, err := store.MasterKeyProof(ctx)
	if err != nil {
		return nil, err
	}
	key, err := readMasterKey(path)
	if errors.Is(err, fs.ErrNotExist) {
		if proof != nil {
			return nil, fmt.Errorf("the database is encrypted, and its master key %s is missing; restore that file, or name it with --master-key-file", path)
		}
		if err := createMasterKey(path); err != nil {
			return nil, fmt.Errorf("cannot make the master key; choose another place with --master-key-file: %w", err)
		}
		key, err = readMasterKey(path)
	}
	if err != nil {
		return nil, err
	}
	sealer := sealerFor(key)
	if proof == nil {
		if err := store.AddMasterKeyProof(ctx, sealer.Seal(nil, proofLabel)); err != nil {
			return nil, err
		}
		if proof, err = store.MasterKeyProof(ctx); err != nil {
			return nil, err
		}
	}
	if _, err := sealer.Open(proof, proofLabel); err != nil {
		return nil, fmt.Errorf("%s is not the master key that the database is encrypted under; name the right file with --master-key-file", path)
	}
	return sealer, nil
}

func readMasterKey(path string) (masterKey, error) {
	file, err := os.ReadFile(path)
	if err != nil {
		return masterKey{}, fmt.Errorf("cannot read the master key: %w", err)
	}
	text := strings.TrimSpace(strings.TrimPrefix(string(file), "\ufeff"))
	for _, decode := range []func(string) ([]byte, error){hex.DecodeString, base64.StdEncoding.DecodeString} {
		if key, err := decode(text); err == nil && len(key) == len(masterKey{}) {
			return masterKey(key), nil
		}
	}
	return masterKey{}, fmt.Errorf("%s should hold 32 random bytes in hex or base64, as `openssl rand -hex 32` prints them", path)
}

// createMasterKey durably publishes a whole file, and never replaces one.
func createMasterKey(path string) error {
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	f, err := os.CreateTemp(dir, ".master-key-")
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(f.Name()) }()
	key := newMasterKey()
	_, err = fmt.Fprintf(f, "%x\n", key[:])
	if err := errors.Join(err, f.Sync(), f.Close()); err != nil {
		return err
	}
	if err := os.Link(f.Name(), path); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	if err := syncDir(dir); err != nil {
		return err
	}
	// dir may be new too. Its parent need not be readable if it is not.
	if err := syncDir(filepath.Dir(dir)); !errors.Is(err, fs.ErrPermission) {
		return err
	}
	return nil
}

func syncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}
