// Package verify makes the proof card: it starts a private server on the user's
// own programs and settings, and tries each of hutch's promises on real sandboxes.
//
// A check that expects an attempt to fail also makes one that must succeed, with
// the same probe, so that a broken probe cannot pass. Sandboxes reach nothing
// but the listeners that this package starts on loopback.
package verify

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/hutchbox/hutch/internal/server"
)

// DefaultTimeout leaves time to tidy up within a minute.
const DefaultTimeout = 55 * time.Second

// Options say what to verify.
type Options struct {
	// Settings are the operator's. The first tier in them is the one checked.
	Settings server.Settings
	// Template must be ready for use.
	Template string
	// Home, if set and writable, gets a canary for the length of the run.
	Home string
	// Timeout bounds the whole, and each wait is a part of it.
	Timeout time.Duration
	// Progress, if set, is told how many checks have ended.
	Progress func(done, all int)
	Log      *slog.Logger
}

// check is one line of the card. run returns what it saw.
type check struct {
	name, claim string
	run         func(*trial) string
	// alone is for a check that measures time, or looks at the host's processes.
	alone bool
}

var checks = []check{
	{name: "boot", claim: "A sandbox starts and runs a command.", run: checkBoot, alone: true},
	{name: "kernel", claim: "It has a kernel of its own.", run: checkKernel},
	{name: "lifecycle", claim: "It can be listed, forked and rolled back.", run: checkLifecycle},
	{name: "deadline", claim: "It ends at its deadline.", run: checkDeadline},
	{name: "commands", claim: "Input, output and exit status pass intact.", run: checkCommands},
	{name: "timeouts", claim: "A command ends at its timeout, or when killed.", run: checkTimeouts},
	{name: "host files", claim: "This machine's files are out of sight.", run: checkHostFiles},
	{name: "mounts", claim: "A read-only mount shows one folder and takes no write.", run: checkMounts},
	{name: "variables", claim: "This machine's variables are out of sight.", run: checkVariables},
	{name: "secrets", claim: "A secret reaches its host and never enters the sandbox.", run: checkSecrets},
	{name: "egress", claim: "Only listed hosts, methods and paths are reached.", run: checkEgress},
	{name: "dns", claim: "A denied name is never looked up.", run: checkDNS},
	{name: "revocation", claim: "A tighter policy cuts open connections.", run: checkRevocation},
	{name: "host ports", claim: "This machine's loopback ports are closed under an open policy.", run: checkHostPorts},
	{name: "private ranges", claim: "Private and cloud metadata addresses are banned.", run: checkRanges},
	{name: "neighbours", claim: "Sandboxes cannot see or reach each other.", run: checkNeighbours},
	{name: "memory limit", claim: "A memory hog is killed, and the sandbox lives.", run: checkMemory},
	{name: "process limit", claim: "Forks stop at the limit.", run: checkProcesses},
	{name: "disk limit", claim: "Writes stop at the limit.", run: checkDisk},
	{name: "cpu limit", claim: "A sandbox of one CPU gets no more.", run: checkCPU, alone: true},
	{name: "cgroup", claim: "The host's kernel enforces hard limits.", run: checkCgroup, alone: true},
	{name: "pause", claim: "A pause keeps files, processes and memory.", run: checkPause},
	{name: "files-only pause", claim: "A files-only pause keeps files and nothing else.", run: checkFilesOnlyPause},
	{name: "kill", claim: "A kill leaves no process, saved state or access.", run: checkKill, alone: true},
	{name: "audit", claim: "The log records what was done and denied.", run: checkAudit},
	{name: "api", claim: "The routes that E2B's SDKs call are served.", run: checkRoutes},
	{name: "authentication", claim: "Each of them needs its key or token.", run: checkAuthentication},
	{name: "latency", claim: "Creates and commands are prompt.", run: checkLatency, alone: true},
}

// atOnce is how many checks run side by side.
const atOnce = 3

// Run makes the card. It returns an error if it could not begin, with no card,
// or could not tidy up.
func Run(ctx context.Context, options Options) (_ *Card, err error) {
	began := time.Now()
	ctx, cancel := context.WithTimeoutCause(ctx, options.Timeout,
		fmt.Errorf("the %s allowed ran out; on a slow or busy machine, give a longer --timeout", options.Timeout))
	defer cancel()
	r, err := newRig(ctx, options)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, r.close()) }()
	card := newCard(options, began)
	card.finish(r.runAll(ctx, options.Progress))
	return card, nil
}

// runAll runs the first check, on which the rest depend, then those that can
// share the machine, and then the others.
func (r *rig) runAll(ctx context.Context, progress func(done, all int)) []Line {
	lines := make([]Line, len(checks))
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		run := func(i int) {
			if i > 0 && lines[0].Status != Passed {
				lines[i] = checks[i].line(NotChecked, "no sandbox starts")
			} else {
				lines[i] = r.try(ctx, checks[i])
			}
			ended <- struct{}{}
		}
		run(0)
		var together errgroup.Group
		together.SetLimit(atOnce)
		for i, c := range checks {
			if !c.alone {
				together.Go(func() error { run(i); return nil })
			}
		}
		_ = together.Wait() // none returns an error
		for i, c := range checks {
			if c.alone && i > 0 {
				run(i)
			}
		}
	}()
	done := 0
	for range ended {
		if done++; progress != nil {
			progress(done, len(checks))
		}
	}
	return lines
}

func (c check) line(status Status, detail string) Line {
	return Line{Check: c.name, Claim: c.claim, Status: status, Detail: detail}
}
