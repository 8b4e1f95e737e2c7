package store

import (
	"context"
	"database/sql"
	"errors"

	"github.com/hutchbox/hutch/internal/volume"
)

var _ volume.Store = (*Store)(nil)

const volumeColumns = `id, project, name, token, created_at`

func scanVolume(r row) (v volume.Volume, err error) {
	err = r.Scan(&v.ID, &v.Project, &v.Name, &v.Token, timeInto(&v.CreatedAt))
	return v, err
}

// AddVolume implements volume.Store.
func (s *Store) AddVolume(ctx context.Context, v volume.Volume) error {
	_, err := s.execDurable(ctx, `INSERT INTO volumes (`+volumeColumns+`) VALUES ($1, $2, $3, $4, $5)`,
		v.ID, v.Project, v.Name, v.Token, nanos(v.CreatedAt))
	return err
}

// Volume implements volume.Store.
func (s *Store) Volume(ctx context.Context, id string) (volume.Volume, bool, error) {
	return s.oneVolume(ctx, `id = $1`, id)
}

// VolumeNamed implements volume.Store.
func (s *Store) VolumeNamed(ctx context.Context, project, name string) (volume.Volume, bool, error) {
	return s.oneVolume(ctx, `project = $1 AND name = $2`, project, name)
}

func (s *Store) oneVolume(ctx context.Context, condition string, args ...any) (volume.Volume, bool, error) {
	v, err := one(ctx, s, scanVolume, `SELECT `+volumeColumns+` FROM volumes WHERE `+condition, args...)
	if errors.Is(err, sql.ErrNoRows) {
		return v, false, nil
	}
	return v, err == nil, err
}

// Volumes implements volume.Store.
func (s *Store) Volumes(ctx context.Context, project string) ([]volume.Volume, error) {
	return all(ctx, s, scanVolume, `SELECT `+volumeColumns+` FROM volumes WHERE project = $1 ORDER BY name`, project)
}

// DeleteVolume implements volume.Store.
func (s *Store) DeleteVolume(ctx context.Context, id string) error {
	_, err := s.execDurable(ctx, `DELETE FROM volumes WHERE id = $1`, id)
	return err
}
