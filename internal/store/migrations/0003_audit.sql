-- +goose Up
CREATE TABLE audit_events (
    seq     BIGINT PRIMARY KEY,
    at      BIGINT NOT NULL,
    key_id  TEXT NOT NULL,
    project TEXT NOT NULL,
    sandbox TEXT NOT NULL,
    kind    TEXT NOT NULL,
    action  TEXT NOT NULL,
    -- A JSON object of strings, or null.
    fields  TEXT NOT NULL
);
CREATE INDEX audit_events_by_project ON audit_events (project, seq);
CREATE INDEX audit_events_by_sandbox ON audit_events (sandbox, project, seq);

-- One row. Writers update it first, so events are numbered in commit order and
-- a reader that follows by number misses none.
CREATE TABLE audit_sequence (last_seq BIGINT NOT NULL);
INSERT INTO audit_sequence (last_seq) VALUES (0);
