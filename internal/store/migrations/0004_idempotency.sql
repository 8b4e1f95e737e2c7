-- +goose Up
CREATE TABLE idempotent_requests (
    project    TEXT NOT NULL,
    key        TEXT NOT NULL,
    -- Encrypted, since a reply holds tokens.
    sealed     BYTEA NOT NULL,
    created_at BIGINT NOT NULL,
    PRIMARY KEY (project, key)
);
CREATE INDEX idempotent_requests_by_age ON idempotent_requests (created_at);
