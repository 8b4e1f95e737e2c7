-- +goose Up
-- record is the sealed JSON of the whole object; the other columns are for queries.
CREATE TABLE sandboxes (
    id            TEXT PRIMARY KEY,
    project       TEXT   NOT NULL,
    state         TEXT   NOT NULL,
    template_id   TEXT   NOT NULL,
    template_name TEXT   NOT NULL,
    started_at    BIGINT NOT NULL,
    deadline      BIGINT NOT NULL,
    metadata      TEXT   NOT NULL,
    record        BYTEA  NOT NULL
);
CREATE INDEX sandboxes_live ON sandboxes (project, started_at, id) WHERE state <> 'ended';
CREATE INDEX sandboxes_ended ON sandboxes (deadline) WHERE state = 'ended';

CREATE TABLE snapshots (
    id         TEXT   NOT NULL,
    tag        TEXT   NOT NULL,
    project    TEXT   NOT NULL,
    name       TEXT   NOT NULL,
    source     TEXT   NOT NULL,
    created_at BIGINT NOT NULL,
    record     BYTEA  NOT NULL,
    PRIMARY KEY (id, tag)
);
CREATE UNIQUE INDEX snapshots_named ON snapshots (project, name, tag) WHERE name <> '';
CREATE INDEX snapshots_listed ON snapshots (project, created_at);
