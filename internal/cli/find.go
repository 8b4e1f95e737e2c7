package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/client"
)

// errNoSandbox is wrapped when no host has a record of a sandbox.
var errNoSandbox = errors.New("there is no sandbox")

// hostsOf returns the host of one sandbox and its whole id, or for "" all hosts.
// The server stands in for a sandbox whose record has gone, since its events and
// snapshots are kept longer.
func hostsOf(cmd *cobra.Command, id string) ([]host, string, error) {
	if id == "" {
		all, err := hosts(cmd)
		return all, "", err
	}
	f, err := find(cmd, id)
	if errors.Is(err, errNoSandbox) && len(f.id) == sandboxIDLength {
		if c, serverErr := connect(cmd); serverErr == nil {
			return []host{{Client: c}}, f.id, nil
		}
	}
	return []host{f.host}, f.id, err
}

const sandboxIDLength = 21

// found is a sandbox and the way to it.
type found struct {
	host
	apiv1.Inspection
	id string
}

// find returns the sandbox with this id, even if it has ended, or the only live
// one whose id begins so.
func find(cmd *cobra.Command, id string) (found, error) {
	all, err := hosts(cmd)
	if err != nil {
		return found{}, err
	}
	return findAmong(cmd.Context(), all, id)
}

func findAmong(ctx context.Context, all []host, id string) (found, error) {
	if f, ok, err := findRun(ctx, all, id); ok {
		return f, err
	}
	id = strings.ToLower(strings.TrimSpace(id))
	if id == "" || strings.Trim(id, "abcdefghijklmnopqrstuvwxyz0123456789") != "" {
		return found{}, fmt.Errorf("%q is not a sandbox id; `hutch ls` lists them", id)
	}
	for _, h := range all {
		if f, err := h.inspect(ctx, id); client.Status(err) != http.StatusNotFound && !h.gone(err) {
			return f, err
		}
	}
	var match found
	for _, h := range all {
		listed, err := h.list(ctx, apiv1.ListAllSandboxesParams{})
		if err != nil {
			return found{}, err
		}
		for _, s := range listed {
			if !strings.HasPrefix(s.SandboxID, id) {
				continue
			}
			if match.id != "" {
				return found{}, fmt.Errorf("%q begins both %s and %s; give more of the id", id, match.id, s.SandboxID)
			}
			match = found{host: h, id: s.SandboxID}
		}
	}
	if match.id == "" {
		return found{id: id}, fmt.Errorf("%w %s; `hutch ls` lists them", errNoSandbox, id)
	}
	return match.inspect(ctx, match.id)
}

// findRun returns the sandbox of the run with this name, if one is in progress.
func findRun(ctx context.Context, all []host, name string) (f found, ok bool, err error) {
	for _, h := range all {
		if !h.run || h.name != name {
			continue
		}
		if ok {
			return found{}, true, fmt.Errorf("more than one run is named %s; give its sandbox's id, from `hutch ls`", name)
		}
		var listed []apiv1.ListedSandbox
		if listed, err = h.list(ctx, apiv1.ListAllSandboxesParams{}); len(listed) > 0 {
			f, err = h.inspect(ctx, listed[len(listed)-1].SandboxID)
			ok = true
		}
	}
	return f, ok, err
}

// workdir is where commands start unless they say: a run's own folder.
func (f found) workdir() string {
	if !f.run {
		return ""
	}
	return f.Sandbox.Metadata[workdirLabel]
}

// findLive is find for a sandbox that must not have ended.
func findLive(cmd *cobra.Command, id string) (found, error) {
	f, err := find(cmd, id)
	if err == nil && f.Sandbox.State == "ended" {
		err = client.Ended(f.Sandbox)
	}
	return f, err
}

func (h host) inspect(ctx context.Context, id string) (found, error) {
	inspection, err := client.Decode[apiv1.Inspection](h.InspectSandbox(ctx, id))
	return found{host: h, Inspection: inspection, id: id}, err
}

func (h host) list(ctx context.Context, params apiv1.ListAllSandboxesParams) ([]apiv1.ListedSandbox, error) {
	listed, err := client.Pages[apiv1.ListedSandbox](func(token *string) (*http.Response, error) {
		params.NextToken = token
		return h.ListAllSandboxes(ctx, &params)
	})
	if h.gone(err) {
		return nil, nil
	}
	return listed, err
}

// enter returns the sandbox, ready for commands, and leaves its deadline alone.
func (f found) enter(ctx context.Context) (*client.Sandbox, error) {
	detail := f.Sandbox
	if detail.State == "ended" {
		return nil, client.Ended(detail)
	}
	if detail.EnvdAccessToken == "" {
		var err error
		if detail, err = client.Decode[apiv1.SandboxDetail](f.GetSandbox(ctx, f.id)); err != nil {
			return nil, err
		}
	}
	if detail.EnvdAccessToken == "" {
		return nil, errors.New("this key can only read; use one with the role use or admin")
	}
	wakes := detail.Drained || (detail.Lifecycle.AutoResume && detail.PauseMode != "filesystem")
	if detail.State == "paused" && !wakes {
		// Resuming gives it a deadline at which it may be killed, so its owner must ask.
		return nil, fmt.Errorf("sandbox %s is paused; run `hutch resume %[1]s` first", f.id)
	}
	return f.Client.Sandbox(f.id, detail.EnvdAccessToken), nil
}

// templateName is what people call a sandbox's template.
func templateName(alias, id string) string { return cmp.Or(alias, id) }
