-- +goose Up
-- Zero is no limit.
CREATE TABLE quotas (
    project             TEXT PRIMARY KEY,
    sandboxes           BIGINT NOT NULL,
    cpus                BIGINT NOT NULL,
    memory              BIGINT NOT NULL,
    starts_per_minute   BIGINT NOT NULL,
    requests_per_second BIGINT NOT NULL
);

CREATE TABLE usage_runs (
    started_at BIGINT NOT NULL,
    sandbox    TEXT NOT NULL,
    project    TEXT NOT NULL,
    cpus       BIGINT NOT NULL,
    memory     BIGINT NOT NULL,
    -- Zero while it runs.
    ended_at   BIGINT NOT NULL,
    PRIMARY KEY (started_at, sandbox)
);
CREATE INDEX usage_runs_open ON usage_runs (ended_at) WHERE ended_at = 0;

-- One row: the last time at which the runs without an end were seen running.
CREATE TABLE usage_clock (seen_at BIGINT NOT NULL);
INSERT INTO usage_clock (seen_at) VALUES (0);
