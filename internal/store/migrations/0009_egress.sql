-- +goose Up
-- record is the gateway's JSON for one sandbox: what it has used, been denied and had approved.
CREATE TABLE egress (
    sandbox  TEXT PRIMARY KEY,
    saved_at BIGINT NOT NULL,
    record   BYTEA  NOT NULL
);
