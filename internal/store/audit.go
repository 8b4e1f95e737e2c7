package store

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/hutchbox/hutch/internal/audit"
)

var _ audit.Store = (*Store)(nil)

// deleteStep is how many rows a long deletion takes in each transaction.
const deleteStep = 500

// AppendEvents implements audit.Store.
func (s *Store) AppendEvents(ctx context.Context, events []audit.Event) error {
	fields := make([][]byte, len(events))
	for i, e := range events {
		var err error
		if fields[i], err = json.Marshal(e.Fields); err != nil {
			return err
		}
	}
	return s.write(ctx, func(tx *sql.Tx) error {
		var last int64
		if err := tx.QueryRow(`UPDATE audit_sequence SET last_seq = last_seq + $1 RETURNING last_seq`, len(events)).Scan(&last); err != nil {
			return err
		}
		insert, err := tx.Prepare(`
			INSERT INTO audit_events (seq, at, key_id, project, sandbox, kind, action, fields)
			VALUES ($1, $2, $3, $4, $5, $6, $7, $8)`)
		if err != nil {
			return err
		}
		defer func() { _ = insert.Close() }()
		first := last - int64(len(events)) + 1
		for i, e := range events {
			if _, err := insert.Exec(first+int64(i), nanos(e.Time), e.Key, e.Project, e.Sandbox, string(e.Kind), e.Action, string(fields[i])); err != nil {
				return err
			}
		}
		return nil
	})
}

// Events implements audit.Store.
func (s *Store) Events(ctx context.Context, q audit.Query) ([]audit.Event, error) {
	var c conditions
	if !q.AllProjects {
		c.add("project = ?", q.Project)
	}
	addIf(&c, "sandbox = ?", q.Sandbox)
	addIf(&c, "key_id = ?", q.Key)
	addIf(&c, "at >= ?", nanos(q.Since))
	addIf(&c, "at < ?", nanos(q.Until))
	addIf(&c, "seq > ?", q.After)
	addIf(&c, "seq < ?", q.Before)
	addOneOf(&c, "kind", q.Kinds)
	if len(q.Actions) > 0 {
		addOneOf(&c, "action", slices.Concat(q.Actions, []string{audit.Dropped, audit.Trimmed}))
	}
	order := "ASC"
	if q.NewestFirst {
		order = "DESC"
	}
	return all(ctx, s, func(r row) (e audit.Event, err error) {
		var fields []byte
		if err := r.Scan(&e.Seq, timeInto(&e.Time), &e.Key, &e.Project, &e.Sandbox, &e.Kind, &e.Action, &fields); err != nil {
			return e, err
		}
		err = json.Unmarshal(fields, &e.Fields)
		return e, err
	}, fmt.Sprintf(`SELECT seq, at, key_id, project, sandbox, kind, action, fields FROM audit_events%s ORDER BY seq %s LIMIT %d`,
		c.where(), order, q.Limit), c.args...)
}

// LastEvent implements audit.Store.
func (s *Store) LastEvent(ctx context.Context) (int64, error) {
	return one(ctx, s, column[int64], `SELECT last_seq FROM audit_sequence`)
}

// ExpireEvents implements audit.Store.
func (s *Store) ExpireEvents(ctx context.Context, before time.Time) error {
	_, err := s.deleteInSteps(ctx, `
		DELETE FROM audit_events
		WHERE seq IN (SELECT seq FROM audit_events ORDER BY seq LIMIT $1) AND at < $2`, nanos(before))
	return err
}

// TrimEvents implements audit.Store.
func (s *Store) TrimEvents(ctx context.Context, source audit.Source, keep int64) (int64, error) {
	through, err := one(ctx, s, column[int64], `
		SELECT seq FROM (
			SELECT seq, sum(octet_length(fields) + $5) OVER (ORDER BY seq DESC) AS newer FROM audit_events
			WHERE sandbox = $1 AND project = $2 AND kind = $3 AND action = $4
		) AS sized WHERE newer > $6 ORDER BY seq DESC LIMIT 1`,
		source.Sandbox, source.Project, string(source.Kind), source.Action, audit.Overhead, keep)
	if errors.Is(err, sql.ErrNoRows) {
		return 0, nil
	}
	if err != nil {
		return 0, err
	}
	return s.deleteInSteps(ctx, `
		DELETE FROM audit_events WHERE seq IN (
			SELECT seq FROM audit_events
			WHERE sandbox = $2 AND project = $3 AND kind = $4 AND action = $5 AND seq <= $6 LIMIT $1)`,
		source.Sandbox, source.Project, string(source.Kind), source.Action, through)
}

// deleteInSteps repeats a deletion of at most $1 rows until none are left, so
// that other writers get their turns. args are $2 onwards.
func (s *Store) deleteInSteps(ctx context.Context, query string, args ...any) (total int64, err error) {
	args = append([]any{deleteStep}, args...)
	for ctx.Err() == nil {
		deleted, err := s.exec(ctx, query, args...)
		total += deleted
		if err != nil || deleted < deleteStep {
			return total, err
		}
	}
	return total, ctx.Err()
}
