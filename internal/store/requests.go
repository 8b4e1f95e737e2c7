package store

import (
	"context"
	"database/sql"
	"time"
)

// ClaimRequest stores the record of a request under its idempotency key, or
// returns the record that is there already. A record lasts for keep.
func (s *Store) ClaimRequest(ctx context.Context, project, key string, record []byte, keep time.Duration) (earlier []byte, err error) {
	now := time.Now()
	err = s.write(ctx, func(tx *sql.Tx) error {
		if _, err := tx.Exec(`DELETE FROM idempotent_requests WHERE created_at < $1`, nanos(now.Add(-keep))); err != nil {
			return err
		}
		added, err := affected(tx.Exec(`
			INSERT INTO idempotent_requests (project, key, sealed, created_at) VALUES ($1, $2, $3, $4)
			ON CONFLICT DO NOTHING`, project, key, record, nanos(now)))
		if err != nil || added > 0 {
			return err
		}
		return tx.QueryRow(`SELECT sealed FROM idempotent_requests WHERE project = $1 AND key = $2`, project, key).Scan(&earlier)
	})
	return earlier, err
}

// UpdateRequest replaces a claimed record.
func (s *Store) UpdateRequest(ctx context.Context, project, key string, record []byte) error {
	_, err := s.exec(ctx, `UPDATE idempotent_requests SET sealed = $3 WHERE project = $1 AND key = $2`, project, key, record)
	return err
}

// ForgetRequest frees a key for another attempt.
func (s *Store) ForgetRequest(ctx context.Context, project, key string) error {
	_, err := s.exec(ctx, `DELETE FROM idempotent_requests WHERE project = $1 AND key = $2`, project, key)
	return err
}
