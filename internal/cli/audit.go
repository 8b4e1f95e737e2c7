package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/termtext"
)

// eventFlags are the flags that `logs` and `audit` share.
type eventFlags struct {
	follow       bool
	tail         int
	since, until moment
}

func (f *eventFlags) add(cmd *cobra.Command) {
	cmd.Flags().BoolVarP(&f.follow, "follow", "f", false, "keep printing events as they happen")
	cmd.Flags().IntVarP(&f.tail, "tail", "n", 0, "begin with the last `N` events")
	cmd.Flags().Bool("json", false, "print JSON Lines")
	periodFlags(cmd, &f.since, &f.until)
}

func (f *eventFlags) params(cmd *cobra.Command, sandbox string) apiv1.GetAuditParams {
	params := apiv1.GetAuditParams{SandboxID: optional(sandbox), Since: f.since.at, Until: f.until.at, Follow: optional(f.follow)}
	if cmd.Flags().Changed("tail") {
		params.Tail = &f.tail
	}
	return params
}

func logsCommand() *cobra.Command {
	var f eventFlags
	cmd := &cobra.Command{
		Use:   "logs SANDBOX",
		Short: "Print what happened in a sandbox",
		Long: `Print what happened to a sandbox, even one that has ended: its life, commands, file
transfers and network decisions. The output of commands is not recorded.`,
		Example:           `  hutch logs --follow "$id"`,
		Args:              arguments(1, 1),
		ValidArgsFunction: complete(sandboxIDs("")),
		RunE: func(cmd *cobra.Command, args []string) error {
			s, err := find(cmd, args[0])
			if err != nil {
				return err
			}
			f.follow = f.follow && s.Sandbox.State != "ended"
			return s.events(cmd.Context(), f.params(cmd, s.id), func(e apiv1.AuditEvent) error {
				err := printEvent(cmd, e)
				if err == nil && f.follow && e.Kind == "lifecycle" && e.Action == "end" {
					return exitStatus(0)
				}
				return err
			})
		},
	}
	f.add(cmd)
	return cmd
}

func auditCommand() *cobra.Command {
	var f eventFlags
	var kinds, actions []string
	var key, project string
	cmd := &cobra.Command{
		Use:   "audit [SANDBOX]",
		Short: "Print or follow the audit log",
		Long: `Print the audit log of the server and of each "hutch run" in progress, oldest
first, with the key that asked for each thing.`,
		Example: `  hutch audit --follow --kind network --action deny
  hutch audit "$id" --since 10m
  hutch audit --project '*' --json > audit.jsonl`,
		Args:              arguments(0, 1),
		ValidArgsFunction: complete(sandboxIDs("")),
		RunE: func(cmd *cobra.Command, args []string) error {
			all, sandbox, err := hostsOf(cmd, append(args, "")[0])
			if err != nil {
				return err
			}
			params := f.params(cmd, sandbox)
			params.Kind, params.Action = optional(strings.Join(kinds, ",")), optional(strings.Join(actions, ","))
			params.Key, params.Project = optional(key), optional(project)
			return printAudit(cmd, all, params)
		},
	}
	f.add(cmd)
	cmd.Flags().StringSliceVar(&kinds, "kind", nil, "only this `KIND`: lifecycle, command, file, network, secret, approval or admin")
	cmd.Flags().StringSliceVar(&actions, "action", nil, "only this `ACTION`, such as deny")
	cmd.Flags().StringVar(&key, "key", "", "only what the key with this `ID` asked for")
	projectFlag(cmd, &project, anyProjectUsage)
	return cmd
}

func printAudit(cmd *cobra.Command, all []host, params apiv1.GetAuditParams) error {
	var printing sync.Mutex
	readers, ctx := errgroup.WithContext(cmd.Context())
	if params.Follow == nil {
		readers.SetLimit(1)
	}
	for _, h := range all {
		if h.run && params.Project != nil && *params.Project != "*" {
			continue
		}
		readers.Go(func() error {
			return h.events(ctx, params, func(e apiv1.AuditEvent) error {
				printing.Lock()
				defer printing.Unlock()
				var origin []string
				for _, pair := range [][2]string{{"project", e.Project}, {"sandbox", e.Sandbox}, {"key", e.Key}} {
					if pair[1] != "" && (pair[0] != "project" || params.Project != nil) {
						origin = append(origin, pair[0]+"="+termtext.Field(pair[1]))
					}
				}
				return printEvent(cmd, e, origin...)
			})
		})
	}
	return readers.Wait()
}

// events hands over each event. When following, it carries on across a restart
// of the server.
func (h host) events(ctx context.Context, params apiv1.GetAuditParams, handle func(apiv1.AuditEvent) error) error {
	for reached := false; ; {
		resp, failure := h.GetAudit(ctx, &params) //nolint:bodyclose // Lines closes it
		reached = reached || failure == nil
		for event, err := range client.Lines[apiv1.AuditEvent](resp, failure) {
			if failure = err; err != nil {
				break
			}
			if err := handle(event); err != nil {
				return err
			}
			params.After, params.Tail = &event.Seq, nil
		}
		if h.gone(failure) {
			return nil
		}
		away := failure == nil || errors.Is(failure, client.ErrUnreachable) || client.Status(failure) >= 500
		over := params.Until != nil && time.Now().After(*params.Until)
		if params.Follow == nil || !reached || !away || over || ctx.Err() != nil {
			return failure
		}
		time.Sleep(500 * time.Millisecond)
	}
}

func printEvent(cmd *cobra.Command, e apiv1.AuditEvent, origin ...string) error {
	if wantsJSON(cmd) {
		return printJSONLine(cmd, e)
	}
	line := fmt.Sprintf("%s %-9s %-8s %s", e.Time.Local().Format("2006-01-02T15:04:05.000Z07:00"),
		termtext.Field(e.Kind), termtext.Field(e.Action), strings.Join(append(origin, pairsText(e.Fields)), " "))
	return printLine(cmd, strings.TrimRight(line, " "))
}
