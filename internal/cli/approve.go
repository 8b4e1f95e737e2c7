package cli

import (
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/client"
)

func approveCommand() *cobra.Command {
	cmd := decisionCommand("approve", "allow", "Let a waiting request through, or list those that wait")
	watch := cmd.Flags().BoolP("watch", "w", false, "stay, and ask about each request as it comes")
	cmd.MarkFlagsMutuallyExclusive("watch", "always")
	decideOrList := cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		switch {
		case !*watch:
			return decideOrList(cmd, args)
		case len(args) > 0:
			return usagef("--watch asks about every request; name none, or narrow it with --sandbox")
		}
		return watchApprovals(cmd, cmd.Flags().Lookup("sandbox").Value.String())
	}
	cmd.Example = `  hutch run --egress ask -- ./agent   # then, in another terminal:
  hutch approve --watch               # asks about each request
  hutch approve                       # lists what waits
  hutch approve "$request"
  hutch approve --always example.com`
	return cmd
}

func denyCommand() *cobra.Command {
	cmd := decisionCommand("deny", "deny", "Refuse a waiting request")
	cmd.Example = `  hutch deny --always example.com`
	return cmd
}

func decisionCommand(name, decision, short string) *cobra.Command {
	var always bool
	var sandbox string
	cmd := withJSON(&cobra.Command{
		Use:   name + " [REQUEST|HOST[:PORT]...]",
		Short: short,
		Long: `Under "--egress ask", a sandbox's request to a host that is not allowed waits for a
person, and is denied if none answers. Name a request by its id, or name a host to
decide on all that one sandbox has waiting for it. With no argument, this lists
what waits, on the server and in every "hutch run".`,
		Args:              arguments(0, anyNumber),
		ValidArgsFunction: completeMany(approvalIDs),
		RunE: func(cmd *cobra.Command, args []string) error {
			waiting, err := listWaiting(cmd, sandbox)
			if err != nil {
				return err
			}
			if len(args) == 0 {
				return printList(cmd, waiting, "REQUEST SANDBOX HOST EXPIRES WHAT", func(w waitingRequest) []string {
					return []string{w.ApprovalID, w.SandboxID, w.address(), whenText(w.ExpiresAt), strings.TrimSpace(w.Method + " " + w.Path)}
				})
			}
			body := apiv1.Decision{Decision: decision, Scope: "once"}
			if always {
				body.Scope = "sandbox"
			}
			return each(cmd, args, func(arg string) error { return decide(cmd, waiting, arg, body) })
		},
	})
	cmd.Flags().BoolVar(&always, "always", false, "decide for the rest of the sandbox's life, not just once")
	cmd.Flags().StringVar(&sandbox, "sandbox", "", "only requests of the sandbox with this `ID`")
	_ = cmd.RegisterFlagCompletionFunc("sandbox", completeFlag(sandboxIDs("running")))
	return cmd
}

type waitingRequest struct {
	apiv1.Approval
	host host
}

func (w waitingRequest) address() string { return net.JoinHostPort(w.Host, strconv.Itoa(w.Port)) }

func listWaiting(cmd *cobra.Command, sandbox string) ([]waitingRequest, error) {
	all, sandbox, err := hostsOf(cmd, sandbox)
	if err != nil {
		return nil, err
	}
	var waiting []waitingRequest
	for _, h := range all {
		approvals, err := client.Decode[[]apiv1.Approval](h.ListApprovals(cmd.Context(), &apiv1.ListApprovalsParams{SandboxID: optional(sandbox)}))
		h.CloseIdle() // --watch lists again and again, with new clients
		if err != nil && !h.gone(err) {
			return nil, err
		}
		for _, approval := range approvals {
			waiting = append(waiting, waitingRequest{approval, h})
		}
	}
	slices.SortStableFunc(waiting, func(a, b waitingRequest) int { return a.AskedAt.Compare(b.AskedAt) })
	return waiting, nil
}

func decide(cmd *cobra.Command, waiting []waitingRequest, name string, body apiv1.Decision) error {
	typed := strings.TrimSuffix(strings.ToLower(strings.TrimSpace(name)), ".")
	matches := slices.DeleteFunc(slices.Clone(waiting), func(w waitingRequest) bool {
		return w.ApprovalID != typed && w.Host != typed && w.address() != typed
	})
	if len(matches) == 0 {
		return fmt.Errorf("nothing waits for %q, or it has timed out; `hutch approve` lists what does", name)
	}
	if slices.ContainsFunc(matches, func(w waitingRequest) bool { return w.SandboxID != matches[0].SandboxID }) {
		return fmt.Errorf("several sandboxes wait for %s; give the request's id, or --sandbox", typed)
	}
	decided := map[string]bool{}
	for _, w := range matches {
		// A lasting decision settles the other requests for that address too.
		if body.Scope == "sandbox" && decided[w.address()] {
			continue
		}
		decided[w.address()] = true
		if err := client.Done(w.host.DecideApproval(cmd.Context(), w.ApprovalID, body)); err != nil {
			return err
		}
		if err := printMade(cmd, fmt.Sprintf("%s %s for %s", body.Decision, w.address(), w.SandboxID), w.Approval); err != nil {
			return err
		}
	}
	return nil
}
