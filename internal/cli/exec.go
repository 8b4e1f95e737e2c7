package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/client"
)

const statusHelp = `hutch exits as the command does: with its status, or 128 plus the signal that ended
it. 124 means that it timed out, 125 that hutch itself failed, 126 that the program
cannot be run and 127 that it was not found.`

// commandFlags are the flags that `exec` and `shell` share.
type commandFlags struct {
	user, dir string
	env       variables
}

func (f *commandFlags) add(cmd *cobra.Command) {
	cmd.Flags().StringVarP(&f.user, "user", "u", "", "run as the user with this `NAME`")
	cmd.Flags().StringVarP(&f.dir, "workdir", "w", "", "start in the directory at this `PATH`")
	cmd.Flags().VarP(&f.env, "env", "e", "set the variable `NAME[=VALUE]`; a bare name copies it from here (repeatable)")
}

func (f *commandFlags) command(args []string) client.Command {
	return client.Command{Args: args, Env: f.env.pairs, Dir: f.dir, User: f.user}
}

func execCommand() *cobra.Command {
	var f commandFlags
	var terminal terminalFlags
	var a attachment
	var detach bool
	cmd := &cobra.Command{
		Use:   "exec [flags] SANDBOX -- COMMAND [ARG...]",
		Short: "Run a command in a sandbox",
		Long: `Run a command in a sandbox. No shell reads the arguments. The command gets hutch's
input, output and signals, and a terminal if hutch has one. It carries on across a
pause or a restart of the server.

` + statusHelp,
		Example: `  hutch exec "$id" -- python3 -c 'print(6*7)'
  hutch exec -u root --timeout 5m "$id" -- sh -c 'apt-get update && apt-get install -y jq'
  hutch exec "$id" -- wc -l < data.csv
  hutch exec --detach "$id" -- python3 -m http.server 8000`,
		Annotations:       map[string]string{passesStatus: "yes"},
		ValidArgsFunction: complete(sandboxIDs("")),
		RunE: func(cmd *cobra.Command, args []string) error {
			id, args, err := splitCommand(cmd, args)
			if err != nil {
				return err
			}
			if detach && (terminal.force || a.timeout > 0) {
				return usagef("--detach goes with neither --tty nor --timeout; to bound the command, put `timeout` before it")
			}
			s, err := find(cmd, id)
			if err != nil {
				return err
			}
			f.dir = cmp.Or(f.dir, s.workdir())
			sandbox, err := s.enter(cmd.Context())
			if err != nil {
				return err
			}
			if detach {
				return startDetached(cmd, sandbox, f.command(args))
			}
			signals, stop := catchSignals()
			defer stop()
			a.command, a.terminal = f.command(args), terminal.wanted()
			return withShellHint(a.run(cmd, sandbox, signals), args)
		},
	}
	cmd.Flags().SetInterspersed(false)
	f.add(cmd)
	terminal.add(cmd)
	cmd.Flags().Var(&a.timeout, "timeout", "kill the command and its process group after this long")
	cmd.Flags().BoolVarP(&a.noInput, "no-stdin", "n", false, "leave hutch's input unread")
	cmd.Flags().BoolVarP(&detach, "detach", "d", false, "print the command's pid and leave it running")
	// Input is on by default. The flag is here for hands that type "exec -it".
	cmd.Flags().BoolP("interactive", "i", true, "")
	_ = cmd.Flags().MarkHidden("interactive")
	return cmd
}

// splitCommand separates the sandbox from the command. hutch's flags may come
// between the two, and the command's own are left alone.
func splitCommand(cmd *cobra.Command, args []string) (id string, command []string, err error) {
	if len(args) > 0 {
		if err := cmd.Flags().Parse(args[1:]); err != nil {
			return "", nil, flagError(cmd, err)
		}
		id, command = args[0], cmd.Flags().Args()
	}
	if len(command) == 0 {
		return "", nil, usagef("name a sandbox and a command; the form is `hutch exec SANDBOX -- COMMAND [ARG...]`")
	}
	return id, command, checkCommand(command)
}

func checkCommand(args []string) error {
	for _, arg := range args {
		if !utf8.ValidString(arg) {
			return usagef("the argument %q is not UTF-8; pass such bytes on standard input", arg)
		}
	}
	return nil
}

// withShellHint explains a whole command line that was given as the program.
func withShellHint(err error, args []string) error {
	if _, ok := errors.AsType[*client.StartError](err); ok && len(args) == 1 && strings.ContainsAny(args[0], " |;&") {
		return fmt.Errorf("%w; for a shell's syntax, use: sh -c %s", err, shellQuote(args[0]))
	}
	return err
}

func startDetached(cmd *cobra.Command, sandbox *client.Sandbox, command client.Command) error {
	ctx, cancel := context.WithCancel(cmd.Context())
	defer cancel()
	process, err := sandbox.Start(ctx, command)
	if err != nil {
		return withShellHint(err, command.Args)
	}
	cancel()
	process.Detach()
	return printLine(cmd, strconv.Itoa(int(process.PID)))
}

func shellCommand() *cobra.Command {
	var f commandFlags
	cmd := &cobra.Command{
		Use:        "shell SANDBOX",
		SuggestFor: []string{"attach", "connect", "bash"},
		Short:      "Open a shell in a sandbox",
		Long: `Open a login shell in a sandbox. The sandbox does not time out while the shell is
open, and the shell carries on across a pause or a restart of the server. With no
terminal, the shell reads a script from standard input.`,
		Example: `  hutch shell "$(hutch create)"
  hutch shell -u root "$id" < setup.sh`,
		Annotations:       map[string]string{passesStatus: "yes"},
		Args:              arguments(1, 1),
		ValidArgsFunction: complete(sandboxIDs("")),
		RunE: func(cmd *cobra.Command, args []string) error {
			s, err := find(cmd, args[0])
			if err != nil {
				return err
			}
			f.dir = cmp.Or(f.dir, s.workdir())
			sandbox, err := s.enter(cmd.Context())
			if err != nil {
				return err
			}
			defer keepAlive(cmd.Context(), s.Client, s.id, time.Minute)()
			signals, stop := catchSignals()
			defer stop()
			a := attachment{command: f.command([]string{"/bin/bash", "-l"}), terminal: interactive()}
			return a.run(cmd, sandbox, signals)
		},
	}
	f.add(cmd)
	return cmd
}

// keepAlive leaves a running sandbox about lease to live, at least, until stop
// is called. It never shortens a deadline or resumes a sandbox.
func keepAlive(ctx context.Context, c *client.Client, id string, lease time.Duration) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	done := make(chan struct{})
	go func() {
		defer close(done)
		for {
			wait := min(lease/3, time.Minute)
			if client.Done(c.RefreshSandbox(ctx, id, apiv1.RefreshOptions{Duration: new(duration(lease)).seconds()})) != nil {
				wait = 2 * time.Second
			}
			select {
			case <-ctx.Done():
				return
			case <-time.After(wait):
			}
		}
	}()
	return func() {
		cancel()
		<-done
	}
}
