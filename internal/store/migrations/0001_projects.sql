-- +goose Up
-- A deleted project keeps its row, so that its name, which audit events carry,
-- never passes to another owner.
CREATE TABLE projects (
    name       TEXT PRIMARY KEY,
    created_at BIGINT NOT NULL,
    deleted_at BIGINT
);

CREATE TABLE api_keys (
    id         TEXT PRIMARY KEY,
    project    TEXT NOT NULL REFERENCES projects (name),
    name       TEXT NOT NULL,
    role       TEXT NOT NULL,
    operator   BOOLEAN NOT NULL,
    hash       TEXT NOT NULL UNIQUE,
    hint       TEXT NOT NULL,
    created_at BIGINT NOT NULL
);
