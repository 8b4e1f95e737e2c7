package store

import (
	"context"
	"database/sql"
	"errors"
	"time"
)

// LoadEgress implements egress.Store.
func (s *Store) LoadEgress(ctx context.Context, sandboxID string) ([]byte, error) {
	record, err := one(ctx, s, column[[]byte], `SELECT record FROM egress WHERE sandbox = $1`, sandboxID)
	if errors.Is(err, sql.ErrNoRows) {
		return nil, nil
	}
	return record, err
}

// SaveEgress implements egress.Store.
func (s *Store) SaveEgress(ctx context.Context, sandboxID string, record []byte) error {
	_, err := s.exec(ctx, `INSERT INTO egress (sandbox, saved_at, record) VALUES ($1, $2, $3)
		ON CONFLICT (sandbox) DO UPDATE SET saved_at = excluded.saved_at, record = excluded.record`,
		sandboxID, nanos(time.Now()), record)
	return err
}

// PruneEgress implements egress.Store.
func (s *Store) PruneEgress(ctx context.Context, before time.Time) error {
	_, err := s.exec(ctx, `DELETE FROM egress WHERE saved_at < $1 AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE id = egress.sandbox)`, nanos(before))
	return err
}
