-- +goose Up
-- Listing the running sandboxes must not read through the paused ones.
CREATE INDEX sandboxes_running ON sandboxes (project, started_at, id) WHERE state = 'running';
