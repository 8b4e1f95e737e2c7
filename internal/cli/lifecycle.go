package cli

import (
	"errors"
	"net/http"

	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/client"
)

// onEach does act to each sandbox named, and prints the ids that it worked for.
func onEach(cmd *cobra.Command, ids []string, act func(found) error) error {
	return each(cmd, ids, func(id string) error {
		f, err := findLive(cmd, id)
		if err == nil {
			err = act(f)
		}
		if err != nil {
			return err
		}
		return printLine(cmd, f.id)
	})
}

func killCommand() *cobra.Command {
	var filter filterFlags
	var all bool
	cmd := &cobra.Command{
		Use:        "kill [SANDBOX...]",
		SuggestFor: []string{"rm", "delete", "stop"},
		Short:      "End sandboxes and discard their files",
		Long: `End sandboxes, running or paused, and print their ids. Their snapshots and volumes
stay. --all and the filters select among the server's sandboxes; that of a
"hutch run" is ended only by its id.`,
		Example: `  hutch kill "$id"
  hutch kill --metadata task=42
  hutch kill --all`,
		Args:              arguments(0, anyNumber),
		ValidArgsFunction: completeMany(sandboxIDs("")),
		RunE: func(cmd *cobra.Command, ids []string) error {
			switch selects := all || filter.any(); {
			case selects && len(ids) > 0:
				return usagef("give ids, or --all or a filter, but not both")
			case selects:
				return killMatching(cmd, filter.params())
			case len(ids) == 0:
				return usagef("name the sandboxes; give their ids, --metadata KEY=VALUE or --all")
			}
			return onEach(cmd, ids, func(f found) error { return client.Done(f.KillSandbox(cmd.Context(), f.id)) })
		},
	}
	filter.add(cmd, "running", "paused")
	cmd.Flags().BoolVar(&all, "all", false, "every sandbox of the project")
	return cmd
}

func killMatching(cmd *cobra.Command, params apiv1.ListAllSandboxesParams) error {
	c, err := connect(cmd)
	if err != nil {
		return err
	}
	listed, err := host{Client: c}.list(cmd.Context(), params)
	if err != nil {
		return err
	}
	var ids []string
	for _, s := range listed {
		ids = append(ids, s.SandboxID)
	}
	return each(cmd, ids, func(id string) error {
		switch err := client.Done(c.KillSandbox(cmd.Context(), id)); {
		case err == nil:
			return printLine(cmd, id)
		case client.Status(err) == http.StatusNotFound: // it has ended meanwhile
			return nil
		default:
			return err
		}
	})
}

func timeoutCommand() *cobra.Command {
	return &cobra.Command{
		Use:               "timeout SANDBOX TIME",
		SuggestFor:        []string{"extend"},
		Short:             "Set how much longer a running sandbox may run",
		Example:           `  hutch timeout "$id" 8h`,
		Args:              arguments(2, 2),
		ValidArgsFunction: complete(sandboxIDs("running")),
		RunE: func(cmd *cobra.Command, args []string) error {
			var left duration
			if err := left.Set(args[1]); err != nil {
				return usageError{err}
			}
			f, err := findLive(cmd, args[0])
			if err != nil {
				return err
			}
			if detail := f.Sandbox; detail.State == "paused" && !detail.Drained {
				return errors.New("a paused sandbox has no deadline; give --timeout to `hutch resume`")
			}
			return client.Done(f.SetSandboxTimeout(cmd.Context(), f.id, apiv1.TimeoutOptions{Timeout: left.seconds()}))
		},
	}
}

// memoryOption is the API's form of --files-only.
func memoryOption(filesOnly bool) *bool {
	if filesOnly {
		return new(false)
	}
	return nil
}

func pauseCommand() *cobra.Command {
	var filesOnly bool
	cmd := &cobra.Command{
		Use:   "pause SANDBOX...",
		Short: "Save sandboxes to disk and stop them",
		Long: `Save sandboxes to disk, with their memory, processes and files, and stop them.
A paused sandbox uses no memory or CPU and has no deadline.`,
		Example:           `  hutch pause "$id" && hutch resume "$id"`,
		Args:              arguments(1, anyNumber),
		ValidArgsFunction: completeMany(sandboxIDs("running")),
		RunE: func(cmd *cobra.Command, ids []string) error {
			return onEach(cmd, ids, func(f found) error {
				return client.Done(f.PauseSandbox(cmd.Context(), f.id, apiv1.PauseOptions{Memory: memoryOption(filesOnly)}))
			})
		},
	}
	cmd.Flags().BoolVar(&filesOnly, "files-only", false, "keep no memory or processes, so that it boots afresh")
	return cmd
}

func resumeCommand() *cobra.Command {
	var filesOnly bool
	timeout := defaultLifetime
	cmd := &cobra.Command{
		Use:   "resume SANDBOX...",
		Short: "Resume paused sandboxes",
		Long: `Resume paused sandboxes. Each gets a deadline again, at which it is killed unless it
was created with "--on-timeout pause".`,
		Example: `  hutch resume --timeout 8h "$id"
  hutch resume --files-only "$id"   # when its memory cannot be restored here`,
		Args:              arguments(1, anyNumber),
		ValidArgsFunction: completeMany(sandboxIDs("paused")),
		RunE: func(cmd *cobra.Command, ids []string) error {
			options := apiv1.ConnectOptions{Timeout: timeout.seconds(), Memory: memoryOption(filesOnly)}
			return onEach(cmd, ids, func(f found) error {
				return client.Done(f.ConnectSandbox(cmd.Context(), f.id, options))
			})
		},
	}
	cmd.Flags().Var(&timeout, "timeout", "how long it may then run, at least")
	cmd.Flags().BoolVar(&filesOnly, "files-only", false, "boot afresh on its files, leaving its memory behind")
	return cmd
}

func forkCommand() *cobra.Command {
	var count int
	var filesOnly bool
	timeout := defaultLifetime
	cmd := withJSON(&cobra.Command{
		Use:   "fork SANDBOX",
		Short: "Copy a running sandbox, processes and all",
		Long: `Copy a running sandbox, with its memory, processes and files, and print the id of
each copy. Volumes and host mounts are shared, not copied.`,
		Example:           `  for child in $(hutch fork -n 3 "$id"); do hutch exec "$child" -- ./try; done`,
		Args:              arguments(1, 1),
		ValidArgsFunction: complete(sandboxIDs("running")),
		RunE: func(cmd *cobra.Command, args []string) error {
			f, err := findLive(cmd, args[0])
			if err != nil {
				return err
			}
			options := apiv1.ForkOptions{Count: &count, Timeout: timeout.seconds(), Memory: memoryOption(filesOnly)}
			results, err := client.Decode[[]apiv1.ForkResult](f.ForkSandbox(cmd.Context(), f.id, nil, options))
			if err != nil {
				return err
			}
			return printForks(cmd, results)
		},
	})
	cmd.Flags().IntVarP(&count, "count", "n", 1, "how many copies, up to 100")
	cmd.Flags().Var(&timeout, "timeout", "how long each may run")
	cmd.Flags().BoolVar(&filesOnly, "files-only", false, "copy no memory or processes, so that each boots afresh")
	return cmd
}

func printForks(cmd *cobra.Command, results []apiv1.ForkResult) error {
	var failed error
	for i, result := range results {
		if result.Error != nil {
			notef(cmd, "copy %d: %s", i+1, result.Error.Message)
			failed = exitStatus(exitFailure)
		} else if result.Sandbox != nil && !wantsJSON(cmd) {
			if err := printLine(cmd, result.Sandbox.SandboxID); err != nil {
				return err
			}
		}
	}
	if wantsJSON(cmd) {
		if err := printJSON(cmd, results); err != nil {
			return err
		}
	}
	return failed
}
