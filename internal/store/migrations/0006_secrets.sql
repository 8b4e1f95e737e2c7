-- +goose Up
CREATE TABLE secrets (
    id         TEXT PRIMARY KEY,
    project    TEXT NOT NULL,
    name       TEXT NOT NULL,
    version    BIGINT NOT NULL,
    -- A JSON object of strings, or null.
    metadata   TEXT NOT NULL,
    sealed     BYTEA NOT NULL,
    created_at BIGINT NOT NULL,
    updated_at BIGINT NOT NULL,
    UNIQUE (project, name)
);

-- One row, which only the master key opens.
CREATE TABLE master_key (
    id    BIGINT PRIMARY KEY CHECK (id = 1),
    proof BYTEA NOT NULL
);
