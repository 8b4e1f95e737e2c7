package store

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"slices"
	"time"

	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/sandbox"
)

// PutSandbox implements sandbox.Store.
func (l *Lifecycle) PutSandbox(ctx context.Context, s sandbox.Sandbox, durable bool) error {
	record, err := l.seal(s, s.ID)
	if err != nil {
		return err
	}
	metadata, err := json.Marshal(s.Metadata)
	if err != nil {
		return err
	}
	exec := l.db.exec
	if durable {
		exec = l.db.execDurable
	}
	_, err = exec(ctx, `
		INSERT INTO sandboxes (id, project, state, template_id, template_name, started_at, deadline, metadata, record)
		VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)
		ON CONFLICT (id) DO UPDATE SET state = excluded.state, deadline = excluded.deadline, record = excluded.record`,
		s.ID, s.Project, string(s.State), s.Template.ID, s.Template.Name, nanos(s.StartedAt), nanos(s.Deadline), string(metadata), record)
	return err
}

// Sandbox implements sandbox.Store.
func (l *Lifecycle) Sandbox(ctx context.Context, project, id string) (sandbox.Sandbox, error) {
	s, err := one(ctx, l.db, records[sandbox.Sandbox](l), `SELECT id, record FROM sandboxes WHERE id = $1 AND project = $2`, id, project)
	if errors.Is(err, sql.ErrNoRows) {
		err = fault.New(fault.NotFound, "sandbox %.64q was not found", id)
	}
	return s, err
}

// LiveSandboxes implements sandbox.Store.
func (l *Lifecycle) LiveSandboxes(ctx context.Context) ([]sandbox.Sandbox, error) {
	return all(ctx, l.db, records[sandbox.Sandbox](l), `SELECT id, record FROM sandboxes WHERE state <> 'ended'`)
}

// ForgetEnded implements sandbox.Store.
func (l *Lifecycle) ForgetEnded(ctx context.Context, before time.Time) error {
	_, err := l.db.exec(ctx, `DELETE FROM sandboxes WHERE state = 'ended' AND deadline < $1`, nanos(before))
	return err
}

// Sandboxes implements sandbox.Store.
func (l *Lifecycle) Sandboxes(ctx context.Context, q sandbox.Query) (page []sandbox.Sandbox, next string, err error) {
	query, args, err := sandboxQuery(q)
	if err != nil {
		return nil, "", err
	}
	rows, err := l.db.reader.QueryContext(l.db.readContext(ctx), query, args...)
	if err != nil {
		return nil, "", err
	}
	defer func() { _ = rows.Close() }()
	for rows.Next() {
		var (
			id               string
			metadata, sealed sql.RawBytes
		)
		if err := rows.Scan(&id, &metadata, &sealed); err != nil {
			return nil, "", err
		}
		if !hasMetadata(metadata, q.Metadata) {
			continue
		}
		if len(page) == limitOf(q.Page) {
			last := page[len(page)-1]
			return page, cursorAt(last.StartedAt, last.ID), nil
		}
		s, err := unseal[sandbox.Sandbox](l, sealed, id)
		if err != nil {
			return nil, "", err
		}
		page = append(page, s)
	}
	return page, "", rows.Err()
}

func sandboxQuery(q sandbox.Query) (string, []any, error) {
	var c conditions
	c.add("project = ?", q.Project)
	// These are the very words of the indexes.
	if slices.Equal(q.States, []sandbox.State{sandbox.Running}) {
		c.add("state = 'running'")
	} else if !slices.Contains(q.States, sandbox.Ended) {
		c.add("state <> 'ended'")
	}
	addOneOf(&c, "state", q.States)
	if q.Template != "" {
		name, _ := sandbox.SplitRef(q.Project, q.Template)
		c.add("(template_id IN (?, ?) OR template_name IN (?, ?))", q.Template, name, q.Template, name)
	}
	addIf(&c, "instr(lower(id || ' ' || template_name || ' ' || metadata), lower(?)) > 0", q.Search)
	if !q.StartedAfter.IsZero() {
		c.add("started_at >= ?", nanos(q.StartedAfter))
	}
	beyond, order := "<", " ORDER BY started_at DESC, id DESC"
	if q.OldestFirst {
		beyond, order = ">", " ORDER BY started_at, id"
	}
	if q.Cursor != "" {
		from, err := parseCursor(q.Cursor)
		if err != nil {
			return "", nil, err
		}
		c.add("(started_at, id) "+beyond+" (?, ?)", from.at, from.key)
	}
	return "SELECT id, metadata, record FROM sandboxes" + c.where() + order, c.args, nil
}

func hasMetadata(stored []byte, wanted map[string]string) bool {
	if len(wanted) == 0 {
		return true
	}
	var metadata map[string]string
	if json.Unmarshal(stored, &metadata) != nil {
		return false
	}
	for key, want := range wanted {
		if got, ok := metadata[key]; !ok || got != want {
			return false
		}
	}
	return true
}
