-- +goose Up
-- The token is sealed and not hashed, because reading a volume returns it.
CREATE TABLE volumes (
    id         TEXT PRIMARY KEY,
    project    TEXT NOT NULL,
    name       TEXT NOT NULL,
    token      TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    UNIQUE (project, name)
);
