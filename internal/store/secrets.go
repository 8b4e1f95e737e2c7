package store

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"

	"github.com/hutchbox/hutch/internal/secret"
)

var (
	_ secret.Store      = (*Store)(nil)
	_ secret.ProofStore = (*Store)(nil)
)

const secretColumns = `id, project, name, version, metadata, sealed, created_at, updated_at`

func scanSecret(r row) (v secret.Secret, err error) {
	var metadata []byte
	if err := r.Scan(&v.ID, &v.Project, &v.Name, &v.Version, &metadata, &v.Sealed, timeInto(&v.CreatedAt), timeInto(&v.UpdatedAt)); err != nil {
		return v, err
	}
	err = json.Unmarshal(metadata, &v.Metadata)
	return v, err
}

// PutSecret implements secret.Store.
func (s *Store) PutSecret(ctx context.Context, v secret.Secret) error {
	metadata, err := json.Marshal(v.Metadata)
	if err != nil {
		return err
	}
	_, err = s.execDurable(ctx, `
		INSERT INTO secrets (`+secretColumns+`) VALUES ($1, $2, $3, $4, $5, $6, $7, $8)
		ON CONFLICT (id) DO UPDATE SET version = $4, metadata = $5, sealed = $6, updated_at = $8`,
		v.ID, v.Project, v.Name, v.Version, string(metadata), v.Sealed, nanos(v.CreatedAt), nanos(v.UpdatedAt))
	return err
}

// Secret implements secret.Store.
func (s *Store) Secret(ctx context.Context, project, ref string) (secret.Secret, bool, error) {
	v, err := one(ctx, s, scanSecret, `SELECT `+secretColumns+` FROM secrets WHERE project = $1 AND (id = $2 OR name = $2)`, project, ref)
	if errors.Is(err, sql.ErrNoRows) {
		return v, false, nil
	}
	return v, err == nil, err
}

// Secrets implements secret.Store.
func (s *Store) Secrets(ctx context.Context, project, after string, limit int) ([]secret.Secret, error) {
	return all(ctx, s, scanSecret, `SELECT `+secretColumns+` FROM secrets WHERE project = $1 AND name > $2 ORDER BY name LIMIT $3`, project, after, limit)
}

// CountSecrets implements secret.Store.
func (s *Store) CountSecrets(ctx context.Context, project string) (int, error) {
	return one(ctx, s, column[int], `SELECT count(*) FROM secrets WHERE project = $1`, project)
}

// DeleteSecret implements secret.Store.
func (s *Store) DeleteSecret(ctx context.Context, id string) error {
	_, err := s.execDurable(ctx, `DELETE FROM secrets WHERE id = $1`, id)
	return err
}

// MasterKeyProof implements secret.ProofStore.
func (s *Store) MasterKeyProof(ctx context.Context) ([]byte, error) {
	proof, err := one(ctx, s, column[[]byte], `SELECT proof FROM master_key`)
	if errors.Is(err, sql.ErrNoRows) {
		return nil, nil
	}
	return proof, err
}

// AddMasterKeyProof implements secret.ProofStore.
func (s *Store) AddMasterKeyProof(ctx context.Context, proof []byte) error {
	_, err := s.execDurable(ctx, `INSERT INTO master_key (id, proof) VALUES (1, $1) ON CONFLICT DO NOTHING`, proof)
	return err
}
